"""Duplicate calls: telling the flanks of a wide spot from more molecules of the same gene.

The fit gives all spots one width, so it draws a wider one as a centre with fainter spots around
it. They have the right word, so no blank would ever show them up.
"""

from __future__ import annotations

import numpy as np

from .state import FilteredPSF

_UNRESOLVED = 1.6  # spot widths within which two spots of one word look like one


def merge_duplicates(
    position: np.ndarray,
    amplitude: np.ndarray,
    brighter: np.ndarray,
    psf: FilteredPSF,
    spread: float,
) -> np.ndarray:
    """Mark the duplicates among calls, given each one's `brighter` neighbour of its word, or -1.

    The (calls, 3) `position` and (calls,) `amplitude` of a split spot become those of the whole.
    """
    rows = np.flatnonzero(brighter >= 0)
    centre = brighter[rows]
    apart = position[rows] - position[centre]
    dz, dy, dx = apart.T
    distance = np.hypot(dy, dx) + 1e-9
    square = distance**2 / psf.outer + dz**2 / psf.axial
    # Where molecules differ much in brightness they differ in size too, and flanks are brighter.
    reach = np.minimum(2 * np.exp(-square / 2) + 0.2, 1)
    faint = amplitude[rows] < amplitude[centre] * min(spread, 0.7) * reach

    # Three or more on all sides of one centre are its flanks, however bright they are.
    close = square < 2.8
    count, down, across = (
        np.bincount(centre, close * values, len(amplitude))
        for values in (1, dy / distance, dx / distance)
    )
    ringed = (count >= 3) & (np.hypot(down, across) < 0.4 * count)

    # A filtered spot's variance is about twice the spot's own.
    split = distance**2 / psf.inner + dz**2 / psf.axial < _UNRESOLVED**2 / 2
    parts = amplitude[rows] * split
    np.add.at(amplitude, centre, parts)
    np.add.at(position, centre, apart * (parts / amplitude[centre])[:, None])
    duplicate = np.zeros(len(amplitude), bool)
    duplicate[rows] = faint | split | (close & ringed[centre])
    return duplicate
