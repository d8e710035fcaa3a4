"""Tissues on the same coordinates that no column tells apart, as `anndata.concat` leaves them."""

from __future__ import annotations

import numpy as np
import pandas as pd

from napari_stx.io.vendors.tissues import FEWEST, names_types, sample_names
from napari_stx.model.work import put_right, stop
from napari_stx.numerics.superposition import Superposition, combined, sample_windows

_CHECK = "shared_coordinates"
_AFFIXES = {"endings": r"[-_:]([^-_:]+)$", "beginnings": r"^([^-_:]+)[-_:]"}
_BLOCKS = (2, 3, 5, 8, 16)  # some cut must leave most of each block within one tissue


def unnamed_tissues(
    table: pd.DataFrame, places: np.ndarray, columns: list[str]
) -> np.ndarray | None:
    """Each cell's tissue, if the cells' names or order part the samples that `columns` give.

    Stops if blocks of rows lie over one another, but where they end cannot be told.
    """
    count = len(table)
    if count < 2 * FEWEST:
        return None
    sample = sample_names(table, columns).codes.astype(np.int64)
    rows, inner = sample_windows(places, thin=False)
    points = Superposition(places[rows], inner, sample[rows], None)

    def parts(codes: np.ndarray) -> bool:
        groups = combined(sample[rows], codes[rows]).max() + 1
        several = len(np.unique(sample[rows])) < groups <= len(rows) // FEWEST
        return several and points.judge(codes[rows]).verdict == "tissues"

    names = pd.Series(table.index.astype(str), dtype=object)
    for kind, pattern in _AFFIXES.items():
        if names[rows].str.count(pattern).all():
            affix = names.str.extract(pattern)[0].fillna("").to_numpy(object)
            if parts(pd.factorize(affix)[0]):
                return _found(affix, f"the {kind} of their names")
    # The next copy of a lattice begins where its places come round again.
    repeat = pd.DataFrame(places).groupby([sample, *places.T]).cumcount().to_numpy()
    if (np.diff(repeat) >= 0).all() and parts(repeat):
        return _found(repeat + 1, "the blocks of rows in which their places recur")
    # Seen from above, the cell types of a thick sample lie on one another too.
    if any(names_types(str(name)) and _in_blocks(table[name]) for name in table):
        return None
    rank = pd.Series(sample).groupby(sample).cumcount().to_numpy()
    if any(parts(rank * blocks // np.bincount(sample)[sample]) for blocks in _BLOCKS):
        stop(
            _CHECK,
            "The cells keep their distance within blocks of rows, but lie on those of other "
            "blocks, as when tissues are joined: name each cell's tissue in a column sample.",
        )
    return None


def _in_blocks(column: pd.Series) -> bool:
    codes = pd.factorize(column)[0]
    return bool(0 < np.count_nonzero(np.diff(codes)) == codes.max() < len(codes) // FEWEST)


def _found(tissue: np.ndarray, how: str) -> np.ndarray:
    put_right(
        _CHECK,
        f"The cells are {len(pd.unique(tissue))} tissues, told apart only by {how}, and are kept "
        "apart as samples; --columns 'sample=' joins them.",
    )
    return tissue
