"""Lists of names, and what the results say of themselves."""

import pandas as pd
import pytest
from typed_tissues import Tissue

import napari_stx as stx

TISSUE = Tissue(400, others=8)
CELLS = TISSUE.cells()
PAIRS = pd.DataFrame({"ligand": ["A0", "g1+g2", "Absent"], "receptor": ["B0", "C1", "g3"]})


@pytest.mark.parametrize(
    ("function", "keyword", "names"),
    [
        (stx.neighbourhood_enrichment, "types", ["b", "A"]),
        (stx.co_occurrence, "types", ["B", "A"]),
        (stx.ripley, "types", ["B", "A"]),
        (stx.neighbour_genes, "types", ["B", "A"]),
        (stx.neighbour_genes, "labels", ["absent", "cell_type"]),
        (stx.changing_correlation, "genes", ["g0", "A1"]),
        (stx.changing_correlation, "labels", ["absent", "cell_type"]),
    ],
)
def test_a_list_means_the_same_as_text(function, keyword, names):
    listed, typed = (function(CELLS, **{keyword: one}) for one in (names, ", ".join(names)))
    pd.testing.assert_frame_equal(listed.table, typed.table)


def test_a_name_in_a_list_may_hold_separators():
    cells = CELLS.copy()
    cells.obs["cell_type"] = cells.obs["cell_type"].astype(str).replace("A", "T; CD4, naive")
    result = stx.neighbourhood_enrichment(cells, types=["T; CD4, naive"])
    assert list(result.table["first"]) == ["T; CD4, naive"]


def test_ligand_receptor_links_its_rows_to_genes_groups_and_maps():
    result = stx.ligand_receptor(CELLS, PAIRS, genes=["g2"])
    assert result.describe() == "The panel covers 2 of 3 pairs; 0 of 2 tests at q < 0.05"
    assert result.roles.cell_values == ("pair", "map")
    assert list(result.extras["map"].table) == ["g1+g2 to C1"]
    for one in (result, result.extras["types"], result.extras["coverage"]):
        assert one.roles.genes == ("ligand", "receptor")
    assert result.extras["types"].roles.groups == ("first", "second")


def test_a_mirrored_pair_of_genes_counts_as_one_test():
    result = stx.changing_correlation(CELLS, genes=["g0", "g1", "g2"])
    assert len(result.table) == 6 and " of 3 tests" in result.describe()
    column, key = result.roles.cell_values
    assert set(result.table[column]) == set(result.extras[key].table)
