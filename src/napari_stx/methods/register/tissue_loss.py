"""Where in a tile a round lacks the tissue that the other rounds show.

Tissue that has come off, folded or lies under a bubble is found from three witnesses: a stain that
each round repeats, the haze in the signal, and the spots that barcoded rounds share. Each says of
some blocks that they are lost or intact, and the others go with the nearest of those. The signal
also varies with the genes that are expressed, so a stain overrules it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import cv2
import numpy as np

from napari_stx.methods.register.blocks import patches, widened, window_sums
from napari_stx.methods.register.bundle_adjustment import BundleAdjustment
from napari_stx.methods.register.features import Features, shrinkage
from napari_stx.methods.register.pictures import (
    BLOCK,
    Gram,
    aligned_pictures,
    band_passed,
    blurred_pictures,
    local_gram,
    sample_places,
)
from napari_stx.methods.register.warps import TileTransforms
from napari_stx.model.experiment import Image
from napari_stx.model.tasks import Arrays
from napari_stx.numerics.quantiles import quantile_where

_ALIKE = 0.7  # the correlation at which two rounds show the same thing
_SAME = 0.8  # the same for outlines alone, in which any two nuclei are somewhat alike
_SOFT = 0.8  # of a stain's detail: in the benchmarks resampling leaves 0.85, and a 4 px blur 0.7
_LOST, _INTACT = 0.25, 0.6  # of the contrast, or of the matched spots, that is expected
_EXPECTED = 20  # spots, of which chance leaves under a quarter once in 60,000 times
_GLOW = 2.0  # times the light of the spots
_CALLING = 0.08  # of the matched spots: simulated MERFISH has 0.17 if lost, and up to 0.04 if not
_SEVERAL_NUCLEI = 100  # blocks
_REACH = 8  # blocks without evidence over which a loss is taken to go on
_SMALLEST = 9  # blocks: less is one window's opinion


def loss_grid(shape: tuple[int, int], unit: float) -> tuple[int, int]:
    """The rows and columns of the blocks in which a tile is judged."""
    step = max(16 * unit, max(shape) / 64)
    return max(round(shape[0] / step), 1), max(round(shape[1] / step), 1)


def find_losses(
    features: Mapping[Image, Features],
    fit: BundleAdjustment,
    partners: np.ndarray,
    maps: TileTransforms,
    codes: np.ndarray | None,
) -> Arrays:
    """The (round, rows, columns) blocks that lack signal, lack stain, or are out of focus.

    Also each stain's sharpness, and whether it is "foreign": of other cells than any other round's.

    `partners` is (2, pairs): the fit's spots that are one object in two rounds, both ways round.
    """
    model = fit.model
    rows, columns = loss_grid(model.shape, fit.unit)
    grid = len(model.rounds), rows, columns
    lost, sharpness = np.zeros(grid, bool), np.full(len(model.rounds), np.nan)
    found = {"lost": lost, "lost_stain": lost.copy(), "stain_sharpness": sharpness}
    found |= {"defocused": lost.copy(), "foreign": np.zeros(len(model.rounds), bool)}
    if len(fit.start.rounds) < 2:
        return found
    y, x = maps.to_raw(0, fit.placed[: fit.spots]).T * np.c_[np.divide(grid[1:], model.shape)]
    inside = (y >= 0) & (y < rows) & (x >= 0) & (x < columns)
    inside &= np.array([image.role == "signal" for image in model.images])[fit.image[: fit.spots]]
    block = (fit.round[: fit.spots] * rows + y.astype(int)) * columns + x.astype(int)

    def count(chosen: np.ndarray) -> np.ndarray:
        tally = np.bincount(block[inside & chosen], minlength=lost.size)
        return tally.reshape(grid).astype("f4")

    spots, hits = count(inside), count(np.bincount(partners[0], minlength=fit.spots) > 0)

    def missed(gone: np.ndarray, some: Sequence[int]) -> np.ndarray:
        """With barcodes, only the patches whose molecules should have shown in the round."""
        if codes is not None:
            for k in np.flatnonzero(gone.sum((1, 2)) >= _SMALLEST).tolist():
                calls, seen = _calls_for(some[k], fit, partners, codes)
                calling = (count(calls) - count(calls & seen) / _LOST).sum(0)
                gone[k] &= _called_patches(gone[k], calling, hits.sum(0))
        return gone

    covered, vouched = np.zeros((2, *grid), bool)
    for role in ("nuclei", "cells", "signal"):
        shown = [
            [image for image in features if (image.round, image.role) == (name, role)]
            for name in model.rounds
        ]
        some = [r for r, name in enumerate(model.rounds) if shown[r] and name in fit.start.rounds]
        if len(some) < 2:
            continue
        layers = [[features[image] for image in shown[r]] for r in some]
        at = [sample_places(shown[r][0], maps, (rows, columns)) for r in some]
        if role == "signal":
            pictures = aligned_pictures([[one.haze for one in layer] for layer in layers], at)
            covered[some] = np.isfinite(pictures[:, ::BLOCK, ::BLOCK])
            glow = band_passed(pictures, 1, 4)
            gone, intact = _compare(glow, haze=True)
            if (gone := gone & _scarce(spots[some], intact)).any():
                light = aligned_pictures([[one.thumbnail for one in layer] for layer in layers], at)
                gone &= _outshines(glow, band_passed(light - pictures, 1, 4))
            # One crowded gene is a glow of its own, so without barcodes it takes several.
            gone &= codes is not None or min(map(len, layers)) > 1
            gone = missed(gone & ~vouched[some].any((1, 2), keepdims=True), some)
        else:
            pictures = aligned_pictures([[layer[0].thumbnail] for layer in layers], at)
            smooth = blurred_pictures(pictures, 1)
            fine, coarse = pictures - smooth, smooth - blurred_pictures(pictures, 3)
            outlines = local_gram(coarse)
            gone, intact = _compare(fine + coarse, haze=False)
            rims = np.array([_steepness(layer[0].thumbnail, model.shape) for layer in layers])
            rims /= np.quantile(rims, 0.5, method="higher") + 1e-30
            # Noise adds to the steepness, which may thus show a slight blur but not a great one.
            sharpness[some] = np.minimum(_sharpness(fine, coarse), np.maximum(rims, _SOFT))
            vouched[some] |= intact
            found["defocused"][some] |= _defocused(local_gram(fine), outlines, spots[some])
            found["foreign"][some] |= _foreign(coarse, outlines) & (role == "nuclei")
        lost[some] |= _regions(gone, intact)
        found["lost_stain"] |= lost & (role != "signal")
    if codes is not None:
        lit = np.transpose([codes[:, model.round_of == r].any(1) for r in range(grid[0])])
        lit = lit[lit.sum(1) > 1]
        some = np.flatnonzero(lit.any(0) & covered.any((1, 2))).tolist()
        if len(some) > 1:
            gone, intact = _unmatched(spots[some], hits[some], covered[some], lit[:, some])
            # A stain is too coarse to vouch for spots that are there, but lie off their partners.
            astray = window_sums(spots[some] - hits[some], 3) > _EXPECTED
            gone &= astray | ~widened(vouched[some], _REACH // 2)
            lost[some] |= _regions(missed(gone, some), intact | vouched[some])
    return found


def _outshines(glow: np.ndarray, sparkle: np.ndarray) -> np.ndarray:
    """Whether each round's haze is the tissue's own, and not only light that spots scatter."""
    haze, spots = (np.nansum(band**2, axis=(1, 2), keepdims=True) for band in (glow, sparkle))
    return haze > _GLOW**2 * spots


def _scarce(spots: np.ndarray, intact: np.ndarray) -> np.ndarray:
    """The blocks around which a round has far fewer spots than where it is intact."""
    local = np.rint(window_sums(spots, 5))
    usual = [np.mean(n[kept]) if kept.any() else 0 for n, kept in zip(local, intact, strict=True)]
    return local <= _LOST * np.reshape(usual, (-1, 1, 1))


def _compare(bands: np.ndarray, haze: bool) -> tuple[np.ndarray, np.ndarray]:
    """The (round, rows, columns) blocks that lack the structure of the others, and that have it.

    The reference in each block is the round that most others agree with. Where none agree it is
    the first, as cells come off after it. A crowded gene adds `haze` to a round, so another round
    has lost its haze only where it is also flat.
    """
    gram, energy, correlation, seen = local_gram(bands)
    count, rows, columns = seen.shape
    alike = (correlation > _ALIKE) & seen & seen[:, None]
    alike[range(count), range(count)] = False
    votes, relative = alike.sum(1), energy / energy.mean((1, 2), keepdims=True)
    reference = (votes + (votes > 0) * relative / (1 + relative)).argmax(0)
    # For each pair of rounds, (fixed, moving): what is usual where the two are alike.
    alike, correlation = alike.reshape(count, count, -1), correlation.reshape(count, count, -1)
    slope = (gram / energy[:, None]).reshape(count, count, -1)
    energy, seen, fixed = energy.reshape(count, -1), seen.reshape(count, -1), reference.ravel()
    usual = quantile_where(energy[:, None], alike, 0.5)
    noise = quantile_where(energy[:, None] * (1 - correlation), alike, 0.25)
    gain, typical = (quantile_where(one, alike, 0.5) for one in (slope, correlation))
    # From here on, (moving, block): each round against the block's reference.
    block = np.arange(rows * columns)
    slope, correlation = slope[fixed, :, block].T, correlation[fixed, :, block].T
    judged = (np.count_nonzero(alike, axis=2) >= _SMALLEST).T[:, fixed] & seen & seen[fixed, block]
    judged &= energy[fixed, block] > np.maximum(0.2 * usual, 6 * noise).T[:, fixed]
    gain, typical = gain.T[:, fixed], typical.T[:, fixed]
    faded, weak = slope < _LOST * gain, slope < _INTACT * gain
    if haze:
        gone = judged & faded & (energy < np.maximum(0.15 * usual, 2 * noise)[:, fixed])
    else:  # one nucleus is somewhat like any other that a fold lays in its place
        gone = judged & (faded | (weak & (correlation < 0.5 * typical)))
    intact = judged & ~weak & (correlation > 0.92 * typical)
    intact[fixed, block] = intact.any(0)
    return gone.reshape(count, rows, columns), intact.reshape(count, rows, columns)


def _sharpness(fine: np.ndarray, coarse: np.ndarray) -> np.ndarray:
    """The fine detail that each round shares with another, as a share of the sharpest round's."""
    detail, outline = (_products(band) for band in (fine, coarse))
    alike = outline > _ALIKE * np.sqrt(np.outer(*[np.diag(outline)] * 2))
    np.fill_diagonal(alike, False)
    shared = np.divide(detail, outline, out=np.zeros_like(detail), where=alike).max(1)
    return np.where(alike.any(1), shared / (shared.max() + 1e-30), np.nan)


