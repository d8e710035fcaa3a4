"""Pairs of cells, counted by distance and by type under permutations; and the curves of those."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import Field

from napari_stx.methods.analyse.graphs import spatial_graph
from napari_stx.methods.analyse.neighbours.contacts import Contacts
from napari_stx.methods.analyse.neighbours.labelled import Labelled, members_of
from napari_stx.methods.analyse.neighbours.outline import Window
from napari_stx.methods.analyse.neighbours.patches import CELLS_PER_NEIGHBOUR
from napari_stx.methods.analyse.neighbours.permutation_test import (
    check_size,
    observed_and_null,
    permutation_test,
)
from napari_stx.methods.analyse.prepare import Prepared, length_name
from napari_stx.model.errors import InputError
from napari_stx.model.jit import kernel
from napari_stx.model.parameters import Advanced
from napari_stx.model.results import Curves, PairMatrix
from napari_stx.model.work import not_measured, record, track
from napari_stx.numerics.neighbours import kd_partition, kd_tree, spacing

Steps = Advanced[Annotated[int, Field(ge=1, le=200)]]

MOST_PAIRS = 500_000_000
_PAIRS_AT_ONCE = 4_000_000
_USUAL_REACH = 100  # cells
_MORE_DRAWS = 5  # for the test of contact, whose few pairs are cheap to count
_USUAL_PATCH = 15  # cells
_LEAST_SHARE = 0.02  # of a ring, so that no pair on a sliver of tissue outweighs the rest


def ball_volume(radius: np.ndarray | float, axes: int) -> np.ndarray:
    """In two dimensions, the area of a disc."""
    return np.pi * (4 / 3 if axes == 3 else 1) * np.power(radius, axes)


def ring_radii(data: Prepared, axes: int, longest: float | None, steps: int) -> np.ndarray:
    """Evenly spaced radii up to the longest, which by default is measured on so many axes."""
    if longest is None:
        tissues = [data.positions[rows, :axes] for rows in data.members if len(rows) > 1]
        # In a small sample, the reach takes in a fifth of the cells.
        reach = [spacing(one, int(np.clip(len(one) // 5, 1, _USUAL_REACH))) for one in tissues]
        longest = float(f"{np.median(reach):.2g}") if reach else 1.0
    record(**{length_name(data.cells, "max_distance"): longest})
    return np.linspace(0, longest, steps + 1)[1:]


class PairCounts:
    """`counts` is (1 + permutations, rings, types, types), with the observed pairs first."""

    def __init__(self, data: Prepared, labelled: Labelled, radii: np.ndarray, draws: int) -> None:
        self.data, self.labelled, self.radii = data, labelled, radii
        types = len(labelled.names)
        check_size(len(radii) * types**2, draws)
        self.counts = np.zeros((draws + 1, len(radii), types, types), np.float32)

    def samples(self) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each sample that has pairs: its number, its labelled cells, and all pairs by types."""
        codes, types = self.labelled.codes, len(self.labelled.names)
        for sample, everyone in enumerate(self.data.members):
            if len(rows := everyone[self.labelled.known[everyone]]) > 1:
                sizes = np.bincount(codes[rows], minlength=types + 1)[:-1]
                yield sample, rows, np.outer(sizes, sizes) - np.diag(sizes)

    def add(self, rows: np.ndarray, seed: int, window: Window | None = None) -> list[np.ndarray]:
        """Count one sample's pairs, patch by patch. Gives each patch's total in each ring."""
        draws, rings, types, _ = self.counts.shape
        axes = None if window is None else 3 if window.depths else 2
        everyone, totals = np.zeros(len(rows), np.intp), []
        for pairs in _close_pairs(self.data.positions[rows, :axes], self.radii, window):
            arguments = (self.labelled.codes[rows], types, rings, pairs)
            self.counts += observed_and_null(_count, arguments, everyone, draws - 1, seed)
            totals.append(np.bincount(pairs[2], minlength=rings))
        return totals

    def contacts(self, patch_cells: int | None, seed: int) -> PairMatrix:
        """Test the start of each curve: pairs that are close beside a patch, the closest most."""
        data, patch_cells = self.data, patch_cells or _USUAL_PATCH
        record(patch_cells=patch_cells)
        nearest = round(patch_cells / CELLS_PER_NEIGHBOUR)
        edges = spatial_graph(data, "nearest", min(nearest, _USUAL_REACH), self.radii[-1])
        contacts = Contacts(data, self.labelled, edges)
        found = contacts.contact_test(patch_cells, _MORE_DRAWS * (len(self.counts) - 1), seed)
        table = pd.DataFrame(self.labelled.every_pair() | found.columns(found.two_sided))
        return PairMatrix(table, label="Contact (z-score)", labels=self.labelled.column)

    def curves(
        self, x: np.ndarray, summary: np.ndarray, label: str, contacts: PairMatrix, **columns: Any
    ) -> Curves:
        """`counts` as curves with envelopes, and a test of each one's summary; strongest first."""
        labelled, values = self.labelled, self.counts
        found = permutation_test(summary.reshape(len(summary), -1))
        tests = pd.DataFrame(labelled.every_pair() | found.columns(found.two_sided))
        rank = max(1, len(values) // 40)
        limits = np.array(
            [np.sort(values[1:, step], axis=0)[[rank - 1, -rank]] for step in range(len(x))]
        )
        if len(labelled.names) == 1 and not labelled.codes[labelled.known].any():
            limits[:] = np.nan
            message = "All cells have one label, so shuffles give no band or test"
            not_measured("one_label", f"{message}: label the others too.")
        columns = {"y": values[0], "low": limits[:, 0], "high": limits[:, 1], **columns}
        # B around A is nearly the same curve as A around B, so one of the two waits until the end.
        mirrored = np.tri(len(labelled.names), k=-1).ravel()
        order = np.lexsort((-abs(found.zscore), mirrored))
        first, second = (
            tests[side].to_numpy(object)[order].repeat(len(x)) for side in ("first", "second")
        )
        table = {
            "curve": np.where(first == second, first, second + " around " + first),
            "x": np.tile(x, len(order)),
            **{k: v.reshape(len(x), -1).T[order].ravel().astype(float) for k, v in columns.items()},
            "first": first,
            "second": second,
        }
        whole = PairMatrix(
            tests, label="Co-location (z-score over all distances)", labels=labelled.column
        )
        unit = "px" if self.data.cells.uns.get("unit", "um") != "um" else "µm"
        return Curves(
            pd.DataFrame(table),
            label=label,
            x_label=f"Distance ({unit})",
            labels=labelled.column,
            extras={"pairs": contacts, "colocation": whole},
        )


def _close_pairs(
    points: np.ndarray, radii: np.ndarray, window: Window | None = None
) -> Iterator[tuple[np.ndarray, ...]]:
    """Ordered pairs as first, second, ring and weight, for one patch of first cells at a time."""
    tree, longest = kd_tree(points), radii[-1]
    probes = points[:: max(1, len(points) // 200)]
    total = tree.query_ball_point(probes, longest, return_length=True).mean() * len(points)
    if total > MOST_PAIRS:
        raise InputError(
            f"A distance of {longest:g} joins about {total:,.0f} pairs of cells, and the limit is "
            f"{MOST_PAIRS:,}: use a smaller max_distance_um."
        )
    patches = members_of(kd_partition(points, 1 + int(total // _PAIRS_AT_ONCE)))
    rings = np.diff(ball_volume(radii, points.shape[1]), prepend=0)
    for rows in track(patches, "Finding pairs of cells"):
        near = kd_tree(points[rows]).sparse_distance_matrix(tree, longest, output_type="ndarray")
        near = near[rows[near["i"]] != near["j"]]
        ring = np.searchsorted(radii[:-1], near["v"]).astype(np.uint8)
        weight = np.ones(len(near), np.float32)
        if window is not None:
            share = np.diff(window.covered(points[rows], radii), prepend=0) / rings
            weight /= np.maximum(share, _LEAST_SHARE)[near["i"], ring]
        yield rows[near["i"]].astype(np.uint32), near["j"].astype(np.uint32), ring, weight


@kernel
def _count(
    order: np.ndarray, codes: np.ndarray, types: int, rings: int, pairs: tuple[np.ndarray, ...]
) -> np.ndarray:
    """(rings, types, types): the summed weights of `_close_pairs`, with codes in this order."""
    first, second, ring, weight = pairs
    permuted, counts = codes[order], np.zeros((rings, types + 1, types + 1))
    for k in range(len(first)):
        counts[ring[k], np.uint16(permuted[first[k]]), np.uint16(permuted[second[k]])] += weight[k]
    return counts[:, :types, :types].astype(np.float32)
