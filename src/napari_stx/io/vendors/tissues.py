"""Finding the columns of a table that tell apart tissues on the same coordinates."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import reduce
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from natsort import natsorted
from scipy import sparse

from napari_stx.io import text
from napari_stx.io.options import Options
from napari_stx.model.checks import Remedy
from napari_stx.model.work import passed, put_right, stop
from napari_stx.numerics.superposition import Evidence, Superposition, combined, sample_windows

_CHECK = "shared_coordinates"
_USUAL = ("libraryid", "samplename", "section", "slice", "sliceid", "slide", "batch", "origident")
"""These name samples even where they lie side by side."""
_SPECIMENS = "sample|section|slide|mouse|animal|donor|patient|subject|specimen|embryo|core|well"
_SPECIMEN = re.compile(f"({_SPECIMENS})(id|name|no|number|index)?")
_TISSUE = re.compile(
    f"({_SPECIMENS}|slice|library|batch|image|img|replicate|roi|fov|field|tile)"
    "(id|name|no|number|index)?|origident"
)
_FIELD = re.compile("fov|field|tile")
_TYPES = re.compile(
    "(cell|sub|molecule|predicted|^)(type|label)|clust|annot|class|leiden|louvain|domain|layer|"
    "plane|^z$"
)
_LABEL = re.compile(
    f"^(?!geno|tissue|organ|{_SPECIMENS}).*(type|label)|phase|cellcycle|state|doublet|^z|z$"
)
"""With `_TYPES`, names of labels within one tissue. These only break ties."""
FEWEST = 20  # rows of a usual group
_MOST_PAIRED = 6  # columns
MOST_SEARCHED = {"molecules": 12, "cells": 100}
"""Columns, for a search of seconds: one costs up to 1 s for molecules, and far less for cells."""
_DISTINCT = 0.1  # the mean square contingency of groups and genes; cell types have 0.3 or more


def sample_names(table: pd.DataFrame, columns: Sequence[str]) -> pd.Categorical:
    """Each row's sample, named by its values in these columns."""
    if not columns:
        return pd.Categorical.from_codes(np.zeros(len(table), np.int8), [""])
    parts = [text.labels(table[name]).cat for name in columns]
    codes = reduce(combined, (part.codes.to_numpy() for part in parts), np.zeros(len(table), int))
    first = np.unique(codes, return_index=True)[1]
    values = (part.categories[part.codes.to_numpy()[first]] for part in parts)
    names = pd.Index(["_".join(row) for row in zip(*values, strict=True)], dtype=object)
    if names.has_duplicates:  # as a_b and c, beside a and b_c
        names = pd.Index([f"{name}_{at + 1}" for at, name in enumerate(names)], dtype=object)
    return pd.Categorical.from_codes(codes, names).reorder_categories(natsorted(names))


def names_types(column: str) -> bool:
    """Whether a column is named as cell types, layers or planes are."""
    return bool(_TYPES.search(text.key(column)))


def likeliest(table: pd.DataFrame, count: int) -> list[str]:
    """The columns most apt to name tissues: by name, then by how seldom their rows change."""

    def rank(name: str) -> tuple[bool, int]:
        changes = np.count_nonzero(np.diff(pd.factorize(table[name])[0]))
        return not _TISSUE.fullmatch(text.key(name)), int(changes)

    best = sorted(table, key=rank)[:count]
    return [name for name in table if name in best]


def tissue_columns(
    table: pd.DataFrame,
    places: np.ndarray,
    known: str | None,
    genes: Any,
    options: Options,
    *,
    only_overlaid: bool = False,
) -> list[str]:
    """The columns that together name the samples, beginning from the column `known`.

    `genes` is the cells' count matrix, or for molecules a Series of their genes. With
    `only_overlaid`, a usual name does not make samples of groups that lie side by side.
    """
    chosen = [known] if known else []
    search = _Search(table, places, genes)
    if not (known or only_overlaid) and search.gene is None and places.shape[1] == 2:
        chosen = search.usual()
    doubted: tuple[str, ...] = ()
    while len(places) >= 2 * FEWEST and not doubted:
        found, doubted = search.best(chosen)
        if not found:
            break
        chosen = search.fewest([*chosen, *found])
    noun = "cells" if search.gene is None else "molecules"
    if doubted:
        named = "+".join(search.fewest([*chosen, *doubted]))
        stop(
            _CHECK,
            f"The {noun} of different {' and '.join(doubted)} lie over one another, and may be "
            f"separate tissues: give --columns 'sample={named}' if they are, or "
            f"'sample={'+'.join(chosen)}' if not.",
            Remedy(f"Take {named} as samples", {"columns": [*options.columns, f"sample={named}"]}),
        )
    elif chosen == [known] * bool(known):
        passed(
            _CHECK,
            f"None of {len(search.candidates)} other columns of the {noun} hides tissues on "
            "the same coordinates.",
        )
    if chosen != [known] * bool(known):
        put_right(
            _CHECK,
            f"The {noun} are {search.codes(chosen).max() + 1} tissues, told apart by "
            f"{' and '.join(chosen)}, and are kept apart as samples; --columns 'sample=' joins "
            "them.",
        )
    return chosen


