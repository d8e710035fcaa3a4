import numpy as np
import pandas as pd
import pytest
from assignments import agreement, by_molecule, check
from sklearn.neighbors import KernelDensity

from napari_stx import simulate
from napari_stx.methods.assign.maps.ssam import ssam
from napari_stx.model.errors import InputError
from napari_stx.model.labels import labels_at

TISSUE = simulate.tissue(400)


def test_types_and_layers_are_found_de_novo():
    result = ssam(TISSUE.molecules)
    types, domains = result.extras["cell_type_map"], result.extras["domain_map"]
    assert len(types.classes) == 6 and 4 <= len(domains.classes) <= 5
    assert agreement(labels_at(types.raster, TISSUE.molecules), TISSUE) > 0.85
    assert agreement(by_molecule(result, result.extras["cell_type"]), TISSUE) > 0.8
    assert agreement(labels_at(domains.raster, TISSUE.molecules), TISSUE, "layer") > 0.75


def test_signatures_name_the_types_despite_platform_effects():
    signatures = TISSUE.signatures * np.random.default_rng(0).lognormal(3, 0.5, 40)
    result = ssam(TISSUE.molecules, signatures.iloc[::-1, 3:], domains=2)
    shown = result.extras["cell_type_map"]
    names = np.array(["", *shown.classes])[labels_at(shown.raster, TISSUE.cells)]
    assert (names == TISSUE.cells["type"].astype(str)).mean() > 0.95
    assert len(result.extras["domain_map"].classes) == 2


def test_the_density_matches_scikit_learn_across_chunks():
    density = (
        ssam(TISSUE.molecules, TISSUE.signatures, bandwidth_um=2.5).extras["density_map"].raster
    )
    pixels = np.c_[np.arange(20, 280), np.arange(20, 280)]
    kernel = KernelDensity(bandwidth=2.5).fit(TISSUE.molecules[["y", "x"]].to_numpy())
    expected = np.exp(kernel.score_samples(pixels * density.pixel_um + density.origin_um))
    expected *= len(TISSUE.molecules) * 2 * np.pi * 2.5**2
    np.testing.assert_allclose(density.data[*pixels.T], expected, rtol=0.05, atol=0.7)


def test_maxima_lie_on_planted_cells_in_depth():
    rng = np.random.default_rng(0)
    centres = np.array([(x, 10.0, z) for z in (10, 30) for x in (10, 30, 50)])
    cell = np.repeat(np.arange(6), 200)
    molecules = pd.DataFrame(centres[cell] + rng.normal(0, 2, (1200, 3)), columns=list("xyz"))
    molecules["gene"] = np.where(cell < 3, "A", "B")
    signatures = pd.DataFrame([[9, 1], [1, 9]], ["low", "high"], ["A", "B"])
    result = ssam(molecules, signatures, bandwidth_um=2.5)
    check(result, molecules)
    order = np.lexsort(np.round(result.cells.obsm["spatial"] / 10).T)
    np.testing.assert_allclose(result.cells.obsm["spatial"][order], centres, atol=1.1)
    assert (
        list(result.extras["cell_type"].table["cell_type"].iloc[order])
        == ["low"] * 3 + ["high"] * 3
    )


def test_signatures_of_other_genes_are_refused():
    with pytest.raises(InputError, match="name the genes alike"):
        ssam(TISSUE.molecules[:500], TISSUE.signatures.T)


def test_maps_say_what_they_show_and_which_labels_they_go_with():
    extras = ssam(TISSUE.molecules, domains=3).extras
    assert extras["domain_map"].describe() == "A map of 3 domains"
    assert extras["domain"].describe().startswith("3 domains among")
    parents = {name: extra.parent for name, extra in extras.items() if extra.parent}
    assert parents == {
        "cell_type_map": "cell_type",
        "cell_type_genes": "cell_type",
        "domain_map": "domain",
    }
