import numpy as np
import pandas as pd
from assignments import agreement, by_molecule, check

from napari_stx import simulate
from napari_stx.methods.analyse.celltypes.leiden import leiden
from napari_stx.methods.assign.maps.neighbourhood_vectors import neighbourhood_vectors
from napari_stx.model.labels import labels_at

TISSUE = simulate.tissue(200)


def test_types_and_colours_follow_the_cell_types():
    result = neighbourhood_vectors(TISSUE.molecules)
    types = result.molecules["molecule_type"]
    assert len(types.cat.categories) == 6
    assert agreement(types, TISSUE) > 0.9
    assert (
        agreement(labels_at(result.extras["cell_type_map"].raster, result.molecules), TISSUE) > 0.9
    )
    assert agreement(by_molecule(result, leiden(result.cells)), TISSUE) > 0.8

    picture = result.extras["composition_map"].raster
    at = np.rint((TISSUE.cells[["y", "x"]].to_numpy() - picture.origin_um) / picture.pixel_um)
    colours = pd.DataFrame(picture.data[*at.astype(int).T], TISSUE.cells.index, dtype=float)
    within = colours - colours.groupby(TISSUE.cells["type"], observed=True).transform("mean")
    assert within.var().sum() < 0.2 * colours.var().sum()


def test_the_number_of_types_can_be_set():
    for types in (2, 9):
        result = neighbourhood_vectors(TISSUE.molecules[:4000], types=types)
        assert len(result.extras["cell_type_map"].classes) == types


def test_shuffled_genes_give_one_type():
    gene = TISSUE.molecules["gene"].sample(frac=1, random_state=0).to_numpy()
    result = neighbourhood_vectors(TISSUE.molecules.assign(gene=gene))
    assert result.extras["cell_type_map"].classes == ("1",)


def test_two_sheets_in_depth_do_not_mix():
    lower, upper = (simulate.tissue(40, types=2, layers=2, seed=i).molecules for i in (0, 1))
    molecules = pd.concat([lower.assign(z=3.0, gene="A"), upper.assign(z=30.0)], ignore_index=True)
    result = neighbourhood_vectors(molecules)
    check(result, molecules)
    below, above = (set(part["molecule_type"]) for _, part in result.molecules.groupby("z"))
    assert not below & above
    assert result.extras["cell_type_map"].raster.data.ndim == 3
