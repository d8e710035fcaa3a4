"""The column of genes in a table of molecules: rows without one, and names spelt two ways."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, pairwise

import numpy as np
import pandas as pd

from napari_stx.io import text
from napari_stx.model.codebook import kind_of
from napari_stx.model.errors import InputError
from napari_stx.model.work import not_measured, passed, put_right, stop


def named_rows(
    tables: Iterable[pd.DataFrame], columns: Mapping[str, str], path: object
) -> Iterator[pd.DataFrame]:
    """Of each batch, the rows that name a gene."""
    column, named, bare, placed = columns["gene"], 0, 0, 0
    for table, following in pairwise(chain(tables, [pd.DataFrame()])):
        gene, is_last = table[column], following.empty
        if is_last and len(gene) and text.is_total(gene.iloc[-1]):
            raise InputError(f"Row {gene.index[-1]} of {path} is a total: delete it.")
        if (is_bare := (gene == "").to_numpy()).any():
            # A row without a place as well holds nothing but spaces.
            placed += int(np.isfinite(text.numbers(table, columns["x"], gaps=True)[is_bare]).sum())
            bare, table = bare + int(is_bare.sum()), table[~is_bare]
        named += len(table)
        yield table
    if bare and not named:
        raise InputError(f"The column {column} of {path} is empty: give the genes' names.")
    if placed:
        not_measured("no_gene", f"{placed} rows of {path} have no gene, and are left out.")


def spellings(counts: pd.Series, path: object) -> dict[str, str]:
    """The usual form of names that differ only in case, unless they may be two species' genes."""
    usual: dict[str, str] = {}
    respelt, twins = {}, []
    for name in counts.sort_values(ascending=False, kind="stable").index:
        other = usual.setdefault(unicodedata.normalize("NFKC", name).casefold().strip("."), name)
        if other != name and {name, other} == {name.upper(), name.capitalize()}:
            twins.append(name.upper())
        elif other != name:
            respelt[name] = other
    if twins:
        _check_species(pd.Index(usual.values()), twins, path)
    if respelt:
        pairs = ", ".join(f"{name} as {other}" for name, other in list(respelt.items())[:3])
        put_right("gene_spelling", f"{len(respelt)} names in {path} are respelt, such as {pairs}.")
    return respelt


def _check_species(genes: pd.Index, twins: list[str], path: object) -> None:
    """A panel for two species has genes of its own for each. One respelt in part has not."""
    own = genes[~genes.str.upper().isin(twins) & genes.str.match("[A-Za-z]{3}")]
    own = own[[kind_of(name) == "gene" for name in own]]
    human, mouse = (own == own.str.upper()).sum(), (own == own.str.capitalize()).sum()
    found = f"{path} has both {twins[0]} and {twins[0].capitalize()}"
    if min(human, mouse) >= max(2, 0.1 * len(own)):
        passed("gene_species", f"{found}, among {human} human and {mouse} mouse genes.")
    else:
        stop(
            "gene_species",
            f"{found}, which would be counted as two species' genes, though the other names do "
            "not show two species: if they are one gene, give it one spelling in the table.",
        )
