"""How wide the nuclei are, and how bright, from a sample of the stain."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import cv2
import numpy as np

from napari_stx.methods.segment.learned.inputs import (
    OCTAVES,
    WIDTH,
    above_floor,
    compress,
    usual_level,
    zoomed,
)
from napari_stx.methods.segment.learned.segmenter import Segmenter
from napari_stx.model.work import progress
from napari_stx.numerics.networks.runtime import shipped
from napari_stx.numerics.side_by_side import side_by_side

_SHRINKINGS = range(-1, 5)
_LOG_WIDTHS = np.arange(-2.2, 4.6, 0.05)  # log2 of the width over WIDTH
_FOLDER = Path(__file__).parent
_SIDE, _CROPS = 160, 4


def level_of(planes: list[np.ndarray], zoom: float) -> float:
    """How far the stain usually rises above its background, in planes shrunk by `zoom`."""
    return _level(_signals(planes, zoom))


def _signals(planes: list[np.ndarray], zoom: float) -> list[np.ndarray]:
    return [above_floor(zoomed(plane[None], min(zoom, 1)))[0] for plane in planes]


def _level(signals: list[np.ndarray]) -> float:
    """The usual level; if only a few things reach it, that of many clear, fainter ones."""

    def objects(signal: np.ndarray, level: float) -> int:
        areas = cv2.connectedComponentsWithStats((signal > level / 2).view(np.uint8))[2][1:, -1]
        return int((areas > 0.15 * WIDTH**2).sum())

    level = usual_level(signals)
    few = sum(objects(one, level) for one in signals)
    if few > 3 * len(signals):
        return level
    square = np.ones((WIDTH, WIDTH), np.uint8)
    rest = [one * (cv2.dilate(one, square) < level / 2) for one in signals]
    lower = usual_level(rest)
    clear = lower > 4 * np.median([np.median(np.abs(one[::2, ::2])) for one in signals])
    return lower if clear and sum(objects(one, lower) for one in rest) >= max(3 * few, 6) else level


def measure_width(planes: list[np.ndarray]) -> float | None:
    """The usual width in pixels of the nuclei in some planes; None if they show none.

    A network is shown them at every octave of magnification, and votes for how wide the nuclei
    look. Grains of chromatin and nests of nuclei get votes too, so if several widths stand out,
    nuclei are sought at each, and the one at which they are clearest is taken.
    """
    progress("Measuring nuclei")
    octaves = [one for one in _SHRINKINGS if one <= 0 or min(planes[0].shape) >= 2**one * WIDTH]
    votes = np.sum(side_by_side(partial(_votes, planes), octaves), axis=0)
    # What is as wide as the image is a dome of uneven light.
    widths = WIDTH * 2**_LOG_WIDTHS
    votes[widths > max(min(planes[0].shape), WIDTH) / 1.3] = 0
    if votes.max() < 1e-3:
        return None
    beside = np.pad(votes, 1)
    tops = np.flatnonzero(
        (votes >= beside[2:]) & (votes > beside[:-2]) & (votes > 0.05 * votes.max())
    )
    if len(tops) > 1:
        tops = tops[np.argsort(-votes[tops])[:3]]
        votes[tops] *= np.square(side_by_side(partial(_clarity, planes), widths[tops])) + 1e-6
    return float(widths[tops[votes[tops].argmax()]])


def _votes(planes: list[np.ndarray], octave: int) -> np.ndarray:
    """What the network says for each of `_LOG_WIDTHS`, of planes shrunk by an octave's factor."""
    network = shipped(_FOLDER, "scale")
    given = (compress(one) for one in stained_crops(planes[: 2 ** (octave + 2)], 2.0**-octave))
    logits = np.hstack([network.whole(one).reshape(len(OCTAVES) + 1, -1) for one in given])
    odds = np.exp(logits - logits.max(0))
    # The first and last classes say only that the width is some other.
    said = (odds / odds.sum(0))[1:-2].mean(1)
    return said @ np.exp(-0.5 * ((OCTAVES[1:-1, None] + octave - _LOG_WIDTHS) / 0.35) ** 2)


def _clarity(planes: list[np.ndarray], width: float) -> float:
    """The share of the stain that clear nuclei of about this width hold; less if they are few."""
    segmenter = Segmenter(shipped(_FOLDER, "nuclei"), WIDTH, 1.0, surest=0.72)
    held = count = total = 0.0
    for crop in stained_crops(planes, WIDTH / width):
        labels, light = segmenter(crop).ravel(), crop.ravel().clip(0, 1) ** 2
        usual = np.abs(np.log(np.bincount(labels)[1:].clip(1) / (np.pi / 4 * WIDTH**2))) < 1.2
        held += np.bincount(labels, light)[1:][usual].sum()
        count, total = count + usual.sum(), total + light.sum()
    return held / max(total, 1e-9) * count / (count + 10)


def stained_crops(planes: list[np.ndarray], zoom: float) -> list[np.ndarray]:
    """A few (1, y, x) squares at a magnification, in units of the usual stain.

    They are those of most contrast, where what is very bright counts no more.
    """
    signals = _signals(planes, zoom)
    level, side = _level(signals), round(_SIDE / max(zoom, 1))
    crops = [
        signal[max(min(y, len(signal) - side), 0) :, max(min(x, signal.shape[1] - side), 0) :][
            :side, :side
        ]
        for signal in signals
        for y in range(0, max(len(signal) - side // 2, 1), side)
        for x in range(0, max(signal.shape[1] - side // 2, 1), side)
    ]
    contrast = [cv2.blur(one[::2, ::2], (3, 3)).clip(0, level).std() for one in crops]
    best = np.argsort(contrast)[::-1][:_CROPS]
    return [zoomed(crops[index][None], max(zoom, 1)) / np.float32(level) for index in best]
