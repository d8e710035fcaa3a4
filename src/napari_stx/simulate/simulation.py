"""A whole experiment: a tissue, a codebook, and the raw images of both."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from napari_stx.model.codebook import Codebook
from napari_stx.model.experiment import Experiment, Image, Role, Tile
from napari_stx.model.raster import Masks
from napari_stx.model.warp import Warp
from napari_stx.simulate import optics
from napari_stx.simulate.anatomy import Tissue, tissue
from napari_stx.simulate.codes import Code, make_codebook
from napari_stx.simulate.scoring import Score, score

_Z_SIGMA_PLANES = 1.1
_STAINS = {"nuclei": "DAPI", "cells": "polyT", "anchor": "anchor", "beads": "beads"}


@dataclass(frozen=True, eq=False)
class Simulation:
    """An experiment and its truth, whose frame is the first channel of the first round."""

    images: Experiment
    """As opened from the microscope: not aligned, with tiles where the stage says they are."""
    aligned: Experiment
    """The same pixels with the true origins and warps, as perfect registration would give."""
    codebook: Codebook
    tissue: Tissue
    masks: Masks
    code: Code

    @property
    def molecules(self) -> pd.DataFrame:
        """The true molecules."""
        return self.tissue.molecules

    @property
    def cells(self) -> pd.DataFrame:
        """The true cells."""
        return self.tissue.cells

    def score(self, found: pd.DataFrame, within_px: float = 2) -> Score:
        """Precision, recall and F1 of calls. In a volume, z may be off by as many planes."""
        squash = self.images.pixel_um / self.images.plane_um
        found, truth = (t.assign(z=t.get("z", 0) * squash) for t in (found, self.molecules))
        return score(found, truth, within_um=within_px * self.images.pixel_um)

    def write(self, folder: str | Path) -> Path:
        """Save a TIFF for each tile, round and channel, codebook.csv and positions.csv."""
        import tifffile

        folder, images = Path(folder), self.images
        folder.mkdir(parents=True, exist_ok=True)
        for tile in images.tiles:
            for image, stack in tile.stacks.items():
                tifffile.imwrite(
                    folder / f"tile{tile.name}_round{image.round}_{image.channel}.tif",
                    stack,
                    imagej=True,
                    resolution=(1 / images.pixel_um,) * 2,
                    metadata={"axes": "ZYX", "unit": "um", "spacing": images.plane_um},
                )
        codes, names = self.codebook.codes.astype(int), pd.Index(self.codebook.names, name="gene")
        if self.code == "iss" and images.channels == tuple("ACGT"):
            words = ["".join(word) for word in np.array(images.channels)[codes.argmax(2)]]
            table = pd.DataFrame({"code": words}, names)
        else:
            columns = [f"round{image.round}_{image.channel}" for image in images.signal]
            table = pd.DataFrame(codes.reshape(len(names), -1), names, columns)
        table.to_csv(folder / "codebook.csv")
        y, x = np.round(np.array([tile.origin for tile in images.tiles]).T * images.pixel_um, 4)
        positions = pd.DataFrame({"tile": [t.name for t in images.tiles], "x_um": x, "y_um": y})
        positions.to_csv(folder / "positions.csv", index=False)
        return folder


def experiment(
    size: int = 256,
    *,
    code: Code = "iss",
    genes: int | None = None,
    blanks: int | None = None,
    rounds: int | None = None,
    channels: int | None = None,
    tiles: tuple[int, int] = (1, 1),
    overlap: float = 0.15,
    planes: int = 1,
    pixel_um: float = 0.2,
    plane_um: float = 0.6,
    nuclei: bool = True,
    cell_stain: bool = False,
    anchor: bool = False,
    beads: bool = False,
    drift_px: float = 3,
    rotation_deg: float = 0.1,
    bend_px: float = 0,
    focus_drift: float = 0,
    colour_shift_px: float = 0.5,
    stage_error_px: int = 3,
    crosstalk: float = 0.1,
    carry_over: float = 0,
    gain_spread: float = 0.2,
    brightness: float = 200,
    spot_sigma_px: float = 1.25,
    background: float = 40,
    vignette: float = 0.15,
    granules: int = 0,
    hot_pixels: int = 0,
    noise: float = 1,
    seed: int = 0,
    **anatomy: Any,
) -> Simulation:
    """Image a simulated tissue.

    Parameters
    ----------
    size, tiles, overlap, planes, pixel_um, plane_um
        Pixels along a tile's side; rows and columns of tiles; the share that neighbours have in
        common; the planes in each stack; and the steps between pixels and between planes.
    code, genes, blanks, rounds, channels
        "iss" lights one of four channels per round, "merfish" four of sixteen or more images, and
        "smfish" one image per gene. By default there are 40 genes and 10 blanks (6 and 0 for
        smFISH), in as few rounds as hold them.
    nuclei, cell_stain, anchor, beads
        Further channels: DAPI and beads in every round; polyT and all spots at once in the first.
    drift_px, rotation_deg, bend_px, focus_drift, colour_shift_px, stage_error_px
        The most by which a round is shifted, turned, deformed and defocused (in planes), a channel
        is displaced, and a tile's recorded position is wrong.
    crosstalk, carry_over, gain_spread
        The share of a spot that shows in neighbouring channels and in the next round, and the
        spread of the logarithm of each image's gain.
    brightness, spot_sigma_px, background, vignette
        Photons at the peak of a typical spot; its width; photons of haze inside cells; and the
        share of light lost in the corners.
    granules, hot_pixels, noise
        Autofluorescent specks that show in every image; bad pixels on the camera; and a factor on
        shot and read noise.
    seed
        The same seed gives the same experiment.
    **anatomy
        Options of `tissue`, such as `molecules_per_cell`, `cell_um` and `types`.

    Returns
    -------
    Simulation
        The raw images and their codebook, with the true warps, molecules and masks.

    Examples
    --------
    >>> import napari_stx as stx
    >>> stx.simulate.experiment(128, code="merfish").codebook.codes.shape
    (50, 8, 2)
    """
    rng = np.random.default_rng([seed, 1])
    origins = np.indices(tiles).reshape(2, -1).T * round(size * (1 - overlap))
    height, width = (origins.max(0) + size) * pixel_um
    barcoded = code != "smfish"
    genes, depth = genes or (40 if barcoded else 6), (planes - 1) * plane_um
    truth = tissue(genes=genes, size_um=(height, width), depth_um=depth, seed=seed, **anatomy)
    channels = channels or (4 if code == "iss" else 2)
    blanks = 10 * barcoded if blanks is None else blanks
    codebook = make_codebook(rng, code, list(truth.signatures), blanks, rounds, channels)
    round_names = tuple(str(i + 1) for i in range(codebook.codes.shape[1]))
    lettered = code == "iss" and channels == 4
    channel_names = tuple("ACGT" if lettered else (f"ch{i + 1}" for i in range(channels)))
    signal = [Image(r, c) for r in round_names for c in channel_names]
    masks = truth.masks(pixel_um, planes)
    backgrounds = _backgrounds(rng, masks, background, spot_sigma_px)

    extent = np.array([planes - 1, height / pixel_um, width / pixel_um])
    places = truth.molecules[["z", "y", "x"]].to_numpy() / (plane_um, pixel_um, pixel_um)
    base = brightness * rng.lognormal(0, 0.25, len(places))
    amplitude = codebook.codes[truth.molecules["gene"].cat.codes.to_numpy()] * base[:, None, None]
    amplitude *= rng.lognormal(0, 0.15, amplitude.shape)
    amplitude[:, 1:] += carry_over * amplitude[:, :-1]
    mixing = np.eye(channels) + crosstalk * (np.eye(channels, k=1) + np.eye(channels, k=-1) / 2)
    specks = brightness * rng.uniform(0.7, 2, (granules, 1, 1)) * rng.uniform(0.7, 1, channels)
    amplitude = np.concatenate([amplitude @ mixing, specks.repeat(len(round_names), 1)])
    amplitude = amplitude.reshape(len(amplitude), len(signal)) * rng.lognormal(
        0, gain_spread, len(signal)
    )
    everything = np.r_[places, rng.random((granules, 3)) * extent]
    spots = {image: (everything, amplitude[:, i]) for i, image in enumerate(signal)}
    wanted: dict[Role, tuple[str, ...]] = {
        "nuclei": round_names * nuclei,
        "beads": round_names * beads,
        "cells": round_names[:1] * cell_stain,
        "anchor": round_names[:1] * anchor,
    }
    stains = [Image(r, _STAINS[role], role) for role, where in wanted.items() for r in where]
    fiducials = rng.random((40 * len(origins), 3)) * extent
    points = {
        "anchor": (places, base),
        "beads": (fiducials, np.full(len(fiducials), 4 * brightness)),
    }
    spots |= {image: points[image.role] for image in stains if image.role in points}

    colours = {c: optics.colour_matrix(rng, size, colour_shift_px) for c in channel_names[1:]}
    hot = rng.integers(0, size, (2, hot_pixels))
    radius = np.linspace(-1, 1, size, dtype=np.float32) ** 2
    illumination = 1 - vignette * (radius + radius[:, None]) / 2

    def acquire(image: Image, origin: tuple[int, int], warp: Warp) -> np.ndarray:
        photons = optics.resample(
            backgrounds.get(image.role, backgrounds["signal"]), origin, size, warp
        )
        if image in spots:
            at, heights = spots[image]
            raw = np.c_[at[:, 0] + warp.dz, np.transpose(warp.to_raw(*(at[:, 1:] - origin).T))]
            widths = _Z_SIGMA_PLANES, spot_sigma_px
            photons += optics.draw_spots(photons.shape, raw, heights, widths)
        photons = (photons + background / 2) * illumination
        photons[:, hot[0], hot[1]] += 8 * brightness
        return optics.add_noise(rng, photons, noise)

    fields = []
    for number, (top, left) in enumerate(origins.tolist(), 1):
        limits = size, drift_px, rotation_deg, bend_px, focus_drift * (planes > 1)
        moved = {r: optics.random_warp(rng, *limits) for r in round_names} | {"1": Warp()}
        warps = {
            image: optics.compose(moved[image.round], colours.get(image.channel, np.eye(2, 3)))
            for image in signal + stains
        }
        stacks = {image: acquire(image, (top, left), warp) for image, warp in warps.items()}
        fields.append(Tile(str(number), stacks, (top, left), warps))
    aligned = Experiment(tuple(fields), round_names, channel_names, pixel_um, plane_um, "um")
    opened = _as_opened(rng, aligned, stage_error_px)
    return Simulation(opened, aligned, codebook, truth, masks, code)


def demo(**options: Any) -> Simulation:
    """The demo: about 200 cells of six types in four layers, by in situ sequencing.

    Parameters
    ----------
    **options
        Those of `experiment`, in place of the demo's own.

    Returns
    -------
    Simulation
        As `experiment` gives it.

    Examples
    --------
    >>> import napari_stx as stx
    >>> len(stx.simulate.demo(size=128).images.rounds)
    5
    """
    settings: dict[str, Any] = {
        "size": 1024,
        "genes": 35,
        "rounds": 5,
        "blanks": 15,
        "molecules_per_cell": 70,
        "cell_um": 15,
        "marker_fold": 25,
        "mixing": 0.22,
        "spot_sigma_px": 1.15,
        "granules": 25,
        "hot_pixels": 10,
    }
    return experiment(**settings | options)


def _backgrounds(
    rng: np.random.Generator, masks: Masks, haze: float, sigma: float
) -> Mapping[str, np.ndarray]:
    """The smooth (z, y, x) light under the spots, by role."""
    assert masks.nuclei and masks.cells
    nuclei, cells = (m.data.reshape(-1, *m.data.shape[-2:]) for m in (masks.nuclei, masks.cells))
    staining = np.r_[0, rng.uniform(0.7, 1.3, cells.max())].astype(np.float32)
    grain = optics.blur(rng.standard_normal((1, *cells.shape[1:]), np.float32), 2 * sigma)
    texture = np.exp(0.13 * grain / grain.std())
    return {
        "nuclei": optics.blur(600 * staining[nuclei] * texture, sigma),
        "cells": optics.blur(300 * staining[cells] * np.sqrt(texture), sigma),
        "signal": optics.blur(haze * staining[cells], 5 * sigma),
    }


def _as_opened(rng: np.random.Generator, aligned: Experiment, stage_error: int) -> Experiment:
    """Without the warps, and with every tile but the first slightly misplaced."""
    errors = rng.integers(-stage_error, stage_error + 1, (len(aligned.tiles), 2))
    errors[0] = 0
    tiles = tuple(
        replace(tile, warps={}, origin=(tile.origin[0] + dy, tile.origin[1] + dx))
        for tile, (dy, dx) in zip(aligned.tiles, errors.tolist(), strict=True)
    )
    return replace(aligned, tiles=tiles, placement="stage" if len(tiles) > 1 else "exact")
