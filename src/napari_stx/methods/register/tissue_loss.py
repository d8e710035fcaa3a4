"""Where in a tile a round lacks the tissue that the other rounds show.

Tissue that has come off, folded or lies under a bubble is found from three witnesses: a stain that
each round repeats, the haze in the signal, and the spots that barcoded rounds share. Each says of
some blocks that they are lost or intact, and the others go with the nearest of those.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import cv2
import numpy as np
from scipy import ndimage

from napari_stx.methods.register.bundle_adjustment import BundleAdjustment
from napari_stx.methods.register.features import Features, shrinkage
from napari_stx.methods.register.warps import TileTransforms
from napari_stx.model.experiment import Image
from napari_stx.model.tasks import Arrays
from napari_stx.numerics.blur import filter_known

_BLOCK = 4  # pixels of a picture along a block's side
_ALIKE = 0.7  # the correlation at which two rounds show the same thing
_LOST, _INTACT = 0.25, 0.6  # of the contrast, or of the matched spots, that is expected
_EXPECTED = 20  # spots, of which chance leaves under a quarter once in 60,000 times
_REACH = 8  # blocks without evidence over which a loss is taken to go on
_SMALLEST = 9  # blocks: less is one window's opinion


def find_losses(
    features: Mapping[Image, Features],
    fit: BundleAdjustment,
    matched: np.ndarray,
    maps: TileTransforms,
    codes: np.ndarray | None,
) -> Arrays:
    """The (round, rows, columns) blocks that lack signal, and stain; and each stain's sharpness.

    `matched` says which of the fit's spots have a partner in another round.
    """
    model = fit.model
    step = max(16 * fit.unit, max(model.shape) / 64)
    rows, columns = (max(round(side / step), 1) for side in model.shape)
    grid = len(model.rounds), rows, columns
    lost, sharpness = np.zeros(grid, bool), np.full(len(model.rounds), np.nan)
    found = {"lost": lost, "lost_stain": lost.copy(), "stain_sharpness": sharpness}
    if len(fit.start.rounds) < 2:
        return found
    places = maps.to_raw(0, fit.placed[: fit.spots]) / model.shape * (rows, columns)
    inside = ((places >= 0) & (places < (rows, columns))).all(1)
    inside &= np.array([image.role == "signal" for image in model.images])[fit.image[: fit.spots]]
    block = (fit.round[: fit.spots] * rows + places[:, 0] // 1) * columns + places[:, 1] // 1
    spots, hits = (
        np.bincount(block[chosen].astype(int), minlength=lost.size).reshape(grid).astype("f4")
        for chosen in (inside, inside & matched)
    )
    covered = np.zeros(grid, bool)
    for role in ("nuclei", "cells", "signal"):
        shown = [
            [image for image in features if (image.round, image.role) == (name, role)]
            for name in model.rounds
        ]
        some = [r for r, name in enumerate(model.rounds) if shown[r] and name in fit.start.rounds]
        if len(some) < 2:
            continue
        pictures = np.array([_picture(features, shown[r], maps, (rows, columns)) for r in some])
        if role == "signal":
            covered[some] = np.isfinite(pictures[:, ::_BLOCK, ::_BLOCK])
            gone, intact = _compare(_band(pictures, 1, 4), haze=True)
            local = _window(spots[some], 5)
            usual = [
                np.mean(n[kept]) if kept.any() else 0 for n, kept in zip(local, intact, strict=True)
            ]
            gone &= local <= _LOST * np.reshape(usual, (-1, 1, 1))
        else:
            fine, coarse = _band(pictures, 0, 1), _band(pictures, 1, 3)
            gone, intact = _compare(fine + coarse, haze=False)
            sharpness[some] = _sharpness(fine, coarse)
        lost[some] |= _regions(gone, intact)
        if role != "signal":
            found["lost_stain"] = lost.copy()
    if codes is not None:
        lit = np.transpose([codes[:, model.round_of == r].any(1) for r in range(grid[0])])
        lit = lit[lit.sum(1) > 1]
        some = np.flatnonzero(lit.any(0) & covered.any((1, 2))).tolist()
        if len(some) > 1:
            gone, intact = _unmatched(spots[some], hits[some], covered[some], lit[:, some])
            lost[some] |= _regions(gone, intact)
    return found


def _picture(
    features: Mapping[Image, Features],
    images: Sequence[Image],
    maps: TileTransforms,
    blocks: tuple[int, int],
) -> np.ndarray:
    """The sum of one round's images without their spots, small and aligned; NaN beyond them."""
    shape = np.array(maps.model.shape)
    size = np.multiply(blocks, _BLOCK)
    if images[0].role == "signal":
        total = np.sum([features[image].haze for image in images], axis=0)
    else:
        total = features[images[0]].thumbnail
    extent = np.multiply(features[images[0]].thumbnail.shape, shrinkage(maps.model.shape))
    small = cv2.resize(total, size[::-1].tolist(), interpolation=cv2.INTER_AREA)
    # One block more on each side lets linear interpolation reach the edges.
    nodes = np.moveaxis(np.indices((blocks[0] + 2, blocks[1] + 2)), 0, -1)
    centres = (nodes.reshape(-1, 2) - 0.5) * shape / blocks - 0.5
    raw = maps.to_raw(maps.model.images.index(images[0]), maps.to_fitted(centres))
    at = ((raw + 0.5) * size / extent - 0.5).astype("f4").reshape(nodes.shape)
    at = cv2.resize(at, None, fx=_BLOCK, fy=_BLOCK)[_BLOCK:-_BLOCK, _BLOCK:-_BLOCK]
    out = cv2.remap(small, at[..., 1], at[..., 0], cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)
    return np.where(((at > -1) & (at < size)).all(2), out, np.nan)


