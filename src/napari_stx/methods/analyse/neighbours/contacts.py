"""The edges of a graph between cell types, against shuffles within samples and within patches."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.sparse import diags, triu

from napari_stx.methods.analyse.neighbours.patches import (
    averaging,
    beyond_borders,
    regional_spread,
    tilings,
)
from napari_stx.methods.analyse.neighbours.permutation_test import (
    PermutationTest,
    check_size,
    permutation_test,
    shuffled,
)
from napari_stx.model.jit import kernel
from napari_stx.numerics.graphs import indicator_matrix, undirected

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix

    from napari_stx.methods.analyse.neighbours.labelled import Labelled
    from napari_stx.methods.analyse.prepare import Prepared

_WEIGHT_STEPS = 16


class Contacts:
    """`count` is the number of edges between types, in the order of `every_pair`."""

    def __init__(self, data: Prepared, labelled: Labelled, edges: csr_matrix) -> None:
        rows = np.flatnonzero(labelled.known)
        # With neighbours close in memory, each shuffle is counted from the processor's cache.
        rows = rows[np.lexsort((data.positions[rows, 0], data.samples[rows]))]
        self.positions, self.samples = data.positions[rows], data.samples[rows]
        self.edges, self.types = edges[rows][:, rows].sign(), len(labelled.names)
        self.codes = labelled.codes[rows].astype(np.uint16)
        self.count = _count(np.arange(len(rows)), *self._arguments(self.edges))

    def colocation_test(self, permutations: int, seed: int) -> PermutationTest:
        """Against shuffles within whole samples."""
        check_size(self.count.size, permutations)
        null = shuffled(
            _count, self._arguments(self.edges), self.samples, range(permutations), seed
        )
        return permutation_test(np.vstack([self.count, null]))

    def contact_test(self, patch_cells: int, permutations: int, seed: int) -> PermutationTest:
        """Against shuffles within patches, beyond what borders inside the patches explain.

        Edges count both ways, and short ones most. The `expected` values are those of `count`.
        """
        check_size(self.count.size, permutations)
        patches = tilings(self.positions, self.samples, patch_cells)
        edges = self._by_closeness()
        arguments = self._arguments(edges)
        observed = _count(np.arange(len(self.codes)), *arguments)
        expected = np.array([[self._expected(edges, groups) for groups in one] for one in patches])
        parts = [
            shuffled(_count, arguments, one[0], range(k, permutations, len(patches)), seed)
            for k, one in enumerate(patches)
        ]
        varies = np.any([np.ptp(part, axis=0) > 0 for part in parts], axis=0)
        null = np.vstack([part - mean for part, mean in zip(parts, expected[:, 0], strict=True)])
        null = (null - null.mean(axis=0)) * varies
        effects, sd = observed - expected.mean(axis=0), null.std(axis=0)
        alike = slice(None, None, self.types + 1)
        spreads = regional_spread(effects[:, alike], sd[alike])
        spreads = (spreads[:, :, None] * spreads[:, None]).reshape(3, -1)
        spreads[1:, alike] = 0
        excess = beyond_borders(effects, sd, spreads)
        found = permutation_test(np.vstack([excess * varies, null]))
        # A rare pair's shuffles nearly all lie below their mean, so the mean itself is no evidence.
        greater = np.where(varies & (excess <= 0), 1, found.greater)
        less = np.where(varies & (excess >= 0), 1, found.less)
        plain = np.mean([self._expected(self.edges, one[0]) for one in patches], axis=0)
        return replace(found, expected=plain, greater=greater, less=less)

    def _by_closeness(self) -> csr_matrix:
        """Integer weights from a triangular kernel, which ends a little beyond most neighbours."""
        edges = undirected(self.edges).astype(float)
        first, second = edges.nonzero()
        apart = np.linalg.norm(self.positions[first] - self.positions[second], axis=1)
        reach = 1.2 * np.quantile(apart[apart > 0], 0.9) if apart.any() else 1
        edges.data = np.ceil(_WEIGHT_STEPS * (1 - apart / reach)).clip(min=1)
        return edges

    def _arguments(self, edges: csr_matrix) -> tuple[Any, ...]:
        """Those of `_count`. Most edges run both ways, and are visited once."""
        mutual = edges.minimum(edges.T)
        return self.codes, self.types, _listed(triu(mutual)), _listed(edges - mutual)

    def _expected(self, edges: csr_matrix, groups: np.ndarray) -> np.ndarray:
        """The mean count over all shuffles within these groups."""
        members = indicator_matrix(groups)
        shares = averaging(groups) @ indicator_matrix(self.codes.astype(int), self.types + 1).T
        links = members @ edges @ members.T
        # Within a group, the second cell is drawn from those that the first leaves.
        inner = links.diagonal() / np.maximum(np.bincount(groups) - 1, 1)
        pairs = (shares.T @ (links + diags(inner, shape=links.shape)) @ shares).toarray()
        return np.asarray((pairs - np.diag(shares.T @ inner))[:-1, :-1].ravel())


def _listed(edges: csr_matrix) -> np.ndarray:
    """(edges, 3): first, second and weight. Unsigned, they spare the kernel its checks of sign."""
    found = edges.tocoo()
    return np.column_stack([found.row, found.col, found.data]).astype(np.uint32)


@kernel
def _count(
    order: np.ndarray, codes: np.ndarray, types: int, mutual: np.ndarray, one_way: np.ndarray
) -> np.ndarray:
    """(types * types,): the weight of `_listed` edges between them, with codes in this order."""
    permuted, counts = codes[order], np.zeros((2, types + 1, types + 1), np.uint32)
    for kind, edges in enumerate((mutual, one_way)):
        part = counts[kind]
        for k in range(len(edges)):
            part[permuted[edges[k, 0]], permuted[edges[k, 1]]] += edges[k, 2]
    return (counts[0] + counts[0].T + counts[1])[:types, :types].astype(np.float64).flatten()
