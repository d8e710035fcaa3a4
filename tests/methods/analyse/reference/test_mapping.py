import numpy as np
import pytest
from gene_tissues import as_cells
from reference_pairs import read_pair, simulated
from scipy import optimize, special

from napari_stx import place_by_transport, tangram
from napari_stx.methods.analyse.reference.tangram import objective

pytestmark = pytest.mark.filterwarnings("ignore:No column of the reference")
both = pytest.mark.parametrize("place", [place_by_transport, tangram])


def graded(count, seed):
    """Cells along x, with genes that each peak somewhere on it."""
    rng = np.random.default_rng(seed)
    places = rng.random((count, 2)) * (100, 20)
    means = 0.3 + 12 * np.exp(-(((places[:, :1] - np.linspace(0, 100, 15)) / 15) ** 2))
    return as_cells(rng.poisson(means), places)


@both
@pytest.mark.parametrize("groups", [1500, 40], ids=["whole", "condensed"])
def test_cells_return_to_where_they_came_from(place, groups):
    cells, reference = graded(150, 0), graded(200, 1)
    result = place(cells[:, cells.var_names != "g7"], reference, genes="g7", groups=groups)
    places = result.extras["places"].table.set_index("reference_cell").loc[reference.obs_names]
    assert np.median(abs(places["x"] - reference.obsm["spatial"][:, 0])) < 5
    np.testing.assert_array_equal(cells[places["cell"]].obsm["spatial"], places[["x", "y"]])
    assert result.extras["imputed"].table["g7_imputed"].corr(np.log1p(cells.to_df()["g7"])) > 0.8
    assert result.extras["accuracy"].table["statistic"].mean() > 0.5


@both
def test_types_land_on_their_own_kind(place):
    cells, reference = simulated()
    shares = place(cells, reference).table
    np.testing.assert_allclose(shares.sum(axis=1), 1, rtol=1e-5)
    assert (shares.idxmax(axis=1) == cells.obs["cell_type"]).mean() > 0.9


def test_transport_imposes_the_references_proportions_only_if_asked():
    cells, reference = simulated(800, skewed=True)
    for same, source in ((False, cells), (True, reference)):
        shares = place_by_transport(cells, reference, same_proportions=same).table.mean()
        wanted = source.obs["cell_type"].value_counts(normalize=True)
        assert shares.sub(wanted, fill_value=0).abs().max() < 0.05


def test_structure_places_cells_that_few_counts_cannot():
    def error(structure, seed):
        cells, reference = graded(200, seed), graded(200, seed + 1)
        cells.X = np.random.default_rng(0).binomial(cells.X, 0.03)
        places = place_by_transport(cells, reference, structure=structure).extras["places"].table
        x = places.set_index("reference_cell").loc[reference.obs_names, "x"]
        return abs(x - reference.obsm["spatial"][:, 0]).mean()

    assert np.mean([error(0.7, seed) / error(0, seed) for seed in (0, 2, 4, 6)]) < 0.85


def test_tangrams_gradient_equals_finite_differences():
    rng = np.random.default_rng(0)
    targets = rng.random((5, 3))
    fixed = rng.random((4, 3)), targets / np.linalg.norm(targets, axis=0), np.full(4, 0.25)

    def at(logits):
        return objective(special.softmax(logits.reshape(5, 4), axis=0), *fixed, np.full(5, 0.2))

    start = rng.normal(size=20)
    numeric = optimize.approx_fprime(start, lambda logits: at(logits)[0])
    np.testing.assert_allclose(at(start)[1].ravel(), numeric, atol=1e-6)


def test_tangram_stops_before_it_fits_noise(real_data):
    cells, reference = read_pair(real_data, "slideseq")
    chosen, long = (
        tangram(cells, reference, iterations=steps).extras["accuracy"].table["statistic"].mean()
        for steps in (None, 300)
    )
    assert chosen > long + 0.015
