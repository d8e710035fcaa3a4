"""Channels and rounds that are mirrored or turned: finding them, and reading them upright.

The evidence is the cross-correlation of two pictures under each of the square's eight symmetries.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import cv2
import numpy as np

from napari_stx.methods.register.affine_model import AffineModel
from napari_stx.methods.register.coarse import CoarseFit
from napari_stx.methods.register.features import Features
from napari_stx.methods.register.point_sets import NEAR
from napari_stx.methods.register.summary import overruled, way_out
from napari_stx.model.experiment import Image, Tile
from napari_stx.model.raster import Array, load
from napari_stx.model.tasks import Arrays
from napari_stx.model.work import passed, put_right

ORIENTATIONS = (
    "upright",
    "mirrored left to right",
    "mirrored top to bottom",
    "turned by 180 degrees",
    "transposed",
    "turned by 90 degrees",
    "turned by 270 degrees",
    "transposed and turned by 180 degrees",
)
"""By their bits: 1 reverses a raw image's columns, 2 its rows, and 4 then transposes it."""

_SIDE = 256
_BEYOND_CHANCE = 4.0  # standard deviations above what the other orientations give
_MATCHED = 20.0  # the evidence that stands for spots or landmarks that coincide


@dataclass(frozen=True, eq=False)
class UprightStack:
    """A lazy (z, y, x) stack with its orientation undone."""

    stack: Array
    orientation: int
    ndim = 3

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.stack.shape)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.stack.dtype)

    def __getitem__(self, key: tuple[slice, slice, slice]) -> np.ndarray:
        window = list(key[:0:-1] if self.orientation & 4 else key[1:])
        for axis, (bit, side) in enumerate(zip((2, 1), self.shape[1:], strict=True)):
            if self.orientation & bit:
                start, stop, _ = window[axis].indices(side)
                window[axis] = slice(side - stop, side - start)
        return np.ascontiguousarray(_upright(load(self.stack[(key[0], *window)]), self.orientation))


def upright_tile(tile: Tile, mirrored: Mapping[Image, int]) -> Tile:
    """The tile as it would have been, had no image been mirrored."""
    turned = {i: UprightStack(s, mirrored[i]) for i, s in tile.stacks.items() if i in mirrored}
    return replace(tile, stacks={**tile.stacks, **turned})


def onto_raw(tile: Tile) -> Tile:
    """An aligned `upright_tile` with its own stacks again, and warps that do the flipping."""
    stacks, warps, centre = dict(tile.stacks), dict(tile.warps), (np.array(tile.shape) - 1) / 2
    for image in stacks:
        while isinstance(stack := stacks[image], UprightStack):
            warp, linear = warps[image], _linear(stack.orientation)
            matrix = linear @ warp.matrix
            matrix[:, 2] += centre - linear @ centre
            bend = None if warp.bend is None else np.tensordot(linear.astype("f4"), warp.bend, 1)
            stacks[image], warps[image] = stack.stack, replace(warp, matrix=matrix, bend=bend)
    return replace(tile, stacks=stacks, warps=warps)


def orientation_evidence(
    features: Mapping[Image, Features],
    model: AffineModel,
    start: CoarseFit,
    confirmed: np.ndarray,
    unit: float,
) -> Arrays:
    """For channels and for rounds, (fixed, moving, 8) z scores for the orientation of `moving`.

    Rounds that are `confirmed` by their spots are known to agree.
    """
    count = 8 if model.shape[0] == model.shape[1] else 4  # a transposed oblong would not fit

    def picture(images: Sequence[Image]) -> list[np.ndarray]:
        return _bands([features[image].small for image in images])

    channels = np.zeros((len(model.channels),) * 2 + (8,))
    shown = dict.fromkeys(image.channel for image in features)
    groups = [list(start.colours), *([name] for name in shown if name not in start.colours)]
    indices = [[model.channels.index(name) for name in group] for group in groups]
    channels[..., 0][np.ix_(indices[0], indices[0])] = _MATCHED
    pictures = [picture([i for i in features if i.channel in group]) for group in groups]
    for a, b in combinations(range(len(groups)), 2):
        scores = _scores(pictures[a], pictures[b], count, NEAR * unit / max(model.shape))
        channels[indices[a], indices[b], :count] = scores

    rounds = np.zeros((len(model.rounds),) * 2 + (8,))
    sure = np.flatnonzero(confirmed).tolist() or [model.rounds.index(next(iter(start.rounds)))]
    rounds[..., 0][np.ix_(sure, sure)] = _MATCHED
    by_round = [{i.channel: i for i in features if i.round == name} for name in model.rounds]
    fixed = by_round[sure[0]]
    for index, moving in enumerate(by_round):
        if moving and index not in sure:
            shared = [name for name in moving if name in fixed]
            shared = [name for name in shared if fixed[name].role != "signal"] or shared
            pair = [picture([one[name] for name in shared or one]) for one in (fixed, moving)]
            rounds[sure[0], index, :count] = _scores(pair[0], pair[1], count, 0.25)
    return {"channel_orientations": channels, "round_orientations": rounds}


def image_orientations(
    features: Mapping[Image, Features], model: AffineModel, correlation: np.ndarray, unit: float
) -> np.ndarray:
    """(image, 8) z scores against the rest of its round, for each image whose haze is an odd one.

    `correlation` is the best of each image's haze with another's.
    """
    scores, count = np.zeros((len(model.images), 8)), 8 if model.shape[0] == model.shape[1] else 4
    for index in np.flatnonzero(correlation < 0.5 * np.nanmedian(correlation)):
        image = model.images[index]
        others = [f.small for i, f in features.items() if i.round == image.round and i != image]
        if image.role == "signal" and len(others) > 1:
            pair = _bands(others), _bands([features[image].small])
            scores[index, :count] = _scores(*pair, count, NEAR * unit / max(model.shape))
    return scores


