"""Whether masks lie on their molecules, by cross-correlation with the molecules' density.

Both are band-passed to the size of a cell. Masks are moved only if another orientation or offset
fits far better than chance, and far better than their own: molecules may shun nuclei, or ignore
them.
"""

from __future__ import annotations

import itertools
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import cv2
import numpy as np
import pandas as pd
import shapely

from napari_stx.model.labels import lazy, map_chunks
from napari_stx.model.molecule_table import MoleculeTable
from napari_stx.model.molecules import passing
from napari_stx.model.raster import Array, Raster, load
from napari_stx.model.tasks import Arrays
from napari_stx.model.work import not_measured, passed, put_right, stop
from napari_stx.numerics.windows import central_window

_CHECK = "mask_placement"
_SIDE = 512  # of the coarse copy
_RADIUS = 4  # its pixels; large objects are made no smaller than this
_WINDOW = 4096  # pixels; a larger mask is read whole only if its middle does not fit
_MOST_MOLECULES = 1_000_000
_FEWEST_MOLECULES, _FEWEST_OBJECTS, _MANY_OBJECTS = 300, 8, 100
# In standard deviations of the correlation over all offsets. The best of a million is about 5.
_SEEN, _SURE = 4.0, 6.5
_TURNED = 4.8  # in one small field of a hundred, a wrong orientation reaches 4 by chance
_EXACT = 15.0  # below this, offsets on simulated tissue were wrong by half a nucleus
# Objects, times the share of the density's variance that is not chance. On the yardstick, true
# masks fit their molecules by at least 0.6 times the root of that, and their stain by more.
_GATHERED_OBJECTS, _STAINED_OBJECTS = 64, 20
_SPREAD = (3, 6)  # nuclear radii: scales at which a cultured cell is a peak, and not a plateau
_ELSEWHERE = (
    "but not where the masks have them, in any orientation: check that the masks are this "
    "tissue's, and give their scale with --mask-pixel-um."
)

Points: TypeAlias = np.ndarray | pd.DataFrame | MoleculeTable


@dataclass(frozen=True)
class Move:
    """Flips within the masks' own frame `like`, a swap of their axes, a scaling and a shift."""

    like: Raster
    flips: tuple[bool, bool]
    transposed: bool
    shift: np.ndarray
    """(y, x)"""
    scale: float = 1.0

    @property
    def only_turns(self) -> bool:
        """Whether it neither scales nor shifts."""
        return self.scale == 1 and not self.shift.any()

    def raster(self, raster: Raster) -> Raster:
        """A raster on the masks' grid, moved."""
        top, left = np.add(raster.origin_um, self.shift).tolist()
        data = _oriented(lazy(raster), self.flips, self.transposed)
        step = raster.pixel_um * self.scale
        return replace(raster, data=data, pixel_um=step, origin_um=(top, left), coarser=())

    def outlines(self, outlines: pd.Series) -> pd.Series:
        """Polygons in (x, y), moved."""
        size = (np.array(self.like.data.shape[-2:]) - 1) * self.like.pixel_um

        def moved(xy: np.ndarray) -> np.ndarray:
            yx = xy[:, ::-1] - self.like.origin_um
            yx = np.where(self.flips, size - yx, yx)[:, :: -1 if self.transposed else 1]
            return (yx * self.scale + self.like.origin_um + self.shift)[:, ::-1]

        return pd.Series(
            shapely.transform(outlines.to_numpy(object), moved), outlines.index, object
        )

    def __str__(self) -> str:
        steps = [f"flipped in {axis}" for axis, flip in zip("yx", self.flips, strict=True) if flip]
        steps += ["transposed"] * self.transposed
        steps += [f"scaled by {self.scale:.4g}"] * (self.scale != 1)
        steps += [f"moved by x {self.shift[1]:.4g}, y {self.shift[0]:.4g}"] * bool(self.shift.any())
        return " and ".join(steps)