def _band(pictures: np.ndarray, narrow: float, wide: float) -> np.ndarray:
    def blur(picture: np.ndarray, sigma: float) -> np.ndarray:
        return (
            filter_known(lambda p: cv2.GaussianBlur(p, (0, 0), sigma), picture)
            if sigma
            else picture
        )

    return np.array([blur(picture, narrow) - blur(picture, wide) for picture in pictures])


def _window(blocks: np.ndarray, side: int) -> np.ndarray:
    """Sums over squares of blocks, along the last two axes."""
    return ndimage.uniform_filter(blocks, side, mode="constant", axes=(-2, -1)) * side**2


def _compare(bands: np.ndarray, haze: bool) -> tuple[np.ndarray, np.ndarray]:
    """The (round, rows, columns) blocks that lack the structure of the others, and that have it.

    The reference in each block is the round that most others agree with. Where none agree it is
    the first, as cells come off after it. A crowded gene adds `haze` to a round, so another round
    has lost its haze only where it is also flat.
    """
    count, rows, columns = len(bands), bands.shape[1] // _BLOCK, bands.shape[2] // _BLOCK
    split = bands.reshape(count, rows, _BLOCK, columns, _BLOCK).transpose(1, 3, 0, 2, 4)
    split = split.reshape(rows, columns, count, -1) / (np.nanmax(np.abs(bands), initial=0) + 1e-30)
    seen = ndimage.minimum_filter(np.isfinite(split).all(3).transpose(2, 0, 1), (1, 3, 3))
    split = np.nan_to_num(split)
    gram = _window((split @ split.swapaxes(2, 3)).transpose(2, 3, 0, 1), 3)
    energy = np.abs(gram[range(count), range(count)]) + 1e-12
    correlation = gram / np.sqrt(energy * energy[:, None])
    alike = (correlation > _ALIKE) & seen & seen[:, None]
    alike[range(count), range(count)] = False
    votes, relative = alike.sum(1), energy / energy.mean((1, 2), keepdims=True)
    reference = (votes + (votes > 0) * relative / (1 + relative)).argmax(0)
    gone, intact = np.zeros((2, count, rows, columns), bool)
    for fixed, moving in np.argwhere(alike.sum((2, 3)) >= _SMALLEST):
        same, slope = alike[fixed, moving], gram[fixed, moving] / energy[fixed]
        strength = energy[[fixed, moving]][:, same]
        usual = np.median(strength, axis=1)
        noise = np.quantile(strength * (1 - correlation[fixed, moving][same]), 0.25, axis=1)
        judged = (reference == fixed) & seen[fixed] & seen[moving]
        judged &= energy[fixed] > max(0.2 * usual[0], 6 * noise[0])
        gain = np.median(slope[same])
        likeness = correlation[fixed, moving] / np.median(correlation[fixed, moving][same])
        faded, weak = slope < _LOST * gain, slope < _INTACT * gain
        if haze:
            gone[moving] |= judged & faded & (energy[moving] < max(0.15 * usual[1], 2 * noise[1]))
        else:  # one nucleus is somewhat like any other that a fold lays in its place
            gone[moving] |= judged & (faded | (weak & (likeness < 0.5)))
        kept = judged & ~weak & (likeness > 0.92)
        intact[moving] |= kept
        intact[fixed] |= kept
    return gone, intact


