"""Cells compared by expression: variable genes and principal components."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd

from napari_stx.methods.analyse.prepare import Prepared
from napari_stx.model.errors import InputError
from napari_stx.model.jit import kernel
from napari_stx.model.parameters import Names, as_names
from napari_stx.model.work import progress, record
from napari_stx.numerics.pca import pca


def gene_moments(data: Prepared) -> tuple[np.ndarray, np.ndarray]:
    """Each gene's mean and standard deviation, which is exactly 0 for a constant."""
    mean, deviation = np.zeros((2, len(data.genes)))
    data.map_runs(
        lambda run: _moments(data.dense(run), mean[run], deviation[run]), "Measuring genes"
    )
    return mean, np.where(deviation > 8 * np.finfo(data.dtype).eps * abs(mean), deviation, 0)


@kernel
def _moments(block: np.ndarray, mean: np.ndarray, deviation: np.ndarray) -> None:
    """Fill in those of each gene of `block` (cells, genes)."""
    count, genes = block.shape
    first = block[0]  # Summed from one of its own values, a constant's mean is exact.
    for i in range(count):
        row = block[i]
        for g in range(genes):
            offset = np.float64(row[g]) - first[g]
            mean[g] += offset
            deviation[g] += offset * offset
    for g in range(genes):
        deviation[g] = np.sqrt(max(deviation[g] / count - (mean[g] / count) ** 2, 0.0))
        mean[g] = mean[g] / count + first[g]


def variable_genes(data: Prepared, most: int = 2000) -> Prepared:
    """Without constant genes, and with only the most variable if there are too many."""
    deviation = gene_moments(data)[1]
    if not deviation.all():
        data, deviation = data.with_genes(deviation > 0), deviation[deviation > 0]
    if len(data.genes) > most:
        deviation = _dispersions(data) if data.normalise == "log" else deviation
        data = data.with_genes(np.sort(np.argsort(-deviation, kind="stable")[:most]))
    record(genes_used=len(data.genes))
    return data


def _dispersions(data: Prepared) -> np.ndarray:
    """Seurat's, as scanpy gives them: z-scores of the log Fano factor among genes of like mean."""
    mean, deviation = gene_moments(replace(data, normalise="total"))
    logs = pd.Series(np.log(np.where(deviation > 0, deviation**2 / mean, np.nan)))
    alike = logs.groupby(pd.cut(np.log1p(mean), 20), observed=True)
    scores = (logs - alike.transform("mean")) / alike.transform("std")
    return scores.mask(alike.transform("count") == 1, 1).fillna(-np.inf).to_numpy()


def most_varied(data: Prepared, most: int) -> Prepared:
    """The genes of greatest variance, which favours those that are well detected."""
    if len(data.genes) > most:
        data = data.with_genes(np.sort(np.argsort(-gene_moments(data)[1], kind="stable")[:most]))
    record(genes_used=len(data.genes))
    return data


def principal_components(
    data: Prepared, components: int, *, scale: bool = False
) -> tuple[np.ndarray, pd.DataFrame]:
    """Scores (cells x components) and loadings (genes x components) of the variable genes.

    There are fewer components than asked if the data has fewer dimensions, and perhaps none.
    """
    data = variable_genes(data)
    count = min(components, len(data.genes), len(data) - 1)
    if count < 1:
        return np.zeros((len(data), 0)), pd.DataFrame(index=data.genes)
    progress("Principal components")
    values = data.dense() if isinstance(data.raw, np.ndarray) else data.values
    scores, axes = pca(values, count, 1 / gene_moments(data)[1] if scale else None)
    return scores, pd.DataFrame(axes, index=data.genes)


def describe_cells(
    data: Prepared, components: int, scores: str = "", columns: Names = ""
) -> tuple[Prepared, np.ndarray]:
    """Principal components, or else an earlier result; and the cells that have them."""
    if scores:
        features = earlier_scores(data, scores, columns)
        known = np.isfinite(features).all(axis=1)
        return data.with_cells(known), features[known]
    if as_names(columns):
        raise InputError("columns picks from an earlier result: name that result in scores too.")
    # Measurements other than counts may each have their own unit.
    return data, principal_components(data, components, scale=not data.is_counts)[0]


def earlier_scores(data: Prepared, name: str, columns: Names = "") -> np.ndarray:
    """An earlier result's numbers for the kept cells; `columns` picks some, as in "1-5,8"."""
    if name not in data.cells.obsm:
        known = ", ".join(key for key in data.cells.obsm if key != "spatial") or "none yet"
        raise InputError(
            f"The cells have no result {name!r} with several columns: they have {known}."
        )
    scores = pd.DataFrame(data.cells.obsm[name]).select_dtypes("number").to_numpy(float)[data.rows]
    chosen: set[int] = set()
    for part in as_names(columns):
        ends = [end.strip() for end in part.replace(":", "-").split("-")]
        valid = len(ends) <= 2 and all(end.isdecimal() for end in ends)
        if not (valid and 1 <= int(ends[0]) <= int(ends[-1]) <= scores.shape[1]):
            raise InputError(
                f"{part!r} is not a range of the {scores.shape[1]} columns of {name!r}: "
                "count from 1, as in 1-3,5."
            )
        chosen.update(range(int(ends[0]) - 1, int(ends[-1])))
    return scores[:, sorted(chosen)] if chosen else scores
