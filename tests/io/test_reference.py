import anndata
import numpy as np
import pandas as pd
import pytest
from io_folders import write
from scipy.io import mmwrite
from scipy.sparse import coo_matrix

from napari_stx.io.reference import read_reference, read_signatures
from napari_stx.model.errors import InputError
from napari_stx.model.reference import label_column

MEANS = {"A": {"Astro": 2, "Neuron": 0}, "B": {"Astro": 1, "Neuron": 5}}


@pytest.mark.parametrize(
    "counts", ['"",c1,c2,c3\nA,1,0,3\nB,0,5,2\n', "cell;A;B\nc1;1;0\nc2;0;5\nc3;3;2\n"]
)
def test_counts_either_way_round_with_labels(tmp_path, counts):
    path = write(tmp_path / "counts.csv", counts)
    write(tmp_path / "meta.csv", "barcode,cluster\nc3,1\nc2,2\nc1,1\n")
    write(tmp_path / "names.csv", "Cluster,Name\n1,Astro\n2,Neuron\n")
    assert read_reference(path).obs["cell_type"].tolist() == ["Astro", "Neuron", "Astro"]
    assert read_signatures(path).to_dict() == MEANS


@pytest.mark.parametrize(
    "text",
    ["gene,Astro,Neuron\nA,2,0\nB,1,5\n", "Means\n\nCell type;A;B\nAstro;2,0;1\nNeuron;0;5\n"],
)
def test_a_table_of_means(tmp_path, text):
    assert read_signatures(write(tmp_path / "means.csv", text)).to_dict() == MEANS


def test_h5ad(tmp_path):
    data = anndata.AnnData(pd.DataFrame(np.array([[2, 1], [0, 5]]), ["c1", "c2"], ["A", "B"]))
    data.write_h5ad(tmp_path / "a.h5ad")
    with pytest.raises(InputError, match="no cell types"):
        read_signatures(tmp_path / "a.h5ad")
    data.obs["CellType"] = ["Astro", "Neuron"]
    data.write_h5ad(tmp_path / "a.h5ad")
    assert read_signatures(tmp_path / "a.h5ad").to_dict() == MEANS


@pytest.mark.parametrize(
    ("name", "cells", "types", "genes"),
    [
        ("rctd-pairs/merfish/reference", 1308, 14, 134),
        ("rctd-pairs/slideseq/reference", 475, 19, 384),
        ("pciseq-ca1/test_scRNAseq.csv", 71, 71, 92),
    ],
)
def test_real_references(real_data, name, cells, types, genes):
    data = read_reference(real_data / "tables" / name)
    assert (data.n_obs, data.obs["cell_type"].nunique(), data.n_vars) == (cells, types, genes)


@pytest.mark.parametrize(
    ("name", "labels", "keys"),
    [
        ("types.csv", '"","x"\nc1,Astro\nc2,Neuron\nc3,Astro\n', [None, "x", "types", "cell_type"]),
        ("meta.csv", "id,depth,Cluster\nc1,1,Astro\nc2,5,Neuron\nc3,5,Astro\n", [None, "cluster"]),
        ("meta.csv", "id,sex,mine\nc1,f,Astro\nc2,f,Neuron\nc3,m,Astro\n", ["mine"]),
    ],
)
def test_labels_answer_to_the_name_that_the_user_knows(tmp_path, name, labels, keys):
    write(tmp_path / "counts.csv", '"",c1,c2,c3\nA,1,0,3\nB,0,5,2\n')
    write(tmp_path / "depth.csv", '"",x\nc1,1\nc2,5\nc3,5\n')
    write(tmp_path / name, labels)
    data = read_reference(tmp_path)
    for key in keys:
        assert data.obs[label_column(data, key)].tolist() == ["Astro", "Neuron", "Astro"]


def test_a_10x_folder_with_labels(tmp_path):
    mmwrite(tmp_path / "matrix.mtx", coo_matrix([[1, 0, 3], [0, 5, 2]]))
    write(tmp_path / "barcodes.tsv", "c1\nc2\nc3\n")
    write(tmp_path / "features.tsv", "E1\tA\tGene Expression\nE2\tB\tGene Expression\n")
    write(tmp_path / "meta.csv", "barcode,type\nc3,Astro\nc2,Neuron\nc1,Astro\n")
    assert read_signatures(tmp_path).to_dict() == MEANS


def test_counts_without_their_labels_are_not_taken_for_types(tmp_path):
    pd.DataFrame(np.ones((110, 150), int)).add_prefix("c").add_prefix("g", axis=0).to_csv(
        tmp_path / "counts.csv"
    )
    data = read_reference(tmp_path)
    assert (data.obs_names[0], data.var_names[0]) == ("c0", "g0")
    with pytest.raises(InputError, match="a table beside its counts"):
        label_column(data, None)


@pytest.mark.parametrize(
    "labels",
    [
        "c1,Astro\nc2,Neuron\nc3,Astro\n",
        '"cell_type"\n"c1"\t"Astro"\n"c2"\t"Neuron"\n"c3"\t"Astro"\n',
        ",barcode,cell_type\n0,c1,Astro\n1,c2,Neuron\n2,c3,Astro\n",
        "cell_type,Cell ID\nAstro,c1\nNeuron,c2\nAstro,c3\n",
    ],
)
def test_labels_with_no_header_or_with_their_cells_in_any_column(tmp_path, labels):
    write(tmp_path / "counts.csv", '"",c1,c2,c3\nA,1,0,3\nB,0,5,2\n')
    write(tmp_path / "meta.txt", labels)
    assert read_signatures(tmp_path / "counts.csv").to_dict() == MEANS


@pytest.mark.parametrize("column", ["cell_type", "my_annotation"])
def test_counts_and_labels_in_one_table(tmp_path, column):
    content = f",A,B,{column}\nc1,1,0,Astro\nc2,0,5,Neuron\nc3,3,2,Astro\n"
    assert read_signatures(write(tmp_path / "cells.csv", content)).to_dict() == MEANS


@pytest.mark.parametrize("labels", ["type\nAstro\nNeuron\nAstro\n", "id,type\nc-1,a\nc-2,b\nc-3,a"])
def test_labels_that_do_not_name_their_cells_are_refused(tmp_path, labels):
    write(tmp_path / "counts.csv", '"",c.1,c.2,c.3\nA,1,0,3\nB,0,5,2\n')
    write(tmp_path / "meta.csv", labels)
    with pytest.raises(InputError, match=r"meta.csv names none of the cells.*c\.1"):
        read_reference(tmp_path / "counts.csv")


@pytest.mark.parametrize("labels", ["", "\n", "cell,cell_type\n", "cell,cell_type\na,\nb,\n"])
def test_an_empty_table_of_labels_is_refused(tmp_path, labels):
    (tmp_path / "counts.csv").write_text("gene,a,b\nG1,1,2\nG2,0,3\nG3,4,0\n")
    (tmp_path / "cell_types.csv").write_text(labels)
    for path in (tmp_path, tmp_path / "counts.csv"):
        with pytest.raises(InputError, match=r"cell_types\.csv (is empty|holds no labels)"):
            read_reference(path)


@pytest.mark.parametrize("unit", [" TPM", "TPM", "%", " µg/g"])
def test_a_signature_with_units_is_refused(tmp_path, unit):
    rows = "".join(f"G{i},{i},{i}.5{unit}\n" for i in range(4))
    (tmp_path / "means.csv").write_text("gene,Astro,Neuron\n" + rows, "utf-8")
    with pytest.raises(InputError, match="Neuron"):
        read_signatures(tmp_path / "means.csv")
