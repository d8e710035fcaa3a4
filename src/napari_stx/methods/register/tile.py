"""The task that aligns one tile, and measures how well it did."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from operator import call

import numpy as np

from napari_stx.methods.register.affine_model import AffineModel
from napari_stx.methods.register.blocks import widened
from napari_stx.methods.register.bundle_adjustment import BundleAdjustment, Pairs
from napari_stx.methods.register.coarse import CoarseSearch, copies
from napari_stx.methods.register.features import Features, extract_features, shrinkage, total
from napari_stx.methods.register.focus import MOST_MISSED, fit_focus, missed_depth
from napari_stx.methods.register.image_quality import dead_blocks, image_statistics
from napari_stx.methods.register.intensity import normalise
from napari_stx.methods.register.near_points import distinct
from napari_stx.methods.register.orientation import image_orientations, orientation_evidence
from napari_stx.methods.register.point_sets import poisson_llr, squared, without_dirt
from napari_stx.methods.register.repair import Survey, refit_widely, repair
from napari_stx.methods.register.spots import CLEAR
from napari_stx.methods.register.tissue_loss import find_losses, loss_grid
from napari_stx.methods.register.warps import TileTransforms
from napari_stx.model.experiment import Image, Tile
from napari_stx.model.tasks import Arrays
from napari_stx.numerics.side_by_side import side_by_side

_SEAM_SPOTS = 4000


@dataclass(frozen=True, eq=False)
class Settings:
    """What is the same for all tiles."""

    images: tuple[Image, ...]
    """All images of the experiment. The first is the frame."""
    sigma: float
    rotation: float = 0.0
    """The largest rotation between rounds to look for, in radians."""
    deform: bool = False
    codes: np.ndarray | None = None
    """(gene, image)."""
    colours: dict[str, np.ndarray] = field(default_factory=dict)
    """The channels' matrices to start from, where other tiles have shown them."""

    @property
    def unit(self) -> float:
        """The scale of lengths in pixels, which grows with spots wider than usual."""
        return max(1.0, self.sigma / 1.5)


def align_tile(tile: Tile, settings: Settings) -> Arrays:
    """Fit one tile on its own. The result holds what pooling and stitching need, and no pixels."""
    model, unit = AffineModel(settings.images, tile.shape), settings.unit
    extracted = extract_features(tile, settings.sigma)
    repeats = copies(extracted)
    features = {i: extracted[i] for i in settings.images if i in extracted and i not in repeats}
    fit, survey = _fit(features, model, settings)
    start, pairs = fit.start, fit.match(max(fit.spread, 0.6 * unit))
    deformed = np.array([one.length > 0 for one in fit.deformations])
    found = {
        "values": fit.values,
        "aligned": np.array([name in start.rounds for name in model.rounds]),
        "original": np.array([model.images.index(repeats.get(i, i)) for i in model.images]),
        "deformed": deformed,
        "deformations": np.array([one.shifts for one in fit.deformations], "f4")[deformed],
        "on_signal": fit.on_signal,
    }
    maps = TileTransforms(found, model, fit.values)
    sure = (pairs.posterior > 0.5) & (fit.round[pairs.a] != fit.round[pairs.b])
    ends = np.array([pairs.a, pairs.b]).compress(sure & (pairs.a < fit.spots), axis=1)
    partners = np.c_[ends, ends[::-1]]
    matched = np.bincount(partners[0], minlength=fit.spots) > 0
    hits = np.bincount(fit.round[: fit.spots], matched, len(model.rounds))
    confirmed = hits > max(20, 0.3 * hits.max())
    grid = loss_grid(model.shape, unit)
    centres = maps.to_fitted((np.indices(grid).reshape(2, -1).T + 0.5) * model.shape / grid)
    measurements: list[Callable[[], Arrays]] = [
        partial(find_losses, features, fit, partners, maps, settings.codes),
        partial(_image_checks, features, fit, maps, confirmed),
        partial(_depths, features, fit, pairs, centres),
        partial(_for_other_tiles, features, fit),
        partial(_residuals, fit, pairs),
    ]
    for measured in side_by_side(call, measurements):
        found |= measured
    rounds, channels = (one.reshape(-1, *grid) for one in survey.unfollowed(centres / model.shape))
    # What lies astray at the edge of a fold is part of the fold.
    folded = widened(rounds & found["lost"], rounds[0].size, rounds)
    found["lost"] |= folded
    found["astray"] = (rounds & ~folded)[model.round_of] | channels[model.channel_of]
    # Evenly spread nuclei of other cells can give landmarks by chance.
    on_nuclei = [i.round for *pair, _ in start.landmarks for i in pair if pair[1].role == "nuclei"]
    foreign = found.pop("foreign") & np.isin(model.rounds, on_nuclei) & ~confirmed
    aligned = found["aligned"] & ~foreign
    aligned[model.rounds.index(next(iter(start.rounds)))] |= not aligned.any()
    return {**found, "aligned": aligned}


