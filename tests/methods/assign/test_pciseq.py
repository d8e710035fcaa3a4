import ast

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from assignments import share_right
from scipy import sparse

from napari_stx import simulate
from napari_stx.methods.assign.pciseq import pciseq
from napari_stx.model.errors import InputError
from napari_stx.model.raster import Masks
from napari_stx.model.work import Work

TISSUE = simulate.tissue(120)
NUCLEI = Masks(TISSUE.masks().nuclei)


def reference(means):
    return AnnData(
        means.to_numpy(float),
        pd.DataFrame({"kind": list(means.index)}, list(means.index)),
        pd.DataFrame(index=means.columns),
    )


def share_typed_right(result):
    called = result.extras["cell_type"].table["cell_type"].astype(str).to_numpy()
    return (called == TISSUE.cells["type"].astype(str).to_numpy()).mean()


def test_cells_types_and_efficiencies_are_recovered():
    efficiency = np.random.default_rng(0).lognormal(np.log(0.05), 0.4, 40)
    result = pciseq(TISSUE.molecules, NUCLEI, reference(TISSUE.signatures / efficiency))
    assert share_right(result, TISSUE.molecules["cell_id"]) > 0.9
    assert share_typed_right(result) > 0.95
    chances = result.extras["cell_type_probability"].table
    assert list(chances) == [*TISSUE.signatures.index, "Zero"]
    np.testing.assert_allclose(chances.sum(axis=1), 1)
    learned = result.extras["gene_efficiency"].table.set_index("gene")["statistic"].sort_index()
    assert np.corrcoef(np.log(learned), np.log(efficiency))[0, 1] > 0.85
    assert np.median(learned / efficiency) == pytest.approx(1, abs=0.3)


def test_a_cell_without_molecules_is_of_no_type():
    molecules = TISSUE.molecules.query("cell_id != 60")
    result = pciseq(molecules, NUCLEI, reference(TISSUE.signatures))
    assert result.extras["cell_type"].table.loc["60", "cell_type"] == "Zero"


def test_genes_match_in_any_case_and_missing_ones_are_named():
    means = TISSUE.signatures.drop(columns="Gene01").rename(columns=str.upper)
    with Work().active() as work:
        result = pciseq(TISSUE.molecules, NUCLEI, reference(means))
    assert "lacks 1 of the 40 genes, such as Gene01" in "".join(map(str, work.checks))
    assert share_typed_right(result) > 0.95
    missing = result.molecules.query("gene == 'Gene01'")
    assert (missing["cell_id"] == TISSUE.molecules["cell_id"][missing.index]).mean() > 0.8


@pytest.mark.parametrize(
    ("means", "label_key", "message"),
    [
        (TISSUE.signatures, "celltype", "no column 'celltype': set label_key to one of kind"),
        (TISSUE.signatures.add_prefix("ENS"), None, "expresses none of the panel"),
        (TISSUE.signatures - 1, None, "negative or missing values"),
    ],
)
def test_an_unusable_reference_is_explained(means, label_key, message):
    with pytest.raises(InputError, match=message):
        pciseq(TISSUE.molecules, NUCLEI, reference(means), label_key=label_key)


def test_the_published_class_families_of_ca1(real_data):
    folder = real_data / "tables" / "pciseq-ca1"
    result = pciseq(
        pd.read_csv(folder / "spots.csv").rename(columns={"Gene": "gene"}),
        sparse.load_npz(folder / "label_image.coo.npz").toarray(),
        reference(pd.read_csv(folder / "test_scRNAseq.csv", index_col=0).T),
    )
    published = pd.read_csv(folder / "expected_cellData.tsv", sep="\t", index_col="Cell_Num")
    names, chances = (published[name].map(ast.literal_eval) for name in ("ClassName", "Prob"))
    ours = result.extras["cell_type"].table["cell_type"]
    same = [
        ours[str(cell)].split(".")[0] == names[cell][np.argmax(chances[cell])].split(".")[0]
        for cell in published.index[chances.map(max) > 0.8]
    ]
    assert np.mean(same) >= 0.92
