"""Colours for genes and labels, which are the same in layers, plots and the report."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.colors import to_rgba_array

from napari_stx.model.codebook import kind_of
from napari_stx.model.colours import DISTINCT
from napari_stx.model.colours import colours as colours
from napari_stx.report.headings import least_reach

MISSING, HIGHLIGHT = "#808080", DISTINCT[3]
SEQUENTIAL = "viridis"
DIVERGING = "RdBu_r"
OUTLINE = "#cccccc"
"""Of cells that are not coloured by anything."""

MOST_APART = 48
"""Genes on show beyond so many repeat the colours of the first."""
_APART = 15.0  # a CIEDE2000 difference that small dots plainly show; 1 is just noticeable
_LESSER = 1.5  # differences from cells, and without some cones, may be so many times smaller

# Full colour vision, then protanopia and deuteranopia at full severity, on linear RGB
# (Machado, Oliveira and Fernandes 2009).
_CONES = np.array([
    np.eye(3),
    [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
])  # fmt: skip


def limits(numbers: np.ndarray, diverging: bool = False, label: str = "") -> tuple[float, float]:
    """The ends of a colour scale, which a few outliers do not stretch.

    Nor does noise fill a `diverging` one, if the `label` of its result says what is shown.
    """
    finite = numbers[np.isfinite(numbers)]
    low, high = np.quantile(finite, [0.01, 0.99]).tolist() if len(finite) else (0.0, 1.0)
    if low == high:
        low, high = float(finite.min()), float(finite.max() + (finite.max() == finite.min()))
    reach = max(abs(low), abs(high), least_reach(label))
    return (-reach, reach) if diverging else (low, high)


def gene_colours(
    genes: Sequence[str],
    shown: Sequence[int] | np.ndarray | None = None,
    *,
    chosen: Mapping[str, Any] = {},
    before: Mapping[str, Any] = {},
    channels: Mapping[str, Any] = {},
    cells: Any = (OUTLINE,),
) -> np.ndarray:
    """(genes, 4) RGBA, in which those that are `shown` differ from each other and from the `cells`.

    Each gene in turn takes the colour that is farthest by CIEDE2000 from those in use (Glasbey's
    sequential search), with and without red or green cones. But it has the colour that the user
    has `chosen`; or else a tint of that of its channel, in `channels`; or else the one that it had
    `before`, while that stays apart. Genes that are not shown are grey, unless chosen.
    """
    out = to_rgba_array([chosen.get(name, MISSING) for name in genes])
    seniority = {name: place for place, name in enumerate(before)}

    def turn(at: int) -> tuple[Any, ...]:
        name = genes[at]
        rank = seniority.get(name, len(before))
        return name not in chosen, name not in channels, rank, kind_of(name) != "gene", name

    order = sorted(range(len(genes)) if shown is None else map(int, shown), key=turn)
    first = [genes[at] for at in order[:MOST_APART]]
    # The options are the palette, and then each gene's own: its channel's tints, or what it had.
    own = [
        _tints(channels[name]) if name in channels else to_rgba_array([before.get(name, "black")])
        for name in first
    ]
    options = np.concatenate([_candidates(), *own])
    starts = np.cumsum([len(_candidates()), *map(len, own)])
    seen, avoided = _seen(options), _seen(np.unique(to_rgba_array(cells), axis=0))[0]
    room = _LESSER * _difference(seen[0, :, None], avoided).min(1)
    room = np.tile(room.clip(max=2 * _APART), (len(_CONES), 1))
    weights = np.array([[1], [_LESSER], [_LESSER]])
    for place, (at, name) in enumerate(zip(order, first, strict=False)):
        start, end = starts[place : place + 2]
        best = room[:, : starts[0]].min(0).argmax()
        if name in channels and room[0, start:end].max() >= _APART * 2 / 3:
            best = start + room[0, start:end].clip(max=_APART).argmax()
        elif name in before and name not in channels:
            best = start if room[:, start].min() >= min(_APART, 0.9 * room[:, best].min()) else best
        out[at] = out[at] if name in chosen else options[best]
        room = np.minimum(room, weights * _difference(seen, _seen(out[[at]])))
    for place, at in enumerate(order[MOST_APART:]):
        out[at] = out[at] if genes[at] in chosen else out[order[place % MOST_APART]]
    return out


def _tints(colour: Any) -> np.ndarray:
    """Paler than a channel's colour, so that a dot shows on its own spot; the best first."""
    white = np.array([0.45, 0.55, 0.35, 0.65, 0.25])[:, None]
    return to_rgba_array([colour]) * (1 - white) + white


def _seen(rgba: np.ndarray) -> np.ndarray:
    """(vision, colour, 3) CIELAB."""
    from skimage.color import rgb2lab

    linear = rgba[:, :3] ** 2.2 @ _CONES.transpose(0, 2, 1)
    return rgb2lab(linear.clip(0, 1) ** (1 / 2.2))


def _difference(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    from skimage.color import deltaE_ciede2000

    return deltaE_ciede2000(*np.broadcast_arrays(first, second))


@functools.cache
def _candidates() -> np.ndarray:
    """Colours light enough to show on black, that nobody takes for grey; the most vivid first."""
    rgba = to_rgba_array(np.indices((6, 6, 6)).reshape(3, -1).T / 5)
    lightness, a, b = _seen(rgba)[0].T
    fit = np.flatnonzero((lightness > 45) & (lightness < 95) & (np.hypot(a, b) > 35))
    return rgba[fit[np.argsort(-(2 * lightness + np.hypot(a, b))[fit], kind="stable")]]
