"""Which of a cell's molecules are foreign: a mixture over its pieces, fitted by empirical Bayes.

A piece is clean, or a share of it (a level) has come by one of four routes: from one type nearby,
from any type, from the blend of the types nearby, or from the background. How likely each route is
follows from where the piece lies, by a log-linear model.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import pairwise, starmap

import numpy as np
import pandas as pd
from scipy.sparse import csr_matrix, diags
from scipy.special import softmax

from napari_stx.methods.analyse.purity.pieces import entry_rows, normalised
from napari_stx.methods.analyse.purity.surroundings import Pieces, Types
from napari_stx.methods.assign.multinomial_mixture import gene_prior
from napari_stx.model.work import track
from napari_stx.numerics.graphs import indicator_matrix
from napari_stx.numerics.side_by_side import side_by_side

_ROUTES = 4
_LEVELS = np.array([0.4, 1.0], np.float32)[:, None, None]
_ROUNDS = 20
_STRIDE = 1.9  # over-relaxation, as plain EM creeps where a route is rare
_DISPERSION = 0.02, 5.0  # the bounds of a gene's squared coefficient of variation within a type
_OWN_SAY = 0.1  # the weight of a cell's bare counts, for a cell that is like no type
_PSEUDO_PIECES = 2.0
_ENTRIES = 8192  # at a time, so that their states stay in the processor's cache
_LEAST_LOG = -40  # lest subnormal numbers slow every product


@dataclass(frozen=True, eq=False)
class Admixture:
    """The fitted model of one tissue."""

    types: Types
    background: np.ndarray
    """(genes,): the profile of the molecules in no cell."""
    dispersion: np.ndarray
    """(genes,): how much cells of one type really differ."""
    effects: np.ndarray
    """(features, values, 1 + routes): the log-linear prior of being clean, and of each route."""
    level_prior: np.ndarray
    """(routes, levels)."""

    @classmethod
    def fit(cls, pieces: Pieces, types: Types, background: np.ndarray) -> Admixture:
        """Learn the prior and the clean profiles by expectation-maximisation."""
        counts, prior = pieces.counts, gene_prior(np.asarray(pieces.counts.sum(0)))
        effects = np.zeros((pieces.place.shape[1], 4, 1 + _ROUTES), np.float32)
        effects[0, :, 0] = 3.0  # five pieces in six are clean at the start
        even = normalised(np.ones((_ROUTES, len(_LEVELS))))
        model = cls(types, background, np.empty(0), effects, even)
        # Between cells of one type spillover cannot be seen, and is taken to be as it is elsewhere.
        say = contrast(pieces, types)
        places, place = np.unique(pieces.place, axis=0, return_inverse=True)
        by_place = indicator_matrix(place.ravel()) @ diags(say / say.mean())
        by_cell, held = indicator_matrix(pieces.cell), diags(pieces.own) @ counts
        kind = pieces.kind[np.unique(pieces.cell, return_index=True)[1]]
        for _ in track(range(_ROUNDS), "Learning how molecules spill over"):
            whole = by_cell @ held
            totals = (indicator_matrix(kind, len(types.shares)) @ whole).toarray() + prior
            types = replace(types, profiles=normalised(totals))
            model = replace(model, types=types, dispersion=_dispersion(whole, kind, types.profiles))
            foreign, states = model.posterior(pieces)
            routes = states.sum(2)
            routes = by_place @ np.column_stack([(1 - routes.sum(1)).clip(0), routes])
            level_prior = normalised(np.tensordot(say / say.mean(), states, 1) + 0.5)
            model = replace(model, level_prior=level_prior)._scaled(places, routes)
            held = csr_matrix((1 - foreign, counts.indices, counts.indptr), counts.shape)
        return model

    def posterior(self, pieces: Pieces) -> tuple[np.ndarray, np.ndarray]:
        """The chance that each molecule is foreign, and that of (pieces, routes, levels)."""
        own, prior, ends = self._own_shares(pieces), self._prior(pieces.place), pieces.counts.indptr
        cuts = np.unique([*np.searchsorted(ends, range(0, ends[-1], _ENTRIES)), len(ends) - 1])
        parts = side_by_side(
            lambda run: self._weigh(pieces, run, own[ends[run.start] : ends[run.stop]], prior),
            starmap(slice, pairwise(cuts)),
        )
        foreign, states = map(np.concatenate, zip(*parts, strict=True))
        return foreign.clip(0, 1), states

    def _prior(self, place: np.ndarray) -> np.ndarray:
        return softmax(sum(one[at] for one, at in zip(self.effects, place.T, strict=True)), axis=1)

    def _scaled(self, places: np.ndarray, wanted: np.ndarray) -> Admixture:
        """Iterative proportional fitting of the prior to the pieces that each place has."""
        model = replace(self, effects=self.effects.copy())
        pseudo = _PSEUDO_PIECES * normalised(wanted.sum(0) + 1e-3)
        for _ in range(2):
            for effects, values in zip(model.effects, places.T, strict=True):
                summing = np.eye(len(effects))[values].T
                expected = model._prior(places) * wanted.sum(1, keepdims=True)
                effects += np.log((summing @ wanted + pseudo) / (summing @ expected + pseudo))
        return replace(self, effects=self.effects + _STRIDE * (model.effects - self.effects))

    def _own_shares(self, pieces: Pieces) -> np.ndarray:
        """For each molecule, its gene's share in the cell, as the other pieces predict it.

        That is the type's share, times the posterior mean of a gamma factor of the cell's own.
        """
        counts, cell = pieces.counts, pieces.cell
        piece, gene = entry_rows(counts), counts.indices
        held = pieces.own[piece]
        sizes = np.bincount(piece, held, len(cell))
        seen = _totals(cell[piece], gene, held) - _totals(piece, gene, held)
        others = (np.bincount(cell, sizes)[cell] - sizes)[piece]
        usual, spread = self.types.profiles[pieces.kind[piece], gene], self.dispersion[gene]
        shrunk = usual * (1 + spread * seen) / (1 + spread * usual * others)
        bare = (seen + 10 * usual) / (others + 10)
        return (shrunk + _OWN_SAY * (bare - shrunk)).astype(np.float32)

    def _weigh(
        self, pieces: Pieces, rows: slice, own: np.ndarray, prior: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        counts, nearby, prior = pieces.counts[rows], pieces.nearby[rows], prior[rows]
        piece, gene, types = entry_rows(counts), counts.indices, len(self.types.shares)
        by_type = self.types.profiles.T[gene]
        by_type[np.arange(len(gene)), pieces.kind[rows][piece]] = own
        blend = np.einsum("et,et->e", by_type, nearby[piece])
        ratio = np.column_stack([by_type, blend, self.background[gene]]) / own[:, None]
        # The sources are the types, the blend and the background: (levels, entries, sources).
        foreign = _LEVELS * ratio
        mixed = foreign + (1 - _LEVELS)
        foreign /= mixed
        summing = csr_matrix((counts.data, np.arange(counts.nnz), counts.indptr))
        evidence = np.array([summing @ one for one in np.log(mixed, out=mixed)])
        top = evidence.max(0).max(1).clip(0)
        evidence = np.exp((evidence - top[:, None]).clip(_LEAST_LOG))

        source = np.zeros((_ROUTES, len(prior), types + 2), np.float32)
        source[0, :, :types], source[1, :, :types] = nearby, self.types.shares
        source[2, :, types] = source[3, :, types + 1] = 1
        source *= prior.T[1:, :, None]
        states = np.einsum("rps,lps->prl", source, evidence) * self.level_prior
        total = prior[:, 0] * np.exp((-top).clip(_LEAST_LOG)) + np.einsum("prl->p", states)
        evidence *= np.tensordot(self.level_prior.T, source, 1) / total[:, None]
        return np.einsum("les,les->e", foreign, evidence[:, piece]), states / total[:, None, None]


def contrast(pieces: Pieces, types: Types) -> np.ndarray:
    """How unlike its cell each piece's surroundings are, as a squared Hellinger distance."""
    return np.einsum("pt,pt->p", pieces.nearby, types.distances()[pieces.kind])


def _totals(group: np.ndarray, gene: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each value, the sum of those of its group and gene."""
    pair = pd.factorize(group * (int(gene.max()) + 1) + gene)[0]
    return np.bincount(pair, values)[pair]


def _dispersion(whole: csr_matrix, kind: np.ndarray, profiles: np.ndarray) -> np.ndarray:
    """Each gene's negative binomial dispersion within types by moments, shrunk to that of all."""
    counts = whole.toarray()
    expected = counts.sum(1, keepdims=True) * profiles[kind]
    excess, weight = ((counts - expected) ** 2 - counts).sum(0), (expected**2).sum(0)
    usual = excess.sum() / max(weight.sum(), 1)
    return ((excess + 50 * usual) / (weight + 50)).clip(*_DISPERSION)
