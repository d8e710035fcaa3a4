"""The pixels behind one call, and the figure that shows them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from napari_stx.methods.decode.blanks import add_blanks
from napari_stx.model.codebook import Codebook
from napari_stx.model.experiment import Experiment
from napari_stx.model.mosaic import owner
from napari_stx.report.figures.canvas import MAIN, MUTED, figure, message, new_axes
from napari_stx.report.palette import DISTINCT

_RUNNER_UP = DISTINCT[1]
_ROUNDS_ACROSS = 8


@dataclass(frozen=True, eq=False)
class Evidence:
    """Arrays are by round and channel, and NaN where an image is missing."""

    patches: np.ndarray
    """Aligned pixels around the call, less their background, in units of each image's gain."""
    measured: np.ndarray
    """The amplitude of a spot at the call's place."""
    expected: np.ndarray | None
    runner_up: np.ndarray | None
    """The runner-up's code."""


def gather(
    call: pd.Series, images: Experiment, codebook: Codebook | None, measured: Mapping[str, Any]
) -> Evidence | None:
    """Read a call's patches; None if no tile covers it. `measured` is the decoder's record."""
    place = np.array([call["y"], call["x"]], float) / images.pixel_um
    named = {tile.name: at for at, tile in enumerate(images.tiles)}
    at = named.get(call["tile"], owner(images.tiles, *place[:, None])[0])
    if at < 0:
        return None
    tile = images.tiles[at]
    sigma = (measured.get("spot_sigma_um") or 1.3 * images.pixel_um) / images.pixel_um
    radius = int(np.clip(5 * sigma, 6, 20))
    centre = np.round(place - tile.origin).astype(int)
    window: Any = tuple(slice(int(one) - radius, int(one) + radius + 1) for one in centre)
    plane = round(call["z"] / images.plane_um)
    patches: Any = np.full((len(images.signal), 2 * radius + 1, 2 * radius + 1), np.nan, np.float32)
    for patch, image in zip(patches, images.signal, strict=True):
        if image in tile.stacks:
            stack = tile.read(image, window)
            pixels = stack[np.clip(plane, 0, len(stack) - 1)]
            if np.isfinite(pixels).any():
                patch[:] = pixels - np.nanmedian(pixels)
    shape = len(images.rounds), len(images.channels)
    patches = patches.reshape(*shape, *patches.shape[1:])
    gains = np.array(measured.get("gains") or 1.0, float)
    if gains.size == np.prod(shape) and (gains > 0).all():
        patches /= (gains / gains.max()).reshape(*shape, 1, 1)
    y, x = (np.arange(-radius, radius + 1) - off for off in place - tile.origin - centre)
    spot = np.exp(-(y[:, None] ** 2 + x**2) / (2 * sigma**2))
    amplitudes = (np.nan_to_num(patches) * spot).sum((2, 3)) / (spot**2).sum()
    amplitudes[np.isnan(patches[..., radius, radius])] = np.nan
    codes = (_code(codebook, call.get(name), amplitudes) for name in ("gene", "runner_up"))
    return Evidence(patches, amplitudes, *codes)


def _code(codebook: Codebook | None, name: Any, amplitudes: np.ndarray) -> np.ndarray | None:
    """Of a gene's codes, the one that fits best."""
    if codebook is None or pd.isna(name) or codebook.codes.shape[1:] != amplitudes.shape:
        return None
    if name not in codebook.names and codebook.is_barcoded:
        codebook = add_blanks(codebook)[0]
    codes = codebook.codes[np.array(codebook.names) == name]
    return codes[np.nansum(codes * amplitudes, (1, 2)).argmax()] if len(codes) else None


@figure
def evidence_figure(evidence: Evidence | None, images: Experiment, runner_up: str = "") -> Figure:
    """Patches by round and channel with the expected ones outlined, and their intensities."""
    if evidence is None:
        return message("No image covers this place.")
    rounds, channels, side, _ = evidence.patches.shape
    bands = -(-rounds // _ROUNDS_ACROSS)
    across = -(-rounds // bands)
    height = min(3.9 / across, 0.8, 3.6 / (bands * channels)) * channels + 0.35
    fig, (*grids, bars) = new_axes(bands + 1, height=bands * height + 1.9)
    rows: Any = bars.get_gridspec()
    rows.set_height_ratios([height] * bands + [1.2])
    on_bits: Any = evidence.measured[evidence.expected > 0] if evidence.expected is not None else []
    peak = np.nanmax(np.r_[evidence.measured.ravel(), 1e-9])
    typical = np.nanmedian(on_bits) if np.isfinite(on_bits).any() else peak
    typical = max(float(typical), 0.25 * peak)
    padded = np.pad(evidence.patches, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=np.nan)
    for first, axes in zip(range(0, rounds, across), grids, strict=True):
        band = np.s_[first : first + across]
        count = len(padded[band])
        montage = padded[band].transpose(1, 2, 0, 3).reshape(channels * (side + 2), -1)
        extent = (-0.5, count - 0.5, channels - 0.5, -0.5)
        axes.imshow(
            montage, "gray", clim=(0, 1.1 * typical), extent=extent, interpolation="nearest"
        )
        for code, inset, style in (
            (evidence.expected, 0.46, {"ec": MAIN, "lw": 2}),
            (evidence.runner_up, 0.37, {"ec": _RUNNER_UP, "lw": 1, "ls": "--"}),
        ):
            for r, c in np.argwhere(code[band] > 0) if code is not None else ():
                box = Rectangle((r - inset, c - inset), 2 * inset, 2 * inset, fill=False)
                box.update(style)
                axes.add_patch(box)
        axes.set_xticks(range(count), ["round " * (across < 7) + r for r in images.rounds[band]])
        axes.set_yticks(range(channels), [name[:10] for name in images.channels])
        axes.set_xlim(-0.5, across - 0.5)
        axes.xaxis.tick_top()
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    _intensities(bars, evidence, images, typical, runner_up)
    return fig


def _intensities(
    axes: Any, evidence: Evidence, images: Experiment, unit: float, runner_up: str
) -> None:
    rounds, channels = evidence.measured.shape
    offsets = (np.arange(channels) - (channels - 1) / 2) / (channels + 1)
    places = np.arange(rounds)[:, None] + offsets
    width = 0.85 / (channels + 1)
    axes.bar(places.ravel(), evidence.measured.ravel() / unit, width, color=MUTED, label="measured")
    for code, colour, marker, label in (
        (evidence.expected, MAIN, "o", "expected"),
        (evidence.runner_up, _RUNNER_UP, "x", f"runner-up {runner_up[:16]}"),
    ):
        if code is not None:
            on_bits = code > 0
            axes.plot(
                places[on_bits], code[on_bits] / code.max(), marker, color=colour, ms=5, label=label
            )
    axes.set_xticks(range(rounds), images.rounds)
    axes.set(xlabel="round, with its channels in order", ylabel="intensity")
    axes.legend(frameon=False, fontsize=8, ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))