def find_mirrored(fits: Sequence[Arrays], model: AffineModel, kind: str) -> dict[Image, int]:
    """The orientation of each image that disagrees with most: by "round", "channel" or "image"."""
    scores = np.array([fit[f"{kind}_orientations"] for fit in fits])
    # Stouffer's sum over the tiles that could tell.
    pooled = scores.sum(0) / np.sqrt(np.maximum(scores.any(-1).sum(0), 1))[..., None]
    if kind == "image":
        odd = pooled.max(1) > np.maximum(_BEYOND_CHANCE, 2 * pooled[:, 0])
        return {model.images[i]: int(pooled[i].argmax()) for i in np.flatnonzero(odd)}
    names = model.rounds if kind == "round" else model.channels
    found = {name: one for name, one in zip(names, _against_majority(pooled), strict=True) if one}
    return {i: found[getattr(i, kind)] for i in model.images if getattr(i, kind) in found}


def report_mirrored(mirrored: Mapping[Image, int], kind: str, trusted: bool) -> None:
    """Say what `find_mirrored` found, and whether it is undone."""
    names = {
        (str(i) if kind == "image" else f"{kind} {getattr(i, kind)}"): one
        for i, one in mirrored.items()
    }
    remarks = " and ".join(f"{name} is {ORIENTATIONS[one]}" for name, one in names.items())
    if not mirrored:
        passed("mirrored", f"No {kind} matches the others better if mirrored or turned.")
    elif trusted:
        overruled("mirrored", f"Against the rest, {remarks}.")
    else:
        put_right(
            "mirrored",
            f"Against the rest, {remarks}. Those images are flipped back. {way_out('mirrored')}",
        )


def _against_majority(scores: np.ndarray) -> list[int]:
    """Join the surest pairs first, and call the commonest orientation of each group upright."""
    best, top = scores.argmax(2), scores.max(2)
    # A symmetrical tissue also matches its mirror image, but no better than itself.
    best[top < 2 * scores[..., 0]] = 0
    group, linear = np.arange(len(top)), np.tile(np.eye(2), (len(top), 1, 1))
    for a, b in sorted(np.argwhere(top > _BEYOND_CHANCE).tolist(), key=lambda p: -top[*p]):
        if group[a] != group[b]:
            joining = group == group[b]
            linear[joining] = linear[joining] @ linear[b].T @ _linear(best[a, b]) @ linear[a]
            group[joining] = group[a]
    found = np.array([_index(one) for one in linear])
    usual = (max(same := found[group == g].tolist(), key=same.count) for g in group)
    return [_index(one @ _linear(most).T) for one, most in zip(linear, usual, strict=True)]


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    pixels = pixels[..., :: -1 if orientation & 2 else 1, :: -1 if orientation & 1 else 1]
    return pixels.swapaxes(-1, -2) if orientation & 4 else pixels


def _linear(orientation: int) -> np.ndarray:
    """The (2, 2) map from upright to raw (y, x), about the centre."""
    flips = np.diag([-1.0 if orientation & bit else 1.0 for bit in (2, 1)])
    return flips[:, ::-1] if orientation & 4 else flips


def _index(linear: np.ndarray) -> int:
    return next(one for one in range(8) if np.array_equal(_linear(one), linear))


def _bands(thumbnails: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Band-passed pictures at the scales of spots and of cells, in which no object dominates."""
    total = np.sum(thumbnails, axis=0)
    known = np.isfinite(total)
    total[~known] = np.median(total[known]) if known.any() else 0
    scale = min(_SIDE / max(total.shape), 1)
    bands = []
    for shrink in (1, 2, 4):
        size = [cv2.getOptimalDFTSize(int(n * scale / shrink) + 1) for n in total.shape[::-1]]
        total = cv2.resize(total, size, interpolation=cv2.INTER_AREA)
        band = total - cv2.blur(cv2.blur(total, (7, 7)), (7, 7))
        band = np.tanh(band / (2 * np.abs(band).mean() + 1e-30))
        band[:2] = band[-2:] = band[:, :2] = band[:, -2:] = 0  # vignetting bends the filter there
        bands.append(band - band.mean())
    return bands


def _scores(
    fixed: Sequence[np.ndarray], moving: Sequence[np.ndarray], count: int, reach: float
) -> np.ndarray:
    """How far each orientation's peak stands out, at shifts of up to `reach` of the field."""
    scores = []
    for one, other in zip(fixed, moving, strict=True):
        spectrum, radius = cv2.dft(one), round(reach * max(one.shape))
        near = np.ix_(*(np.arange(-radius, radius + 1) % side for side in one.shape))
        peaks = []
        for orientation in range(count):
            turned = cv2.dft(np.ascontiguousarray(_upright(other, orientation)))
            surface = cv2.idft(cv2.mulSpectrums(spectrum, turned, 0, conjB=True))
            # Cytoplasm is dark where nuclei are bright, so either sign counts.
            peaks.append(np.abs(surface[near]).max() / (surface[::2, ::2].std() + 1e-30))
        scores.append(np.array(peaks) - np.median(peaks))
    return np.max(scores, axis=0)
