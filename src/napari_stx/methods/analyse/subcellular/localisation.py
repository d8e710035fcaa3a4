"""Measuring and testing where a gene's molecules lie in their cells."""

from __future__ import annotations

import numpy as np
import pandas as pd
from pydantic import PositiveFloat

from napari_stx.methods.analyse.significance import gene_table, upper_tail
from napari_stx.methods.analyse.subcellular.geometry import Placed, place
from napari_stx.methods.registry import method
from napari_stx.model.parameters import Advanced
from napari_stx.model.results import GeneTable, Roles, Table
from napari_stx.model.work import progress


@method(recommended=True)
def localisation(
    molecules: pd.DataFrame,
    outlines: pd.Series,
    nucleus_outlines: pd.Series | None = None,
    *,
    radius_um: Advanced[PositiveFloat | None] = None,
) -> GeneTable:
    """Test whether a gene is more nuclear, peripheral or clustered than its cells' other molecules.

    Each test is a group of the table, and its statistic is a z-score. Observed and expected are
    the share in the nucleus, the mean rank (0 to 1) of nearness to the outline, or the number of
    close pairs.

    Parameters
    ----------
    molecules
        Molecules with a ``cell_id``.
    outlines
        The cells' polygons, by cell id.
    nucleus_outlines
        Their nuclei, by cell id. Without them there is no nuclear test.
    radius_um
        Molecules this close count as clustered. By default a quarter of the median cell's radius.

    References
    ----------
    Battich, Stoeger and Pelkmans (2013), Nature Methods 10:1127.
    """
    placed = place(molecules, outlines, nucleus_outlines, radius_um)
    progress("Testing genes")
    nuclear, known = placed.to_nucleus == 0, np.isfinite(placed.to_nucleus)
    tests = {}
    if known.any():
        tests["nuclear"] = _test_scores(placed, known, nuclear[known].astype(float), step=1)
    # The nucleus is set apart, or beside one nuclear gene all others would seem peripheral.
    depth = pd.Series(-placed.to_outline[~nuclear]).groupby(placed.cell[~nuclear])
    nearness = ((depth.rank() - 0.5) / depth.transform("size")).to_numpy(float)
    tests["peripheral"] = _test_scores(placed, ~nuclear, nearness, step=0)
    tests["clustered"] = _test_pairs(placed, 2 * placed.cell + nuclear)
    parts = [
        gene_table(placed.genes, z, p, "", observed=observed, expected=expected).table.assign(
            group=name
        )
        for name, (z, p, observed, expected) in tests.items()
    ]
    table = pd.concat(parts, ignore_index=True)
    return GeneTable(table[["group", *table.columns[:-1]]], label="z-score")


@method
def subcellular(
    molecules: pd.DataFrame,
    outlines: pd.Series,
    nucleus_outlines: pd.Series | None = None,
    *,
    radius_um: Advanced[PositiveFloat | None] = None,
) -> Table:
    """Measure where each gene lies in each cell: nuclear share, distances and clustering.

    Distances are means over the molecules, to the outline and to the nucleus (0 inside it).
    Ripley's L is near the radius for scattered molecules, and above it for clustered ones.

    Parameters
    ----------
    molecules
        Molecules with a ``cell_id``.
    outlines
        The cells' polygons, by cell id.
    nucleus_outlines
        Their nuclei, by cell id.
    radius_um
        The radius of Ripley's L. By default a quarter of the median cell's radius.

    References
    ----------
    Battich, Stoeger and Pelkmans (2013), Nature Methods 10:1127.
    Samacoits et al. (2018), Nature Communications 9:4584.
    """
    placed = place(molecules, outlines, nucleus_outlines, radius_um)
    progress("Summing by gene and cell")
    cell, gene, count, row = _by_gene(placed.cell, placed.gene, len(placed.genes))
    measures = {
        "nuclear_share": np.where(np.isnan(placed.to_nucleus), np.nan, placed.to_nucleus == 0),
        "to_outline_um": placed.to_outline,
        "to_nucleus_um": placed.to_nucleus,
    }
    ripley = placed.areas[cell] * np.bincount(row, placed.ripley) / _positive(count * (count - 1))
    table = pd.DataFrame(
        {
            "gene": pd.Categorical.from_codes(gene, placed.genes),
            "cell_id": placed.cell_ids[cell],
            "molecules": count.astype(int),
            **{name: np.bincount(row, values) / count for name, values in measures.items()},
            "ripley_l_um": np.sqrt(ripley / np.pi),
        }
    )
    means = pd.DataFrame(measures).groupby(placed.gene).mean().reindex(range(len(placed.genes)))
    genes = means.rename(columns={"nuclear_share": "statistic"})
    genes.insert(0, "gene", placed.genes)
    genes["molecules"] = np.bincount(placed.gene, minlength=len(genes))
    genes = genes.sort_values("statistic", ascending=False, kind="stable", ignore_index=True)
    extras = {"genes": GeneTable(genes, label="Nuclear share")}
    return Table(table, roles=Roles(genes=("gene",), value="nuclear_share"), extras=extras)