def _products(bands: np.ndarray) -> np.ndarray:
    """The sums of products of each two rounds' band-passed pictures, whose means are near zero."""
    known = np.where(np.isnan(bands), 0, bands).reshape(len(bands), -1).astype(float)
    return known @ known.T


def _steepness(thumbnail: np.ndarray, shape: tuple[int, int]) -> float:
    """The energy of a stain's gradients at 2 px over that at 8 px, before any resampling."""
    sigma = max(2 / shrinkage(shape), 0.6)
    sums = []
    for one in (sigma, 4 * sigma):
        weights = cv2.getGaussianKernel(round(8 * one + 1) | 1, one, cv2.CV_32F)
        # Some of the rows are enough, and only those are filtered along themselves.
        rows = cv2.filter2D(thumbnail, -1, weights)[:: 2 if len(thumbnail) < 256 else 4]
        sums.append(np.nansum(np.square(np.diff(cv2.filter2D(rows, -1, weights.T)), dtype=float)))
    fine, coarse = sums
    return float(fine / (coarse + 1e-30))


def _foreign(coarse: np.ndarray, outlines: Gram) -> np.ndarray:
    """The rounds that share under half of their nuclei with any other, and contradict it.

    A round that has lost cells, or has moved far, shows none where the others have none.
    """
    _, energy, correlation, seen = outlines
    weight = energy[:, None] * (seen & seen[:, None])
    shared, overlap = (weight * (correlation > _SAME)).sum((2, 3)), weight.sum((2, 3))
    whole = energy.sum((1, 2)) * coarse[0].size / (np.isfinite(coarse).sum((1, 2)) + 1)
    # In a thin overlap, one or two nuclei can match by chance.
    blocks = (weight > energy.mean((1, 2))[:, None, None, None] / 2).sum((2, 3))
    ample = (shared > whole[:, None] / 3) | (blocks > _SEVERAL_NUCLEI)
    same = (shared > 0.5 * whole[:, None]) | (ample & (shared > 0.9 * overlap))
    np.fill_diagonal(same, False)
    return ~(same | same.T).any(1)


