"""What teaching any network shares: the user's examples, some simulated ones, and the file."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from napari_stx.model.atomic import replacing
from napari_stx.model.errors import InputError
from napari_stx.model.work import progress
from napari_stx.numerics.networks.runtime import Network

Draw = Callable[[np.random.Generator], tuple[np.ndarray, ...]]

_REHEARSED = 0.25  # of each batch


def install_hint() -> str | None:
    """What to tell the user if networks cannot be trained as things are installed."""
    if all(map(importlib.util.find_spec, ("torch", "onnxscript"))):
        return None
    return 'Training needs torch: in the source folder, `pip install ".[train]"`.'


def check_request(out: str | PathLike[str], steps: int, seed: int) -> Path:
    """Refuse what would fail only after the training, and return the model's path."""
    if not 0 <= seed < 2**31:
        raise InputError(f"The seed cannot be {seed}: give a number from 0 to {2**31 - 1}.")
    path = Path(out).expanduser()
    if hint := install_hint():
        raise InputError(hint)
    if steps < 1:
        raise InputError(f"There cannot be {steps} steps of training: give 1 or more.")
    if path.suffix != ".onnx" or path.is_dir():
        raise InputError(f"The model cannot be saved as {path}: name a file that ends in .onnx.")
    return path


def fine_tune(
    network: Network,
    own: Draw,
    simulated: Draw,
    loss: Callable[..., Any],
    out: Path,
    *,
    facts: Mapping[str, str],
    batch: int,
    learning_rate: float,
    steps: int,
    seed: int,
) -> Path:
    """Train on the single examples of `own`, and save the model.

    Against forgetting, each batch rehearses a few examples from the batches of `simulated`.
    """
    from napari_stx.numerics.networks.training import train
    from napari_stx.numerics.networks.unet import from_network, to_network

    spare: list[tuple[np.ndarray, ...]] = []

    def draw(rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        examples: list[tuple[np.ndarray, ...]] = []
        while len(examples) < _REHEARSED * batch:
            spare.extend(() if spare else zip(*simulated(rng), strict=True))
            examples.append(spare.pop())
        examples += [own(rng) for _ in range(batch - len(examples))]
        return tuple(np.array(part, np.float32) for part in zip(*examples, strict=True))

    module = from_network(network)
    train(module, draw, loss, steps=steps, learning_rate=learning_rate, seed=seed, label="Training")
    progress("Saving the model")
    taught = to_network(module, {**network.facts, **facts, "taught": "1"})
    with replacing(out) as target:
        target.write_bytes(taught.content)
    return out