def misplacement(
    labels: Raster, molecules: pd.DataFrame | MoleculeTable, span: float | None = None
) -> Move | None:
    """The move that lays masks on their molecules, if they need one. Stops if none does.

    `span` is how many times as far as the masks the molecules reach, if that is suspect.
    """
    overlay, own, score, move = _search(labels, molecules)
    # There are only seven other orientations, but a million offsets.
    turned = move is not None and move.only_turns
    if move and score > max(_TURNED if turned else _SURE, 2 * own):
        fit = f"{score:.0f} standard deviations, against {own:.0f}"
        if score > (_SURE if turned else _EXACT):
            put_right(_CHECK, f"The masks missed the molecules, and are {move}: they fit by {fit}.")
            return move
        stop(
            _CHECK,
            f"The masks miss the molecules, and fit them better if roughly {move} ({fit}): give "
            "masks with the molecules' axes and origin, and their scale with --mask-pixel-um.",
        )
        return None
    if own > (_SURE if span else _SEEN):
        _fits(own)
    elif span:
        _check_span(overlay, span)
    elif overlay.should_fit():
        stop(_CHECK, f"The molecules gather in cells, {_ELSEWHERE}")
    return None


def check_foreign(
    labels: Raster, stain: Raster | None, molecules: pd.DataFrame | None, *, placed: bool = True
) -> Move | None:
    """Whether masks from a file are this tissue's, and the turn that lays them on its stain.

    A stain whose tiles are not yet `placed` can confirm masks, but not refute them. Masks that fit
    the molecules in any way are left to `misplacement`.
    """
    if stain is not None:
        overlay, own, score, move = _search(labels, _stained(labels, stain))
        moved = move is not None and score > max(_SURE, 2 * own)
        if not moved and max(own, score) > _SURE:
            fit = f"{max(own, score):.0f} standard deviations"
            passed(_CHECK, f"The masks fit the nuclear stain by {fit}.")
            return None
        if placed and move and moved and move.only_turns:
            put_right(_CHECK, f"The masks missed the nuclear stain, and are {move}.")
            return move
        if placed and molecules is None and move and moved and not _is_drift(move):
            stop(
                _CHECK,
                f"The masks fit the nuclear stain only if {move}: give masks with the images' axes "
                "and origin, and their scale with --mask-pixel-um.",
            )
            return None
        if placed and not moved and overlay.refutes(_STAINED_OBJECTS):
            stop(_CHECK, f"The stain shows nuclei, {_ELSEWHERE}")
            return None
    if molecules is not None:
        overlay, own, score, move = _search(labels, molecules)
        if own > _SEEN or (move and score > max(_SEEN if move.only_turns else _SURE, 2 * own)):
            return None
        if overlay.refutes(_GATHERED_OBJECTS):
            stop(_CHECK, f"The molecules gather in cells, {_ELSEWHERE}")
            return None
    evidence = "the nuclear stain" if molecules is None else "the molecules"
    not_measured(
        _CHECK,
        f"The masks' placement could not be checked against {evidence}, for want of evidence: "
        "see in the viewer that they lie on this tissue.",
    )
    return None


def _places(points: Points, box: list[float] | None = None) -> np.ndarray:
    """(y, x). Of a large table they are a sample, which is drawn within any `box`."""
    if isinstance(points, np.ndarray):
        return points
    if isinstance(points, MoleculeTable):
        points = points.within(box) if box and len(points) > _MOST_MOLECULES else points
        points = points.sample(_MOST_MOLECULES, ["y", "x", "rejected"])
    return passing(points)[["y", "x"]].dropna().to_numpy()


def _is_drift(move: Move) -> bool:
    """Whether the masks may have been drawn on another round than the stain's."""
    side = max(move.like.data.shape[-2:]) * move.like.pixel_um
    upright = move.scale == 1 and not any([*move.flips, move.transposed])
    return bool(upright and abs(move.shift).max() < 0.1 * side)