def _fit(
    features: dict[Image, Features], model: AffineModel, settings: Settings
) -> tuple[BundleAdjustment, Survey]:
    """Search and fit, and again without any match that the fit shows to be false."""
    unit = settings.unit
    search = CoarseSearch(features, shrinkage(model.shape), unit, settings.rotation)
    search.known_colours = settings.colours
    for attempt in range(3):
        start = search.run()
        if settings.codes is not None:
            # Barcoded rounds share spots, if perhaps too few to stand out before the fit.
            coded = {image.round for image in compress(model.images, settings.codes.sum(0))}
            coded -= {name for kind, name in search.sharp if kind == "round"}
            start.linked |= coded & set(start.rounds)
        fit = BundleAdjustment(without_dirt(features, start.rounds), model, start, unit)
        fit.run(settings.deform, settings.codes)
        # Spots that only crowd in the same places can lead the fit astray.
        if attempt < 2 and (blurred := _unconfirmed(fit) - search.sharp):
            search.sharp |= blurred
            continue
        survey = repair(fit, settings.deform, settings.codes)
        fit, survey = refit_widely(fit, survey, settings.codes)
        patchy = set() if settings.codes is None else survey.patchy_channels(fit)
        if patchy <= search.refuted:
            break
        search.refuted |= patchy
    return fit, survey


def _image_checks(
    features: dict[Image, Features],
    fit: BundleAdjustment,
    maps: TileTransforms,
    confirmed: np.ndarray,
) -> Arrays:
    """The evidence for images that are blank, blurred, cut short or mirrored."""
    model, unit = fit.model, fit.unit
    found = image_statistics(features, model)
    return {
        **found,
        **orientation_evidence(features, model, fit.start, confirmed, unit),
        "image_orientations": image_orientations(features, model, found["correlation"], unit),
        "dead": dead_blocks(features, maps, loss_grid(model.shape, unit)),
    }


def _depths(
    features: dict[Image, Features], fit: BundleAdjustment, pairs: Pairs, centres: np.ndarray
) -> Arrays:
    """Each image's focus, and what that takes out of its stack at the `centres` of the blocks."""
    focus = fit_focus(fit, pairs, features)
    missed = missed_depth(fit, features, focus, centres)
    shallow = (missed > MOST_MISSED).reshape(-1, *loss_grid(fit.model.shape, fit.unit))
    return {"focus": focus, "missed_depth": missed.mean(1), "shallow": shallow}


def _for_other_tiles(features: dict[Image, Features], fit: BundleAdjustment) -> Arrays:
    """What is needed to pool the channels' maps, and to stitch."""
    model, rounds = fit.model, fit.start.rounds
    chromatic, rest = model.chromatic, slice(model.chromatic.start)
    normal = fit.normal[rest, rest] + np.diag(fit.prior[rest])
    sensitivity = -np.linalg.solve(normal, fit.normal[rest, chromatic])
    precision = fit.normal[chromatic, chromatic] + fit.normal[chromatic, rest] @ sensitivity
    spots = distinct(fit.placed[: fit.spots], fit.strength[: fit.spots], 2 * fit.unit)[0]
    spots = spots[np.array([name in rounds for name in model.rounds])[fit.round[spots]]]
    return {
        "chromatic_precision": precision,
        "sensitivity": sensitivity,  # how the other rows change with the channels'
        "spots": fit.placed[spots[:_SEAM_SPOTS]].astype(np.float32),
        "clear": fit.strength[spots[:_SEAM_SPOTS]] > CLEAR,
        "thumbnail": _thumbnail(features, next(iter(rounds))),
    }


