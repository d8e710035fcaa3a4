"""Tables that an earlier release imported, and that today's readers may read otherwise.

A full run reads them once more. If they come out the same, nothing else runs again.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import shapely

from napari_stx.model.cells import PROTEIN
from napari_stx.model.dataset import Dataset
from napari_stx.model.molecule_table import in_memory
from napari_stx.pipeline.digests import digest
from napari_stx.pipeline.kinds import KINDS
from napari_stx.pipeline.records import Record

READERS = "tables 2"
"""The `Record.likeness` of imported tables. Raise it when a reader gives another answer."""
NOTICE = "An earlier release imported it. A full run reads it again, and mends what was misread."
_NUCLEI = "nucleus_outlines"

Stored = Callable[[str], Any]
"""Loads one of the open step's outputs."""


def are_earlier(record: Record) -> bool:
    """Whether this open step holds tables that other readers made."""
    return not (record.is_study or "images" in record.outputs or record.likeness == READERS)


def have_moved(dataset: Dataset, stored: Stored) -> bool:
    """Whether the molecules, or else the cells, now lie elsewhere in the plane."""
    if (calls := stored("molecules")) is not None:
        return not _same(calls, in_memory(KINDS["molecules"].opened(dataset)), ["x", "y"])
    return not _same(_places(stored("cells")), _places(KINDS["cells"].opened(dataset)), [0, 1])


def differ(dataset: Dataset, stored: Stored) -> bool:
    """Whether any molecule, nucleus or cell is now another."""
    columns = ["x", "y", "z", "gene", "cell_id"]
    if not _same(stored("molecules"), in_memory(KINDS["molecules"].opened(dataset)), columns):
        return True
    if not _same(_areas(stored(_NUCLEI)), _areas(KINDS[_NUCLEI].opened(dataset)), [0]):
        return True
    old, new = stored("cells"), KINDS["cells"].opened(dataset)
    if not _same(_places(old), _places(new), [0, 1, 2]):
        return True
    if old is None:
        return False
    values = ["sample", "control_counts", *(n for n in new.obs if str(n).startswith(PROTEIN))]
    return not (old.var_names.equals(new.var_names) and _same(old.obs, new.obs, values))


def superseding(record: Record) -> Record:
    """With other digests than the earlier tables had, though the files are the same."""
    outputs = {name: digest(one, READERS) for name, one in record.outputs.items()}
    return replace(record, code=digest(record.code, READERS)[:6], outputs=outputs)


def _places(cells: Any) -> pd.DataFrame | None:
    return None if cells is None else pd.DataFrame(np.asarray(cells.obsm["spatial"]))


def _areas(shapes: pd.Series | None) -> pd.DataFrame | None:
    return None if shapes is None else pd.DataFrame(shapely.area(shapes.to_numpy(object)))


def _same(old: pd.DataFrame | None, new: pd.DataFrame | None, columns: list[Any]) -> bool:
    if old is None or new is None:
        return old is new
    old, new = (one.filter(columns).reset_index(drop=True) for one in (old, new))
    if old.shape != new.shape or not old.columns.equals(new.columns):
        return False
    return all(_same_values(old[name], new[name]) for name in old)


def _same_values(old: pd.Series, new: pd.Series) -> bool:
    """But for rounding, as when the same transforms are applied in another order."""
    if old.dtype.kind == new.dtype.kind == "f":
        return bool(np.allclose(old, new, rtol=1e-6, atol=1e-6, equal_nan=True))
    return old.equals(new)