def _stained(labels: Raster, stain: Raster) -> np.ndarray:
    """Points drawn in proportion to the stain, in the middle of the masks."""
    part = stain.cropped(_middle(labels, _WINDOW // 2).tolist())
    data = part.data[len(part.data) // 2] if part.data.ndim == 3 else part.data
    pixels = load(data).astype(np.float32)
    known = pixels[np.isfinite(pixels)][::7]
    if not known.size:
        return np.zeros((0, 2))
    dark, bright = np.quantile(known, [0.25, 0.99])
    weights = np.nan_to_num(pixels.clip(dark, bright) - dark).ravel().astype(float).cumsum()
    # With far fewer points than pixels, the camera's noise does not make them gather.
    drawn = np.random.default_rng(0).uniform(0, weights[-1], pixels.size // 40 * (bright > dark))
    at = np.unravel_index(np.searchsorted(weights, np.sort(drawn)), pixels.shape)
    return np.transpose(at) * part.pixel_um + part.origin_um


def _middle(labels: Raster, side: int) -> np.ndarray:
    """Top, left, bottom and right of a window of `side` pixels, in the common frame."""
    rows, columns = central_window(labels.data.shape, side)
    corners = np.array([(rows.start, columns.start), (rows.stop, columns.stop)])
    if labels.boxes is not None and len(labels.boxes):
        # Between wells there is only glass, so the window goes to the nearest tissue.
        centres = (labels.boxes[:, :2] + labels.boxes[:, 2:]) // 2 - corners.sum(0) // 2
        nearest = centres[abs(centres).max(1).argmin()]
        corners += nearest * (abs(nearest).max() > side // 4)
    return (corners * labels.pixel_um + labels.origin_um).ravel()


def _search(labels: Raster, points: Points) -> tuple[_Overlay, float, float, Move | None]:
    """The overlay, the masks' fit to the points as they lie, and their best fit with its move."""
    if max(labels.data.shape[-2:]) > _WINDOW:
        box = _middle(labels, _WINDOW).tolist()
        overlay = _Overlay(labels.cropped(box), _places(points, box))
        if (own := overlay.in_place()) > _SURE:
            return overlay, own, own, None
    overlay = _Overlay(labels, _places(points))
    own = overlay.in_place()
    score, move = overlay.best(own)
    if overlay.usable and max(own, score) < _SURE:
        scaled = overlay.best_scale()
        if scaled[0] > _SURE and (scaled[1] is None or overlay.off_centre() > 1):
            score, move = scaled if scaled[1] else (own, None)
    return overlay, own, score, move


def _check_span(overlay: _Overlay, span: float) -> None:
    """Tell masks at another scale from masks that show only a part of the tissue."""
    step = overlay.labels.pixel_um
    stretched = _Overlay(replace(overlay.labels, pixel_um=step * span), overlay.yx)
    if stretched.usable and (span < 1 or stretched.best_scale()[0] > _SURE):
        stop(
            _CHECK,
            f"The molecules span {span:.3g} times the masks, and do not fit them: the masks' pixel "
            f"size (--mask-pixel-um) seems to be about {step * span:.3g}, and not {step:.3g}.",
        )
    elif span > 1:
        not_measured(
            _CHECK, f"The molecules span {span:.3g} times the masks; those beyond have no cell."
        )


def _fits(score: float) -> None:
    passed(_CHECK, f"The masks fit the molecules by {score:.0f} standard deviations.")


def _oriented(data: Array, flips: tuple[bool, ...], transposed: bool) -> Array:
    data = data[..., :: -1 if flips[0] else 1, :: -1 if flips[1] else 1]
    return data.swapaxes(-1, -2) if transposed else data


def _blurred(image: np.ndarray, sigma: float) -> np.ndarray:
    size = (2 * int(4 * sigma + 0.5) + 1,) * 2
    return cv2.GaussianBlur(image.astype(np.float32), size, sigma, borderType=cv2.BORDER_REFLECT)


def _correlation(image: np.ndarray, template: np.ndarray) -> np.ndarray:
    """At every offset at which the two overlap, by FFT."""
    height, width = np.add(image.shape, template.shape) - 1
    shape, spectra = (cv2.getOptimalDFTSize(height), cv2.getOptimalDFTSize(width)), []
    for one in (image, template[::-1, ::-1]):
        padded = np.zeros(shape, np.float32)
        padded[: len(one), : one.shape[1]] = one
        spectra.append(cv2.dft(padded, padded, nonzeroRows=len(one)))
    product = cv2.mulSpectrums(spectra[0], spectra[1], 0)
    return cv2.idft(product, product, cv2.DFT_REAL_OUTPUT | cv2.DFT_SCALE)[:height, :width]


def _vertex(scores: np.ndarray, peak: np.ndarray) -> np.ndarray:
    """How far from `peak` a parabola through its neighbours has its top, along each axis."""
    before, after = (
        scores[*(peak + by * np.eye(2, dtype=int)).clip(0, np.subtract(scores.shape, 1)).T]
        for by in (-1, 1)
    )
    return (after - before) / (2 * (2 * scores[*peak] - before - after) + 1e-9)


def _coarse(block: Array, corner: tuple[int, int], *, factor: int) -> Arrays:
    labels = load(block)
    top, left = (-at % factor for at in corner)
    picked = labels[..., top::factor, left::factor]
    flat = picked.max(0) if picked.ndim == 3 else picked.copy()  # A view would keep the chunk.
    return {"labels": flat, "at": -(-np.array(corner) // factor)}


class _Overlay:
    """Coarse copies of the masks and of the molecules' density, on one grid."""

    def __init__(self, labels: Raster, yx: np.ndarray) -> None:
        self.labels, self.yx, shape = labels, yx, np.array(labels.data.shape[-2:])
        self.usable, self.objects = False, 0
        if len(yx) < _FEWEST_MOLECULES:
            return
        self.factor = int(-(-shape.max() // _SIDE))
        ids = np.zeros(-(-shape // self.factor), np.int64)
        for part in map_chunks(partial(_coarse, factor=self.factor), labels, "Checking the masks"):
            (top, left), (height, width) = part["at"], part["labels"].shape
            ids[top : top + height, left : left + width] = part["labels"]
        areas = np.unique(ids[ids > 0], return_counts=True)[1]
        radius = max(float(np.sqrt(np.median(areas) / np.pi)), 1.0) if len(areas) else 1.0
        coarser = max(int(radius // _RADIUS), 1)  # The band-pass would leave nothing finer.
        ids, self.factor = ids[::coarser, ::coarser], self.factor * coarser
        self.step, self.radius = self.factor * labels.pixel_um, radius / coarser
        self.objects, self.inside = len(areas), np.argwhere(ids > 0)
        # The molecules' own box, unless it is far wider than the masks.
        at = np.rint((yx - labels.origin_um) / self.step)
        low, high = np.quantile(at[:: len(at) // 10**5 + 1], [0.001, 0.999], axis=0).astype(int)
        low, high = np.where(high - low > 2 * _SIDE // coarser, [(0, 0), ids.shape], [low, high])
        at = (at[((at >= low) & (at <= high)).all(1)] - low).astype(int)
        if self.objects < _FEWEST_OBJECTS or len(at) < _FEWEST_MOLECULES:
            return
        self.usable, self.low, size = True, low, high - low + 1
        self.counts = np.bincount(at[:, 0] * size[1] + at[:, 1], minlength=size.prod()).reshape(
            size
        )
        self.covered = ids > 0
        self.mask, self.density = self._band(self.covered), self._band(self.counts, root=True)

    def _band(self, image: np.ndarray, root: bool = False) -> np.ndarray:
        fine = _blurred(image, self.radius / 3)
        fine = np.sqrt(fine) if root else fine  # so that a few crowded cells do not decide
        return fine - _blurred(fine, 1.5 * self.radius)

    def _scores(self, flips: tuple[bool, ...], transposed: bool) -> tuple[np.ndarray, np.ndarray]:
        """The correlation at each offset in standard deviations, and the index of no offset."""
        mask = _oriented(self.mask, flips, transposed)
        products, power = _correlation(self.density, mask), _correlation(self.density**2, mask**2)
        around = (int(12 * self.radius),) * 2
        power = cv2.blur(power, around, borderType=cv2.BORDER_REFLECT)  # as at the offsets around
        # Where the two barely overlap, one cell on another would seem a perfect fit.
        scores = products / np.sqrt(power.clip(power.max() / 4 + 1e-30))
        usual = scores[power >= power.max() / 4]
        spread = 1.4826 * np.median(abs(usual[:: len(usual) // 50_000 | 1])) + 1e-30
        return scores / spread, np.array(mask.shape) - 1 - self.low

    def _near(self, scores: np.ndarray, zero: np.ndarray, radii: float) -> np.ndarray:
        reach = int(np.ceil(radii * self.radius))
        return scores[tuple(slice(max(at - reach, 0), max(at + reach + 1, 0)) for at in zero)]

    def in_place(self) -> float:
        """How well the masks fit as they lie, whether molecules seek them or shun them."""
        if not self.usable:
            return 0.0
        self.upright = self._scores((False, False), False)
        return float(abs(self._near(*self.upright, 0.5)).max(initial=0))

    def best(self, own: float) -> tuple[float, Move | None]:
        """The best fit over the eight orientations and all offsets."""
        if not self.usable or own > max(_SURE, self.upright[0].max() / 2):
            return own, None
        found: list[tuple[float, Move]] = []
        for flip_y, flip_x, transposed in itertools.product((False, True), repeat=3):
            turns = flip_y or flip_x or transposed
            scores, zero = self._scores((flip_y, flip_x), transposed) if turns else self.upright
            turned = Move(self.labels, (flip_y, flip_x), transposed, np.zeros(2))
            unshifted = abs(self._near(scores, zero, 0.5)).max(initial=0)
            if unshifted > 0.9 * abs(scores).max() and turns:
                found.append((unshifted, turned))
                continue
            peak = np.array(np.unravel_index(scores.argmax(), scores.shape))
            peak = peak + _vertex(scores, peak)
            # The coarse copy ends short of the masks' last pixel, which a flip brings to the front.
            short = (np.array(self.labels.data.shape[-2:]) - 1) % self.factor * (flip_y, flip_x)
            shift = (peak - zero) * self.step - short[
                :: -1 if transposed else 1
            ] * self.labels.pixel_um
            shift = np.where(abs(shift) < max(self.radius / 3, 1) * self.step, 0, shift)
            found.append((scores.max(), replace(turned, shift=shift)))
        score, move = max(found, key=lambda one: one[0])
        # Molecules may well lie on one side of their nuclei, as in an epithelium.
        radii = np.hypot(*move.shift) / (self.radius * self.step)
        upright = not any([*move.flips, move.transposed])
        if upright and (radii < 2 or self.off_centre() < min(radii / 2, 2)):
            return float(score), None
        return float(score), move

    def off_centre(self) -> float:
        """The offset in radii at which the masks best fit patches of molecules far wider than they.

        At their own scale, nuclei in the middle of such patches fit the rims better.
        """
        wide, offsets = copy(self), []
        for times in _SPREAD:
            wide.radius = times * self.radius
            wide.mask, wide.density = wide._band(self.covered), wide._band(self.counts, root=True)
            scores, zero = wide._scores((False, False), False)
            offsets.append(np.hypot(*(np.unravel_index(scores.argmax(), scores.shape) - zero)))
        return float(min(offsets)) / self.radius

    def best_scale(self) -> tuple[float, Move | None]:
        """The best fit of the masks, magnified from their corner by a third to three times."""
        some = self.inside[np.random.default_rng(0).permutation(len(self.inside))[:4000]]
        step = self.radius / 4 / max(self.mask.shape)
        scales, padded = np.exp(np.arange(-1.1, 1.1, step)), np.pad(self.density, 1)
        scores = np.zeros(len(scales))
        for i, scale in enumerate(scales):
            at = np.rint(some * scale - self.low + 1).astype(int)
            under = padded[*at.clip(0, np.subtract(padded.shape, 1)).T]
            scores[i] = under.sum() / np.sqrt(max(float(np.count_nonzero(under)), len(some) / 2))
        if scores.any():
            scores /= 1.4826 * np.median(np.abs(scores[scores != 0]))
        scale = float(scales[scores.argmax()])
        move = Move(self.labels, (False, False), False, np.zeros(2), scale)
        unscaled = abs(scores[abs(np.log(scales)) < 2 * step]).max()
        wrong = abs(np.log(scale)) > 8 * step and scores.max() > 2 * unscaled
        return float(scores.max()), move if wrong else None

    def should_fit(self) -> bool:
        """Whether there are many objects, and the molecules clearly gather at their scale."""
        many = self.usable and self.objects >= _MANY_OBJECTS
        return many and self._unrelated() and self._gathering() > 3

    def refutes(self, objects: float) -> bool:
        """Whether true masks could not fail to fit points that gather so, and these do fail."""
        if not self.usable or not self._unrelated():
            return False
        at = self.inside - self.low
        at = at[((at >= 0) & (at < self.counts.shape)).all(1)]
        tissue = cv2.dilate((self.counts > 0).view(np.uint8), np.ones((int(4 * self.radius),) * 2))
        under = int(tissue[*at.T].sum())
        # Whole cells that fill the tissue show no pattern that could fit.
        if 2 * under > tissue.sum() or (ratio := self._gathering()) < 1.25:
            return False
        return self.objects * under / len(self.inside) * (1 - 1 / ratio) > objects

    def _unrelated(self) -> bool:
        unseen = abs(self._near(*self.upright, 2)).max(initial=0) < _SEEN
        return bool(unseen and self.off_centre() > 1)

    def _gathering(self) -> float:
        """The variance of the density at the objects' scale, over that of scattered points."""
        smooth = _blurred(self.counts, 1.5 * self.radius)
        chance = self._band(np.random.default_rng(0).poisson(smooth))
        return float(self._band(self.counts).var() / chance.var())