def _by_gene(groups: np.ndarray, gene: np.ndarray, genes: int) -> tuple[np.ndarray, ...]:
    """The group, gene and count of each pair of them that occurs, and each molecule's pair."""
    keys, row = np.unique(groups.astype(np.int64) * genes + gene, return_inverse=True)
    return *np.divmod(keys, max(genes, 1)), np.bincount(row).astype(float), row


def _positive(values: np.ndarray) -> np.ndarray:
    return np.where(values > 1e-9, values, np.nan)


def _test_scores(
    placed: Placed, used: np.ndarray, scores: np.ndarray, step: float
) -> tuple[np.ndarray, ...]:
    """Each gene's sum of scores, against drawing as many molecules at random from each cell."""
    cells, genes = placed.cell[used], placed.gene[used]
    cell, gene, k, _ = _by_gene(cells, genes, len(placed.genes))
    sizes = np.maximum(np.bincount(cells), 1).astype(float)
    means = np.bincount(cells, scores) / sizes
    second, third = (np.bincount(cells, (scores - means[cells]) ** p) / sizes for p in (2, 3))
    n = sizes[cell]
    drawn = k * (n - k) / np.maximum(n - 1, 1)
    moments = (
        k * means[cell],
        drawn * second[cell],
        drawn * (n - 2 * k) / np.maximum(n - 2, 1) * third[cell],
    )
    observed = np.bincount(genes, scores, len(placed.genes))
    zscore, pvalue, expected = _judge(observed, gene, moments, step)
    count = _positive(np.bincount(genes, minlength=len(observed)))
    return zscore, pvalue, observed / count, expected / count


def _test_pairs(placed: Placed, groups: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each gene's close pairs, against shuffling the genes of each group of molecules."""
    group, gene, k, _ = _by_gene(groups, placed.gene, len(placed.genes))
    group, gene, k = group[k > 1], gene[k > 1], k[k > 1]
    close = placed.close.astype(float)
    n = np.bincount(groups)[group]
    pairs = np.bincount(groups, close)[group] / 2
    touching = np.bincount(groups, close * (close - 1))[group]  # pairs of pairs with a shared end
    # The chances that two, three and four given molecules are all of the gene.
    two = k * (k - 1) / (n * (n - 1))
    three = two * (k - 2) / np.maximum(n - 2, 1)
    four = three * (k - 3) / np.maximum(n - 3, 1)
    mean = pairs * two
    variance = (mean + touching * three + (pairs * (pairs - 1) - touching) * four - mean**2).clip(0)
    # The skewness is taken from a negative binomial of this mean and variance.
    third = variance * np.maximum(2 * variance / np.maximum(mean, 1e-300) - 1, 1)
    observed = np.bincount(placed.gene, placed.close_alike, len(placed.genes)) / 2
    zscore, pvalue, expected = _judge(observed, gene, (mean, variance, third), step=1)
    return zscore, pvalue, observed, expected


def _judge(
    observed: np.ndarray, gene: np.ndarray, moments: tuple[np.ndarray, ...], step: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Z-scores, p-values and expected totals, for totals that move in steps of `step`."""
    mean, variance, third = (np.bincount(gene, one, len(observed)) for one in moments)
    spread = np.sqrt(_positive(variance))
    pvalue = upper_tail((observed - step / 2 - mean) / spread, third / spread**3)
    return (observed - mean) / spread, pvalue, mean