def _defocused(fine: Gram, coarse: Gram, spots: np.ndarray) -> np.ndarray:
    """The blocks with few spots where a stain has the others' outlines, but not their detail."""
    detail, power, _, _ = fine
    outline, energy, correlation, seen = coarse
    alike = (correlation > _SAME) & seen & seen[:, None] & (detail > 0)
    alike &= energy > 0.2 * energy.mean((1, 2), keepdims=True)
    alike[range(len(seen)), range(len(seen))] = False
    # Of the two regression slopes, those are taken that noise and misalignment can only raise.
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        kept = np.where(alike, power[:, None] * energy / (detail * outline), np.inf).min(1)
    flat = kept.reshape(len(kept), -1)
    best = quantile_where(flat, np.isfinite(flat), 0.9)
    kept /= np.where(best > 0, np.minimum(best, 1), 1)[:, None, None]
    blurred = _regions(kept < _SOFT, np.isfinite(kept) & (kept > (1 + _SOFT) / 2))
    # The stain alone may be off its plane. Spots are counted against the stain at hand.
    found, tissue = (
        np.array([(one * part).sum((1, 2)) for part in (blurred, ~blurred)])
        for one in (spots, np.sqrt(energy))
    )
    expected = found[1] * tissue[0] / (tissue[1] + 1e-30)
    return blurred & ((expected > _EXPECTED) & (found[0] < _LOST * expected))[:, None, None]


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
            local = window_sums(hits * mine, side)
            others = np.sort(np.delete(local / share, r, 0), axis=0) * share[r]
            # Spots that are there but match nothing need no such allowance.
            stray = np.minimum(others[len(others) // 2], window_sums(spots[r], side) * rate[r])
            expected = np.maximum(others[rank] * (rank >= 0), stray)
            judged = undecided & (expected > _EXPECTED)
            gone[r] |= judged & (local[r] < _LOST * expected)
            intact[r] |= judged & (local[r] > _INTACT * expected)
            intact[r] |= undecided & (local[r] > np.maximum(_INTACT * expected, _EXPECTED))
            undecided &= ~(judged | intact[r])
            if not undecided.any():
                break
    return gone, intact


def _calls_for(
    round_: int, fit: BundleAdjustment, partners: np.ndarray, codes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The spots whose other rounds spell a codeword that is bright in this one, and no dark one.

    Where the genes at hand are simply dark in the round, there are none. Also the spots that the
    round does show.
    """
    mine = fit.model.round_of == round_
    own, other = np.c_[partners, np.tile(np.unique(partners[0]), (2, 1))]
    light = np.zeros((fit.spots, len(mine)), "f4")
    light[own, fit.image[other]] = fit.strength[other]
    seen = light[:, mine].sum(1) > 0
    light[:, mine] = 0
    bright, found = codes[:, mine].any(1), []
    for part in np.array_split(light, len(light) * len(codes) // 2**22 + 1):
        lit, dark = ((part @ (codes[one] > 0).T).max(1, initial=0) for one in (bright, ~bright))
        found.append(lit > 1.1 * dark)
    return np.concatenate(found), seen


def _called_patches(gone: np.ndarray, calling: np.ndarray, hits: np.ndarray) -> np.ndarray:
    patch = patches(gone)
    calls, matched = (np.bincount(patch.flat, n.flat) for n in (calling, hits))
    # Each molecule gives at least two spots.
    return (calls > np.maximum(_CALLING * matched, 2 * _EXPECTED))[patch]


def _regions(gone: np.ndarray, intact: np.ndarray) -> np.ndarray:
    """Grow what is lost halfway to what is intact, and by a block for its ragged edge."""
    lost = np.zeros_like(gone)
    for index in np.flatnonzero(gone.sum((1, 2)) >= _SMALLEST):
        labels = patches(gone[index])
        seeds = gone[index] & (np.bincount(labels.ravel()) >= _SMALLEST)[labels]
        if seeds.any():
            to_lost, to_intact = (
                cv2.distanceTransform((~one).view("u1"), cv2.DIST_L2, 3)
                for one in (seeds, intact[index])
            )
            lost[index] = widened(to_lost <= np.minimum(to_intact, _REACH), 1)
    return lost
