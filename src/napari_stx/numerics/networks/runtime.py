"""Running a network through ONNX Runtime, in pieces of bounded size."""

from __future__ import annotations

import functools
import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from napari_stx.model.errors import InputError
from napari_stx.model.work import check_cancelled
from napari_stx.numerics.side_by_side import side_by_side
from napari_stx.numerics.windows import Window, even_windows, with_halo

_GPUS = ("CUDAExecutionProvider", "DmlExecutionProvider")
_OPERATORS = {"Conv", "Relu", "MaxPool", "Resize", "Add", "DepthToSpace"}
_LARGEST_FILE = 100 * 2**20


@dataclass(frozen=True)
class Network:
    """A fully convolutional network, as the bytes of an ONNX file."""

    content: bytes = field(repr=False)

    def __dask_tokenize__(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    @property
    def facts(self) -> dict[str, str]:
        """What the file says of itself, such as its ``kind``."""
        return _session(self.content).get_modelmeta().custom_metadata_map

    @property
    def period(self) -> int:
        """Moving an image by a multiple of this many pixels only moves the answer."""
        return int(self.facts["period"])

    def __call__(self, image: np.ndarray, planes: np.ndarray, side: int, halo: int) -> np.ndarray:
        """The (outputs, y, x) answer to some planes of a (z, y, x) image of any size.

        It is put together from pieces `side` pixels wide at most, each with a `halo` around it.
        """
        shape, period = image.shape[1:], self.period
        answer = np.empty((_session(self.content).get_outputs()[0].shape[1], *shape), np.float32)

        def fill(core: Window) -> None:
            chunk = with_halo(core, halo, shape, period)
            answer[:, *core] = self.whole(image[planes, *chunk.window])[:, *chunk.inner]

        side_by_side(fill, even_windows(shape, side))
        return answer

    def whole(self, image: np.ndarray) -> np.ndarray:
        """The answer to a small image, once zeros have made its sides whole periods."""
        check_cancelled()
        session = _session(self.content)
        margins = [(0, 0), *((0, -length % self.period) for length in image.shape[1:])]
        given = np.pad(image.astype(np.float32, copy=False), margins)[None]
        return session.run(None, {session.get_inputs()[0].name: given})[0][0]


def arcsinh(values: np.ndarray) -> np.ndarray:
    """What compresses a network's input. On most processors numpy's own is four times as slow."""
    size = np.minimum(np.abs(values), 1e18)
    size += np.sqrt(size * size + 1)
    return np.copysign(np.log(size, out=size), values, out=size)


@functools.cache
def shipped(folder: Path, name: str) -> Network:
    """A model that comes with the package."""
    return Network((folder / f"{name}.onnx").read_bytes())


def read_network(path: Path, kind: str) -> Network:
    """A model from a user's file, which may hold nothing but weights and plain layers."""
    import onnx
    from google.protobuf.message import DecodeError

    refusal = InputError(f"{path.name} is not a model of {kind} that napari-stx trained.")
    if not path.is_file():
        raise InputError(f"The model {path} was not found: give the path of its .onnx file.")
    if path.stat().st_size > _LARGEST_FILE:
        raise refusal
    content = path.read_bytes()
    try:
        model = onnx.load_from_string(content)
    except DecodeError:
        raise refusal from None
    graph = model.graph
    plain = all(node.op_type in _OPERATORS and not node.domain for node in graph.node)
    # ONNX lets a file refer to other files, and define operators of its own.
    outside = any(one.external_data for one in graph.initializer) or graph.sparse_initializer
    facts = {entry.key: entry.value for entry in model.metadata_props}
    if not plain or outside or model.functions or facts.get("kind") != kind:
        raise refusal
    try:
        _session(content)
    except Exception:  # the runtime's errors share no narrower class
        raise refusal from None
    return Network(content)


@functools.lru_cache(4)
def _session(content: bytes) -> Any:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # tasks run side by side already
    options.enable_mem_pattern = False  # it would keep a block for each size of piece
    options.log_severity_level = 3
    gpus = [name for name in _GPUS if name in onnxruntime.get_available_providers()]
    return onnxruntime.InferenceSession(content, options, providers=[*gpus, "CPUExecutionProvider"])
