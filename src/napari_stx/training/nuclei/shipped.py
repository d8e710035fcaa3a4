"""The recipe of the model of nuclei that comes with the package."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from napari_stx.methods.segment.learned.inputs import (
    FLOW,
    LOGIT,
    OCTAVES,
    OFFSETS,
    WIDTH,
    above_floor,
    compress,
)
from napari_stx.numerics.networks.training import Batch, seeded, train
from napari_stx.numerics.networks.unet import UNet
from napari_stx.simulate.nuclei import Stain, deep_stain, flat_stain, projected_stain
from napari_stx.simulate.textures import log_uniform
from napari_stx.training.nuclei.examples import (
    SIDE,
    Crop,
    Scene,
    as_scene,
    crop,
    crowd,
    example,
    restain,
    usual_width,
)
from napari_stx.training.pool import Pool

BATCH = 8


def read_scenes(folder: Path) -> list[Scene]:
    """The labelled images of a set, in the order of their names."""
    scenes = []
    for path in sorted((folder / "images").iterdir()):
        pixels = np.array(Image.open(path), np.float32)[None]
        labels = np.array(Image.open(next((folder / "labels").glob(f"{path.stem}.*"))))[None]
        labels = labels.astype(np.int16)
        scenes.append(as_scene(pixels, labels, usual_width(labels)))
    return scenes


def loss(answer: torch.Tensor, wanted: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """The cross-entropy of the mask, and the squared error of the flows."""
    inside = functional.binary_cross_entropy_with_logits(
        answer[:, LOGIT], wanted[:, LOGIT], weights[:, 0]
    )
    return inside + 2 * ((answer - wanted)[:, FLOW].square().sum(1) * weights[:, 1]).mean()


def _simulated(
    make: Callable[..., Stain], side: int, widths: tuple[float, float], rng: np.random.Generator
) -> Scene:
    width = log_uniform(rng, *widths)
    stain = make(rng, side, width)
    return as_scene(stain.pixels, stain.labels, width, stain.depth)


class Mixture:
    """Draws batches from sets of real scenes, each with its share, and from the simulator."""

    def __init__(self, sets: Sequence[tuple[float, list[Scene]]]) -> None:
        self.scenes = [scene for _, scenes in sets for scene in scenes]
        weights = [np.sqrt([len(scene.heights) for scene in scenes]) for _, scenes in sets]
        self.chances = np.hstack([s * w / w.sum() for (s, _), w in zip(sets, weights, strict=True)])
        self.flat = Pool(partial(_simulated, flat_stain, 176, (16, 26)), 12)
        self.projected = Pool(partial(_simulated, projected_stain, 128, (15, 22)), 20)
        self.deep = Pool(partial(_simulated, deep_stain, 104, (14, 22)), 50)

    def __call__(self, rng: np.random.Generator) -> Batch:
        return tuple(map(np.array, zip(*(self._example(rng) for _ in range(BATCH)), strict=True)))

    def _example(self, rng: np.random.Generator) -> Batch:
        width, kind = WIDTH * 2 ** rng.uniform(-0.6, 0.6), rng.random()
        if kind < self.chances.sum():
            scene = self.scenes[rng.choice(len(self.scenes), p=self.chances / self.chances.sum())]
            part = crop(rng, scene, width, turn=True)
            for _ in range(rng.choice([0, 0, 0, 1, 3])):
                part = crowd(rng, part, crop(rng, scene, width, turn=True))
            return example(restain(rng, part, 0.5) if rng.random() < 0.75 else part)
        pool = (self.flat, self.projected, self.deep)[rng.choice(3, p=(0.38, 0.13, 0.49))]
        scene = pool(rng)
        width = scene.width * rng.uniform(0.92 if pool is self.deep else 0.72, 1.15)
        part = crop(rng, scene, width, turn=False, flat=rng.random() < 0.08)
        return example(_emptied(rng, part) if rng.random() < 0.02 else restain(rng, part, 0.95))


class AnyScale(Mixture):
    """Draws flat crops of nuclei of any width, with each coarse pixel's share in each class."""

    def __init__(self, sets: Sequence[tuple[float, list[Scene]]]) -> None:
        super().__init__(sets)
        self.widths = np.array([scene.width for scene in self.scenes])
        self.close = Pool(partial(_simulated, flat_stain, 176, (26, 220)), 8)
        self.close_deep = Pool(partial(_simulated, deep_stain, 104, (24, 110)), 40)
        self.wide = Pool(partial(_simulated, flat_stain, 256, (9, 14)), 100)

    def _example(self, rng: np.random.Generator) -> Batch:
        width, kind = log_uniform(rng, 3, 150), rng.random()
        real = rng.random() < 0.45
        if real:  # an image is seldom enlarged more than twice, nor shrunk to a few pixels
            chances = self.chances * (self.widths > width / 2.5) * (self.widths < 12 * width)
            scene = self.scenes[rng.choice(len(chances), p=chances / chances.sum())]
        elif width < 11:
            scene = self.wide(rng)
        else:
            near = self.flat if kind < 0.55 else self.projected if kind < 0.75 else self.deep
            scene = (near if width < 26 else self.close if kind < 0.7 else self.close_deep)(rng)
            width = scene.width * rng.uniform(0.65, 1.1)
        part = crop(rng, scene, width, turn=False, flat=True)
        if rng.random() < 0.06:
            part = _emptied(rng, part)
        elif not real or rng.random() < 0.7:
            part = restain(rng, part, 0.8)
        inside = (part.labels > 0).reshape(SIDE // 16, 16, -1, 16).mean((1, 3))
        octave = np.clip(np.log2(width / WIDTH), OCTAVES[0], OCTAVES[-1])
        classes = np.exp(-0.5 * ((OCTAVES - octave) / 0.25) ** 2)
        inside = np.minimum(3 * inside, 1)
        wanted = np.r_[np.multiply.outer(classes / classes.sum(), inside), [1 - inside]]
        return compress(above_floor(part.pixels)), wanted.astype(np.float32)


def _emptied(rng: np.random.Generator, part: Crop) -> Crop:
    """Nothing but clutter and noise, as bright as a stain."""
    part = restain(rng, part._replace(pixels=0 * part.pixels, labels=0 * part.labels), 1)
    return part._replace(pixels=part.pixels / (2 * part.pixels.std() + 1e-6))


def scale_network(sets: list[tuple[float, list[Scene]]], steps: int, seed: int) -> UNet:
    """The network that says how wide nuclei are."""
    with seeded(seed):
        module = UNet(1, len(OCTAVES) + 1, (8, 16, 32, 64, 64), decoder=False)
    draw, label = AnyScale(sets), "Training the measure of scale"
    train(
        module,
        draw,
        functional.cross_entropy,
        steps=steps,
        learning_rate=3e-3,
        seed=seed,
        label=label,
    )
    return module


def on_cultures(labelled: Path) -> list[tuple[float, list[Scene]]]:
    """The real sets but for the tissue, less every fifth image of the Data Science Bowl."""
    bowl = read_scenes(labelled / "nuclei-dsb2018-fluo")
    del bowl[::5]
    return [(0.28, bowl), (0.07, read_scenes(labelled / "nuclei-kromp-cells"))]


def first_stage(sets: list[tuple[float, list[Scene]]], steps: int, seed: int) -> UNet:
    """A network that has seen no real tissue."""
    with seeded(seed):
        module = UNet(len(OFFSETS), FLOW.stop, (16, 32, 80, 128))
    label = "Training on cultures and simulations"
    train(module, Mixture(sets), loss, steps=steps, learning_rate=3e-3, seed=seed, label=label)
    return module


def second_stage(
    module: UNet, sets: list[tuple[float, list[Scene]]], tissue: list[Scene], steps: int, seed: int
) -> None:
    """Train further, with real tissue among the rest."""
    mixture, label = Mixture([*sets, (0.16, tissue)]), "Training with tissue"
    train(module, mixture, loss, steps=steps, learning_rate=7e-4, seed=seed + 1, label=label)
