"""The one training loop, with progress, cancelling and seeds. This needs torch."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from napari_stx.model.errors import InputError
from napari_stx.model.work import current, track

Batch = tuple[np.ndarray, ...]
"""What the network is given, then whatever the loss compares its answer with."""


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Draw torch's random numbers from a seed, and leave the caller's as they were."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        yield


def train(
    module: nn.Module,
    draw: Callable[[np.random.Generator], Batch],
    loss: Callable[..., torch.Tensor],
    *,
    steps: int,
    learning_rate: float,
    seed: int,
    label: str,
) -> np.ndarray:
    """Fit a module in place by AdamW, and return the loss at each step.

    Each step draws a batch and minimises ``loss(module(batch[0]), *batch[1:])``. The rate rises
    over the first twentieth of the steps, then falls in a straight line to zero. A GPU is used if
    torch has one. The same seed gives the same weights on one machine with as many workers.
    """
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    module.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    optimiser = torch.optim.AdamW(module.parameters(), learning_rate, weight_decay=0.02, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min(20 * (step + 1) / steps, (1 - step / steps) / 0.95, 1)
    )
    rng, losses, threads = np.random.default_rng(seed), [], torch.get_num_threads()
    torch.set_num_threads(current().workers)
    try:
        with seeded(seed):
            for _ in track(range(steps), label):
                given, *wanted = (_tensor(array, device) for array in draw(rng))
                with torch.autocast(device.type, torch.bfloat16, _has_bfloat16(device)):
                    answer = module(given)
                value = loss(answer.float(), *wanted)
                losses.append(value.item())
                if not math.isfinite(losses[-1]):
                    raise InputError("Training broke down: check the images for infinite values.")
                optimiser.zero_grad()
                value.backward()
                nn.utils.clip_grad_norm_(module.parameters(), 1.0, foreach=True)
                optimiser.step()
                schedule.step()
    finally:
        torch.set_num_threads(threads)
        module.eval()
    return np.array(losses)


def _tensor(array: np.ndarray, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(array).to(device)
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def _has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware has it. Emulated, it is far slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
