"""The recipe of the model of spots that comes with the package."""

from __future__ import annotations

from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from napari_stx.methods.decode.smfish.learned.inputs import ANY, DENSITY, NEAR, OFFSETS
from napari_stx.numerics.networks.training import Batch, seeded, train
from napari_stx.numerics.networks.unet import UNet
from napari_stx.simulate.spots import spot_field, structures
from napari_stx.simulate.textures import log_uniform
from napari_stx.training.pool import Pool
from napari_stx.training.spots.examples import cut, example, in_depth, photograph, uneven

BATCH = 16
_NOWHERE = np.zeros((0, 4))


def loss(answer: torch.Tensor, wanted: torch.Tensor, known: torch.Tensor) -> torch.Tensor:
    """The cross-entropy of all three maps."""
    errors = functional.binary_cross_entropy_with_logits(answer, wanted, known, reduction="none")
    return 10 * (errors[:, NEAR].mean() + errors[:, ANY].mean() / 2 + 6 * errors[:, DENSITY].mean())


def read_backgrounds(labelled: Path) -> list[np.ndarray]:
    """Real nuclear stains, whose chromatin and edges are not molecules."""
    pictures = []
    for name in ("nuclei-dsb2018-fluo", "nuclei-kromp-cells", "nuclei-kromp-tissue"):
        for path in sorted((labelled / name / "images").iterdir()):
            pixels = np.array(Image.open(path), np.float32)
            labels = np.array(Image.open(next((labelled / name / "labels").glob(f"{path.stem}.*"))))
            # Small nuclei are spots, for all that a picture shows.
            zoom = max(1, 20 / np.sqrt(np.median(np.unique_counts(labels).counts[1:])))
            large = cv2.resize(pixels, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_CUBIC)
            pixels = (large - large.min()) / np.quantile(large - large.min(), 0.995).clip(1)
            pictures += [pixels.astype(np.float16)] * (1 if name.endswith("fluo") else 8)
    return pictures


class Mixture:
    """Draws batches of simulated spots over real and simulated backgrounds."""

    def __init__(self, backgrounds: list[np.ndarray]) -> None:
        self.backgrounds = backgrounds
        self.flat = Pool(lambda rng: spot_field(rng, 112, 1), 4)
        self.deep = Pool(lambda rng: spot_field(rng, 88, int(rng.integers(3, 8))), 8)
        self.structures = Pool(lambda rng: structures(rng, 128), 8)

    def __call__(self, rng: np.random.Generator) -> Batch:
        return tuple(map(np.array, zip(*(self._example(rng) for _ in range(BATCH)), strict=True)))

    def _example(self, rng: np.random.Generator) -> Batch:
        spots = (self.deep if rng.random() < 0.33 else self.flat)(rng)
        light, places = cut(rng, spots.light, spots.places)
        if rng.random() < 0.05:
            light, places = 0 * light, _NOWHERE
        ground = np.zeros_like(light)
        for _ in range(rng.choice(4, p=(0.12, 0.33, 0.35, 0.2))):
            strength = log_uniform(rng, 0.1, 1.3) if rng.random() < 0.8 else log_uniform(rng, 1, 12)
            ground += strength * in_depth(rng, self._picture(rng), len(light))
        pixels, places = photograph(rng, light * uneven(rng), ground, places, spots.sigma)
        return example(pixels, rng.lognormal(0, 0.22), int(rng.integers(len(light))), places)

    def _picture(self, rng: np.random.Generator) -> np.ndarray:
        if rng.random() < 0.75:
            return cut(rng, self.structures(rng), _NOWHERE)[0]
        real = self.backgrounds[rng.integers(len(self.backgrounds))]
        tried = (cut(rng, real, _NOWHERE)[0].astype(np.float32) for _ in range(3))
        return max(tried, key=np.std)


def trained(backgrounds: list[np.ndarray], steps: int, seed: int) -> UNet:
    """A network that has seen no real spot."""
    with seeded(seed):
        module = UNet(len(OFFSETS), 3, (32, 32, 48), light=True)
    assert module.head.bias is not None
    module.head.bias.data[:] = torch.tensor([-3.0, -5.0, -3.0]).repeat_interleave(
        4
    )  # most pixels hold nothing
    draw, label = Mixture(backgrounds), "Training on simulated spots"
    train(module, draw, loss, steps=steps, learning_rate=4e-3, seed=seed, label=label)
    return module
