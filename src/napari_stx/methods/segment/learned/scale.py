"""How wide the nuclei are, and how bright, from a sample of the stain."""

from __future__ import annotations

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
from napari_stx.model.work import track
from napari_stx.numerics.networks.runtime import shipped

_SHRINKINGS = range(-1, 5)
_LOG_WIDTHS = np.arange(-2.2, 5, 0.05)  # log2 of the width over WIDTH
_SIDE, _CROPS = 160, 4


def level_of(planes: list[np.ndarray], zoom: float) -> float:
    """How far the stain usually rises above its background, in planes shrunk by `zoom`."""
    return usual_level([above_floor(zoomed(plane[None], min(zoom, 1))) for plane in planes])


def measure_width(planes: list[np.ndarray]) -> float | None:
    """The usual width in pixels of the nuclei in some planes; None if they show none.

    A network is shown them at every octave of magnification, and says how wide the nuclei look.
    The answer is the width that makes all that it said most likely.
    """
    from scipy.special import softmax

    network, evidence = shipped(Path(__file__).parent, "scale"), np.zeros(len(_LOG_WIDTHS))
    answers = {}
    for octave in track(_SHRINKINGS, "Measuring nuclei"):
        if octave > 0 and min(planes[0].shape) < 2**octave * WIDTH:
            break
        signals = [above_floor(zoomed(plane[None], 2.0 ** -max(octave, 0)))[0] for plane in planes]
        level, side = usual_level(signals), int(_SIDE * 2.0 ** min(octave, 0))
        crops = [zoomed(one[None], _SIDE / side) for one in _stained_crops(signals, level, side)]
        logits = [
            network.whole(compress(one / level)).reshape(len(OCTAVES) + 1, -1) for one in crops
        ]
        said = softmax(np.hstack(logits), 0)[:-1].mean(1)
        answers[octave], share = said, said.sum()
        likelihood = np.interp(_LOG_WIDTHS - octave, OCTAVES, said / share)
        evidence += np.sqrt(share) * np.log(likelihood + 0.02)
    if max(said.sum() for said in answers.values()) < 1e-3:
        return None
    # What is as wide as the image is a dome of uneven light.
    evidence[max(min(planes[0].shape), WIDTH) / 1.3 < WIDTH * 2**_LOG_WIDTHS] = -np.inf
    best = _LOG_WIDTHS[evidence.argmax()]
    # Between the classes: the mean of what was said near that width.
    widths = np.add.outer(list(answers), OCTAVES[1:-1])
    weights = np.array(list(answers.values()))[:, 1:-1] * (np.abs(widths - best) < 0.8)
    return float(WIDTH * 2 ** (np.average(widths, weights=weights) if weights.any() else best))


def _stained_crops(signals: list[np.ndarray], level: float, side: int) -> list[np.ndarray]:
    """The few squares that hold the most contrast, where what is very bright counts no more."""
    crops = [
        signal[max(min(y, len(signal) - side), 0) :, max(min(x, signal.shape[1] - side), 0) :][
            :side, :side
        ]
        for signal in signals
        for y in range(0, max(len(signal) - side // 2, 1), side)
        for x in range(0, max(signal.shape[1] - side // 2, 1), side)
    ]
    contrast = [cv2.blur(one[::2, ::2], (3, 3)).clip(0, level).std() for one in crops]
    return [crops[index] for index in np.argsort(contrast)[::-1][:_CROPS]]
