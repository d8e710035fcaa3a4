"""Removing each cell with no nucleus whose place a neighbour or the neuropil fills as well."""

from __future__ import annotations

import numpy as np
from scipy.spatial import KDTree

from napari_stx.methods.assign.learn.ellipsoid_mixture import EllipsoidMixture
from napari_stx.methods.assign.learn.ellipsoids import CENTRE, SIZE
from napari_stx.methods.assign.learn.pairs import Pairs, span
from napari_stx.methods.assign.learn.trials import FEWEST, Trials, cost
from napari_stx.model.jit import kernel

# The constants were chosen on simulated sections and sheets, and on real cultured cells.
_LOBE = 3.0  # how much more is asked of what may be a lobe of a neighbour with like genes
_ALIKE = 0.15  # the log likelihood ratio for each molecule, up to which genes are alike
_FULL_SIZE, _FEWEST_SIZED = 0.5, 50  # of the usual cell's molecules; the cells that tell that
_SLACK = 2.0  # for chance, and since cells with no nucleus touch one another too
_CONTACT = 0.02  # of a cell's molecules, weighed by how near they lie to the neighbour
_NEIGHBOURS = 12
_PROBES = 300  # cells with a nucleus


def cull(model: EllipsoidMixture) -> None:
    """Remove the weakest first. A neighbour that takes over keeps the shape that it found."""
    born, expression = np.arange(model.nuclei, len(model.shape)), model.expression
    if not len(born):
        return
    heir, alike = _heirs(model, born, among=len(model.shape))

    # The heir is fitted twice to the same points: beside the cell, and in its place.
    pairs = model.pairs[born].union(model.pairs[heir])
    beside, without = _totals_without(model, pairs, heir, born)
    trials = Trials(model, pairs, model.shape[heir], heir)
    both = trials.fit(beside, model.shape[heir])
    merged = trials.fit(without, _joined(model, heir, born))
    alone = trials.fit(without, model.shape[heir])
    own = trials.log_likelihood(beside) - trials.log_likelihood(without)
    better = merged.evidence > alone.evidence
    evidence = both.evidence + own - model.shape_step(born).occam
    evidence -= np.maximum(merged.evidence, alone.evidence)
    molecules = model.shares.tally[born, 0].sum(1)
    margin = evidence - cost(model) * np.where(alike, _LOBE, 1) - _LOBE * alike
    if not expression.has_types:  # Then only a gap or a full size tells a cell from a lobe.
        if model.nuclei >= _FEWEST_SIZED:
            alike &= molecules < _FULL_SIZE * np.median(expression.molecules[: model.nuclei])
        margin[alike] = -np.inf
    if (margin[alike] > -np.inf).any():
        believed = int(_odds_of_likeness(model) * np.sum((margin >= 0) & ~alike))
        lobes = np.flatnonzero(alike)[np.argsort(-margin[alike], kind="stable")][believed:]
        margin[lobes] = -np.inf
    kept, heirs = np.ones(len(model.shape), bool), set()
    for row in np.argsort(margin, kind="stable"):
        weak = margin[row] < 0 and kept[heir[row]] and born[row] not in heirs
        if weak or molecules[row] < FEWEST or margin[row] == -np.inf:
            kept[born[row]] = False
            if heir[row] not in heirs:
                model.shape[heir[row]] = (merged if better[row] else alone).shape[row]
            heirs.add(heir[row])
    if not kept.all():
        model.keep(np.flatnonzero(kept), reshaped=list(heirs))


def _odds_of_likeness(model: EllipsoidMixture) -> float:
    """How many cells may be like a neighbour, for each that is like none.

    A lobe is always like its neighbour, and a cell only as often as those with a nucleus are.
    """
    some = np.arange(0, model.nuclei, model.nuclei // _PROBES + 1)
    alike = _heirs(model, some, among=model.nuclei)[1]
    return float(_SLACK * (alike.sum() + 1) / ((~alike).sum() + 1))


def _heirs(model: EllipsoidMixture, born: np.ndarray, among: int) -> tuple[np.ndarray, np.ndarray]:
    """The neighbour that would best take each cell's place, and whether their genes are alike.

    Neighbours are sought `among` so many of the first cells.
    """
    pairs, shares, expression = model.pairs, model.shares, model.expression
    centre, ranks = model.shape[:, CENTRE], range(1, min(_NEIGHBOURS + 1, among) + 1)
    near = KDTree(centre[:among]).query(centre[born], ranks)[1].astype(np.int64)
    contacts, scratch = np.zeros(near.shape), np.zeros(pairs.points, np.float32)
    state = (shares.responsibility, shares.depth, model.sharpness)
    _contacts(pairs.bounds, pairs.point, born, near, *state, scratch, contacts)
    row, rank = np.nonzero(contacts)
    cell, contact = near[row, rank], contacts[row, rank]
    counts = expression.count(pairs[born], model.evidence.features, shares).sum(0)
    logs = np.log(expression.expected)
    difference = np.einsum("pg,pg->p", counts, logs[born])[row]
    difference -= np.einsum("pg,pg->p", counts[row], logs[cell])
    size = counts.sum(1)[row]
    like = (difference < _ALIKE * size + 2) & (contact > _CONTACT * size)
    if not expression.has_types:
        like = contact > _CONTACT * size
    order = np.lexsort((contact, like))
    heir = KDTree(centre[: model.nuclei]).query(centre[born])[1]
    alike = np.zeros(len(born), bool)
    heir[row[order]], alike[row[order]] = cell[order], like[order]
    return heir, alike


@kernel(fastmath=True)
def _contacts(
    bounds: np.ndarray,
    point: np.ndarray,
    cells: np.ndarray,
    near: np.ndarray,  # (cells, neighbours)
    responsibility: np.ndarray,
    depth: np.ndarray,
    sharpness: float,
    held: np.ndarray,  # scratch: (points,) of zeros
    out: np.ndarray,
) -> None:
    """Each cell's molecules, weighed by how near they lie to each of its neighbours."""
    for row in range(len(cells)):
        own = span(bounds[cells[row], 0], bounds[cells[row], 1])
        for p in own:
            held[point[p]] = responsibility[p]
        for k in range(near.shape[1]):
            if near[row, k] != cells[row]:
                for p in span(bounds[near[row, k], 0], bounds[near[row, k], 1]):
                    if held[point[p]] > 0:
                        out[row, k] += held[point[p]] * np.exp(min(sharpness * depth[p], 0) / 2)
        for p in own:
            held[point[p]] = 0


def _totals_without(model: EllipsoidMixture, pairs: Pairs, *cells: np.ndarray) -> list[np.ndarray]:
    """For each pair, its point's totals without the first of its row's `cells`, and so on."""
    totals, neuropil = (one.take(pairs.point, 1) for one in (model.totals, model.neuropil.totals))
    floor, out = np.maximum(neuropil, 1e-6 * totals), []  # against rounding
    for cell in cells:
        totals -= model.pairs.carry(model.shares.terms, cell, pairs)
        out.append(np.maximum(totals, floor))
    return out


def _joined(model: EllipsoidMixture, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The first cells, grown and drawn out towards the second."""
    shape, other = model.shape[first], model.shape[second]
    sizes = model.shares.tally[:, 1].sum(1) + 1
    part = sizes[second] / (sizes[first] + sizes[second])
    shape[:, CENTRE] += part[:, None] * (other - shape)[:, CENTRE]
    shape[:, SIZE] -= np.log1p(-part.clip(0, 0.7)) / (2 + model.ground.deep)
    return model.bounded(shape, first)
