"""Corrections of molecules that are given as a DataFrame, made in several parts."""

from dataclasses import replace
from unittest import mock

from napari_stx.methods.correct import corrected
from napari_stx.model import molecule_table
from napari_stx.model.molecule_table import MoleculeTable, in_memory


def correct(base, edits):
    if base.molecules is not None:
        with mock.patch.object(molecule_table, "PART_ROWS", len(base.molecules) // 3 + 1):
            base = replace(base, molecules=MoleculeTable.of(base.molecules))
    return in_memory(corrected.correct(base, edits))