class _Search:
    """The columns that could name tissues, and the evidence in a sample of the rows."""

    def __init__(self, table: pd.DataFrame, places: np.ndarray, genes: Any) -> None:
        self.table, molecules = table, isinstance(genes, pd.Series)
        self.rows, self.inner = sample_windows(places, thin=molecules)
        self.places, self.gene = places[self.rows], None
        self._codes: dict[str, np.ndarray] = {}
        if molecules:
            self.gene = genes.cat.codes.to_numpy()[self.rows]
        else:
            self.counts = genes
        some = table.iloc[self.rows]
        most = max(len(some) // FEWEST, 2)
        names = [
            name for name in table if isinstance(name, str) and 1 < some[name].nunique() <= most
        ]
        self.candidates = likeliest(
            some[names], MOST_SEARCHED["molecules" if molecules else "cells"]
        )

    def codes(self, columns: Sequence[str], rows: Any = slice(None)) -> np.ndarray:
        """The group of each row. A single column's groups are in the order of their names."""
        for name in set(columns) - set(self._codes):
            values = text.labels(self.table[name]).cat
            order = natsorted(values.categories, key=_by_value)
            self._codes[name] = values.reorder_categories(order).cat.codes.to_numpy()
        parts = [self._codes[name][rows] for name in columns]
        return reduce(combined, parts) if parts else np.zeros(len(self.table), int)[rows]

    def fewest(self, columns: list[str]) -> list[str]:
        """The columns without those that the others imply."""
        for name in list(columns):
            rest = [other for other in columns if other != name]
            if rest and self.codes(rest).max() == self.codes(columns).max():
                columns = rest
        return columns

    def usual(self) -> list[str]:
        """A column with a usual name for samples, unless it is a label within one tissue."""
        name = text.find([name for name in self.table if isinstance(name, str)], _USUAL)
        if name is None or self.table[name].nunique() < 2:
            return []
        if len(self.places) < 2 * FEWEST:
            return [name]
        points = Superposition(self.places, self.inner, self.codes([], self.rows), None)
        mixed = points.judge(self.codes([name], self.rows)).verdict == "one tissue"
        return [] if mixed and not self._in_blocks([name]) else [name]

    def best(self, chosen: list[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The further columns that surely part tissues, or else those that may."""
        sample = self.codes(chosen, self.rows)
        points = Superposition(self.places, self.inner, sample, self.gene)
        count = len(np.unique(sample))
        judged: dict[tuple[str, ...], Evidence] = {}
        for name in self.candidates:
            codes = self.codes([name], self.rows)
            gene = None if _SPECIMEN.fullmatch(text.key(name)) else self.gene
            if gene is not None and combined(gene, codes).max() < len(set(gene)):
                continue  # a barcode, or a class of genes
            if combined(sample, codes).max() >= count:
                judged[name,] = points.judge(codes, ordered=True)
        if self.gene is None and not any(one.verdict == "tissues" for one in judged.values()):
            # Sections that are numbered within each animal need both columns.
            unsure = [key for key, one in judged.items() if one.overlap > 0.5]
            unsure.sort(key=lambda key: judged[key].contrast)
            for first, second in combinations(unsure[:_MOST_PAIRED], 2):
                if judged[first].verdict == "unknown":
                    both = points.judge(self.codes(first + second, self.rows))
                    judged |= {first + second: both} if both.verdict == "tissues" else {}
        doubted: tuple[str, ...] = ()
        for key in sorted(
            judged, key=lambda k: (judged[k].verdict != "tissues", judged[k].contrast)
        ):
            sure = self._decide(key, chosen, judged[key])
            if sure:
                return key, ()
            doubted = doubted or (key if sure is None else ())
        return (), doubted

    def _decide(self, key: tuple[str, ...], chosen: list[str], found: Evidence) -> bool | None:
        """Whether the groups are tissues; None if that cannot be told. Names only break ties."""
        tissue, field, label = (
            any(test(text.key(name)) for name in key)
            for test in (_TISSUE.fullmatch, _FIELD.match, _LABEL.search)
        )
        types = any(map(names_types, key))
        label |= types
        # Fields on one slide share their rims at most.
        if found.verdict in ("apart", "one tissue") or (field and found.overlap < 0.35):
            return False
        if tissue or found.verdict == "unlikely":
            return tissue
        blocks = self._in_blocks([*chosen, *key])
        if found.verdict == "unknown":
            return None if blocks and not label and not self._distinct(key) else False
        if found.verdict == "likely":
            return None if blocks and not label else False
        # Seen from above, the cell types of a thick sample lie on one another too.
        return not (types and self._distinct(key))

    def _in_blocks(self, columns: list[str]) -> bool:
        codes = self.codes(columns)
        return bool(np.count_nonzero(np.diff(codes)) == codes.max())

    def _distinct(self, columns: Sequence[str]) -> bool:
        """Whether the groups differ in their genes as cell types do."""
        group, rows = self.codes(columns, self.rows), np.arange(len(self.rows))
        if self.gene is not None:
            counts = sparse.csr_matrix((np.ones(len(rows)), (rows, self.gene)))
        else:
            counts = sparse.csr_matrix(self.counts[self.rows])
        sums = sparse.csr_matrix((np.ones(len(rows)), (group, rows))) @ counts
        sums = np.nan_to_num(sums.toarray()).clip(0)
        sums = sums[sums.any(1)][:, sums.any(0)]
        chance = np.outer(sums.sum(1), sums.sum(0)) / sums.sum()
        return bool(((sums - chance) ** 2 / chance).sum() - sums.size > _DISTINCT * sums.sum())


def _by_value(name: str) -> float | str:
    return float(name.replace(",", ".")) if text.is_number(name) else name