def outline_tile(tile: Tile, settings: Settings) -> Arrays:
    """What stitching needs of a tile whose images are aligned already."""
    first = next(image.round for image in settings.images if image in tile.stacks)
    stacks = {image: stack for image, stack in tile.stacks.items() if image.round == first}
    features = extract_features(Tile(tile.name, stacks), settings.sigma)
    spots = np.concatenate([found.spots for found in features.values()])
    kept = distinct(spots[:, :2], spots[:, 3], 2 * settings.unit)[0][:_SEAM_SPOTS]
    return {
        "spots": spots[kept, :2].astype(np.float32),
        "clear": spots[kept, 3] > CLEAR,
        "thumbnail": _thumbnail(features, first),
    }


def _thumbnail(features: dict[Image, Features], round_: str) -> np.ndarray:
    images = [image for image in features if image.round == round_]
    stains = [image for image in images if image.role == "nuclei"]
    return normalise(total([features[image].thumbnail for image in stains[:1] or images]))


def _unconfirmed(fit: BundleAdjustment) -> set[tuple[str, str]]:
    """The matched rounds and channels whose spots coincide hardly more than by chance."""
    a, b, squares = fit.candidates(min(fit.spread, fit.unit))
    model, start, found = fit.model, fit.start, set()
    for kind, names, group, matched in (
        ("round", model.rounds, fit.round, start.linked - {next(iter(start.rounds))}),
        ("channel", model.channels, model.channel_of[fit.image], set(list(start.colours)[1:])),
    ):
        across = group[a] != group[b]
        key = np.r_[group[a][across], group[b][across]]
        close, expected = fit.tally(key, np.tile(squares[across], 2), len(names))
        # Fitting brings some chance pairs together, and deformation many more.
        needed = [50 if f.length else 20 for f in fit.deformations] if kind == "round" else 12
        sure = dict(zip(names, poisson_llr(close, expected + 0.3) > needed, strict=True))
        found |= {(kind, name) for name in matched if not sure[name]}
    return found


def _residuals(fit: BundleAdjustment, pairs: Pairs) -> Arrays:
    """Rows of image, y, x, dy and dx, and each image's root mean square of them.

    An arrow is the mean offset of an image's points from their partners, in one block of the tile.
    """
    own, other = np.r_[pairs.a, pairs.b], np.r_[pairs.b, pairs.a]
    posterior = np.tile(pairs.posterior, 2)
    weight = np.bincount(own, posterior, len(fit.raw)).astype(float)
    offsets = [np.bincount(own, posterior * d, len(fit.raw)) for d in fit.gaps(other, own).T]
    table = np.c_[fit.placed, np.transpose(offsets) / (weight[:, None] + 1e-9)]
    weight = np.minimum(weight, 1)
    arrows, residuals = [np.zeros((0, 5))], np.full(len(fit.model.images), np.nan)
    paired = np.flatnonzero(weight > 0.1)
    image = fit.image[paired]
    for index in range(len(residuals)):
        mine = paired[image == index]
        weights, rows = weight[mine], table.take(mine, axis=0)
        if weights.sum() < 10:
            continue
        side = int(np.clip(np.sqrt(weights.sum() / 25), 1, 6))
        y, x = (fit.raw.take(mine, axis=0) * side / fit.model.shape).astype(int).clip(0, side - 1).T
        block = y * side + x
        counts = np.bincount(block, weights)
        full = counts >= min(5, counts.max())
        means = np.transpose([np.bincount(block, weights * column) for column in rows.T])
        means = means[full] / counts[full, None]
        arrows.append(np.column_stack([np.full(len(means), index), means]))
        left = squared(means[:, 2:]) @ counts[full] / counts[full].sum()
        # A fit to few points leaves little behind, and is no better than its standard error.
        squared_error = 3 * weights @ squared(rows[:, 2:]) / counts.sum() ** 2
        residuals[index] = np.sqrt(max(left, squared_error))
    return {"arrows": np.concatenate(arrows).astype(np.float32), "residuals": residuals}
