"""Tables that are read part by part, and dealt to blocks on disk."""

import numpy as np
import pandas as pd
import pytest
import shapely

import napari_stx as stx
from napari_stx.methods.assign import samples
from napari_stx.methods.assign.learn import slide
from napari_stx.model import buckets, cells, molecule_table, scratch
from napari_stx.model.errors import InputError
from napari_stx.model.molecule_table import MoleculeTable

TISSUE = stx.simulate.tissue(size_um=(40, 520), molecules_per_cell=40)
GIVEN = TISSUE.masks(1.0)
NUCLEI = stx.Raster(np.asarray(GIVEN.nuclei) * (np.asarray(GIVEN.nuclei) % 6 > 0))
MOLECULES = TISSUE.molecules[["x", "y", "gene"]].sample(frac=1, random_state=0, ignore_index=True)
MOLECULES["rejected"] = np.where(MOLECULES.index % 10, "", "faint")
MOLECULES["sample"] = np.where(MOLECULES["x"] < 200, "a", "b")
MOLECULES.loc[[5, 3003], "x"] = np.nan, 1e6


@pytest.mark.parametrize(
    ("assign", "masks"),
    [
        (stx.learn_cells, NUCLEI),
        (stx.learn_cells, stx.Masks(NUCLEI, bodies=NUCLEI)),
        (stx.expand, NUCLEI),
    ],
    ids=["learn_cells", "with bodies", "expand"],
)
def test_many_tiny_parts_on_disk_give_the_result_of_one(assign, masks, monkeypatch, tmp_path):
    monkeypatch.setattr(slide, "_PATCH_MOLECULES", len(MOLECULES) * 3 // 4)
    with stx.Work().active() as first:
        whole = assign(MOLECULES, masks)
    monkeypatch.setattr(molecule_table, "PART_ROWS", 1000)
    monkeypatch.setattr(cells, "_BLOCK", 50)
    for name in ("_HELD_BYTES", "_WAVE_BYTES", "_PUT_ROWS"):
        monkeypatch.setattr(buckets, name, 1)
    written, append, told = [], scratch.ScratchFile.append, []
    monkeypatch.setattr(scratch.ScratchFile, "append", lambda *a: written.append(1) or append(*a))
    # So little memory makes chunks of 128 pixels, and waves of one task.
    options = {
        "checkpoints": tmp_path,
        "scratch": tmp_path,
        "on_progress": lambda *s: told.append(s),
    }
    with stx.Work(workers=1, memory=1, **options).active() as second:
        parted = assign(MoleculeTable.of(MOLECULES), masks)
    assert written and len(parted.molecules.sources) > 4
    pd.testing.assert_frame_equal(parted.molecules.to_frame(), whole.molecules)
    pd.testing.assert_frame_equal(parted.cells.to_df(), whole.cells.to_df())
    pd.testing.assert_frame_equal(parted.cells.obs, whole.cells.obs)
    assert shapely.equals_exact(parted.outlines, whole.outlines, 1e-4).all()
    np.testing.assert_array_equal(parted.masks.cells, whole.masks.cells)
    assert second.checks == first.checks and ("Placing molecules", 5, 5) in told
    if masks is NUCLEI and assign is stx.learn_cells:
        assert ("Learning cells", 2, 2) in told and not whole.cells.obs["has_nucleus"].all()


def test_a_method_that_holds_the_table_refuses_one_too_large_without_reading_it(monkeypatch):
    monkeypatch.setattr(samples, "_ALWAYS_LOADED", 0)
    unreadable = molecule_table.Part(10**8, None)
    table = MoleculeTable(MoleculeTable.of(MOLECULES).empty, (unreadable,))
    with stx.Work(memory=4 * 10**9).active(), pytest.raises(InputError, match="use learn_cells"):
        stx.baysor(table)
