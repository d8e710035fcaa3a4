"""The U-Net that all models share, and its way to and from ONNX. This needs torch.

Ronneberger, Fischer and Brox (2015). U-Net: convolutional networks for biomedical image
segmentation. Skips are added rather than joined, which halves the cost of the way up.
"""

from __future__ import annotations

import copy
import json
import logging
import warnings
from collections.abc import Mapping, Sequence
from itertools import pairwise

import onnx
import torch
from torch import nn
from torch.nn import functional

from napari_stx.numerics.networks.runtime import Network


class UNet(nn.Module):
    """Maps (batch, inputs, y, x) to (batch, outputs, y, x), halving the image for each width.

    Without a `decoder`, the answer stays on the coarsest grid. A `light` network works on squares
    of two pixels and has half the convolutions on the way up, which makes it far faster.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        widths: Sequence[int],
        *,
        decoder: bool = True,
        light: bool = False,
        batch_norm: bool = True,
    ) -> None:
        super().__init__()
        self.plan = {"inputs": inputs, "outputs": outputs, "widths": list(widths)}
        self.plan |= {"decoder": decoder, "light": light}
        self.inputs, self.stride = inputs, 2 if light else 1
        self.down = nn.ModuleList(
            _block((a, b, b), batch_norm, 1 if level else self.stride)
            for level, (a, b) in enumerate(pairwise((inputs, *widths)))
        )
        widths = widths if decoder else widths[-1:]
        self.narrow = nn.ModuleList(nn.Conv2d(b, a, 1) for a, b in pairwise(widths))
        self.up = nn.ModuleList(_block([w] * (2 if light else 3), batch_norm) for w in widths[:-1])
        self.head = nn.Conv2d(widths[0], outputs * self.stride**2, 1)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        skips = []
        for level, block in enumerate(self.down):
            image = block(functional.max_pool2d(image, 2) if level else image)
            skips.append(image)
        for level in reversed(range(len(self.up))):
            coarse = functional.interpolate(self.narrow[level](image), scale_factor=2)
            image = self.up[level](skips[level] + coarse)
        image = self.head(image)
        return functional.pixel_shuffle(image, self.stride) if self.stride > 1 else image


def _block(widths: Sequence[int], batch_norm: bool, stride: int = 1) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        step = 1 if layers else stride
        layers.append(nn.Conv2d(inputs, outputs, 2 + step, step, 1, bias=not batch_norm))
        layers.append(nn.BatchNorm2d(outputs) if batch_norm else nn.Identity())
        layers.append(nn.ReLU(inplace=True))
    return nn.Sequential(*layers)


def to_network(module: UNet, facts: Mapping[str, str]) -> Network:
    """A trained module as ONNX, with batch normalisation folded into its convolutions."""
    module = copy.deepcopy(module).cpu().to(memory_format=torch.contiguous_format).eval()  # type: ignore[call-overload]
    for block in module.modules():
        if isinstance(block, nn.Sequential) and isinstance(block[1], nn.BatchNorm2d):
            for at in range(0, len(block), 3):
                block[at] = nn.utils.fuse_conv_bn_eval(block[at], block[at + 1])  # type: ignore[arg-type,type-var]
                block[at + 1] = nn.Identity()
    period = module.stride * 2 ** (len(module.down) - 1)
    sides = {axis: period * torch.export.Dim(name, min=1) for axis, name in ((2, "y"), (3, "x"))}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.onnx.export(
            module,
            (torch.zeros(1, module.inputs, 4 * period, 4 * period),),
            dynamic_shapes=(sides,),
            opset_version=18,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    graph = model.graph
    # The exporter notes the source file of each node, which would name folders of this machine.
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        part.ClearField("metadata_props")
    graph.ClearField("value_info")
    model.ir_version = 9  # that of the oldest onnxruntime that is allowed
    own = {"period": str(period), "plan": json.dumps(module.plan)}
    onnx.helper.set_model_props(model, {**facts, **own})
    return Network(model.SerializeToString())


def from_network(network: Network) -> UNet:
    """The module that `to_network` stored, to be trained further."""
    stored = onnx.load_from_string(network.content).graph.initializer
    weights = {one.name: torch.tensor(onnx.numpy_helper.to_array(one)) for one in stored}
    with torch.device("meta"):
        module = UNet(**json.loads(network.facts["plan"]), batch_norm=False)
    module.load_state_dict({name: weights[name] for name in module.state_dict()}, assign=True)
    return module