def _sharpness(fine: np.ndarray, coarse: np.ndarray) -> np.ndarray:
    """The fine detail that each round shares with another, as a share of the sharpest round's."""
    detail, outline = (np.cov(np.nan_to_num(b).reshape(len(b), -1)) for b in (fine, coarse))
    alike = outline > _ALIKE * np.sqrt(np.outer(*[np.diag(outline)] * 2))
    np.fill_diagonal(alike, False)
    shared = np.divide(detail, outline, out=np.zeros_like(detail), where=alike).max(1)
    return np.where(alike.any(1), shared / (shared.max() + 1e-30), np.nan)


def _unmatched(
    spots: np.ndarray, hits: np.ndarray, covered: np.ndarray, lit: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The blocks where a round has far too few spots that match the others', and where enough.

    `lit` is (gene, round). The other arrays are (round, rows, columns).
    """
    totals = hits.sum((1, 2))
    share = np.maximum(totals / (totals.max() + 1), 0.2)[:, None, None]
    rate = (totals / (spots.sum((1, 2)) + 1))[:, None, None]
    gone, intact = np.zeros((2, *hits.shape), bool)
    for r, mine in enumerate(covered):
        # Where one gene prevails, all rounds in which it is dark are poor in spots together.
        dark = (~lit[~lit[:, r]]).sum(1)
        rank = dark.min() - 2 if len(dark) else max(len(hits) - 3, 0)
        undecided = mine.copy()
        for side in (3, 5, 9, 15, 2 * max(mine.shape) + 1):
            local = _window(hits * mine, side)
            others = np.sort(np.delete(local / share, r, 0), axis=0) * share[r]
            # Spots that are there but match nothing need no such allowance.
            stray = np.minimum(others[len(others) // 2], _window(spots[r], side) * rate[r])
            expected = np.maximum(others[rank] * (rank >= 0), stray)
            judged = undecided & (expected > _EXPECTED)
            gone[r] |= judged & (local[r] < _LOST * expected)
            intact[r] |= judged & (local[r] > _INTACT * expected)
            intact[r] |= undecided & (local[r] > np.maximum(_INTACT * expected, _EXPECTED))
            undecided &= ~(judged | intact[r])
            if not undecided.any():
                break
    return gone, intact


def _regions(gone: np.ndarray, intact: np.ndarray) -> np.ndarray:
    """Grow what is lost halfway to what is intact, and by a block for its ragged edge."""
    lost = np.zeros_like(gone)
    for index in np.flatnonzero(gone.sum((1, 2)) >= _SMALLEST):
        labels = ndimage.label(gone[index], np.ones((3, 3)))[0]
        seeds = gone[index] & (np.bincount(labels.ravel()) >= _SMALLEST)[labels]
        if seeds.any():
            to_lost, to_intact = (
                cv2.distanceTransform((~one).view("u1"), cv2.DIST_L2, 3)
                for one in (seeds, intact[index])
            )
            lost[index] = ndimage.maximum_filter(to_lost <= np.minimum(to_intact, _REACH), 3)
    return lost
