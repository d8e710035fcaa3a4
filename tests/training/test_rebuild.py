import numpy as np
import pytest
from PIL import Image
from stained import ellipses, stain

from napari_stx.model.errors import InputError
from napari_stx.numerics.networks.runtime import read_network
from napari_stx.simulate.nuclei import deep_stain, flat_stain, projected_stain
from napari_stx.simulate.spots import spot_field
from napari_stx.training.nuclei.examples import as_scene, crop, example
from napari_stx.training.spots import examples

pytest.importorskip("torch")

from napari_stx.training.rebuild import rebuild


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labelled")
    for name in ("dsb2018-fluo", "kromp-cells", "kromp-tissue"):
        for seed, radius in enumerate((10, 8, 32)):
            labels = ellipses(seed, side=160, radius=radius, count=4)
            for part, pixels in (("images", stain(labels)), ("labels", labels)):
                path = folder / f"nuclei-{name}" / part / f"{seed}.png"
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels.astype(np.uint16)).save(path)
    return folder


@pytest.mark.parametrize("model", ["nuclei", "scale", "spots"])
def test_each_model_is_rebuilt_in_the_shipped_form(model, labelled, tmp_path, pytestconfig):
    new = read_network(rebuild(model, labelled, tmp_path, steps=2), model)
    shipped = next((pytestconfig.rootpath / "src").rglob(f"{model}.onnx"))
    assert new.facts == read_network(shipped, model).facts


def test_a_missing_set_is_named(tmp_path):
    with pytest.raises(InputError, match="nuclei-dsb2018-fluo"):
        rebuild("spots", tmp_path, tmp_path)


@pytest.mark.parametrize("make", [flat_stain, deep_stain, projected_stain])
def test_labels_of_nuclei_stay_on_their_light_in_any_crop(make):
    rng, contrasts = np.random.default_rng(0), []
    for _ in range(6):
        pixels, labels, depth = make(rng, 104, 18)
        given, wanted, _ = example(crop(rng, as_scene(pixels, labels, 18, depth), 20, turn=True))
        if 0 < wanted[0].mean() < 1:
            contrasts.append(np.corrcoef(given[0].ravel(), wanted[0].ravel())[0, 1])
    assert np.median(contrasts) > 0.6


def test_each_molecule_is_one_unit_of_density_on_its_light():
    rng = np.random.default_rng(0)
    for _ in range(8):
        spots = spot_field(rng, 80, 1)
        light, places = examples.cut(rng, spots.light, spots.places)
        inner = places[(np.abs(places[:, 1:3] - 31.5) < 28).all(1)][:10]
        _, wanted, _ = examples.example(light, 1.0, 0, inner)
        assert wanted[1].sum() == pytest.approx(inner[:, 3].sum(), rel=0.02)
        assert (light[tuple(np.rint(inner[:, :3]).astype(int).T)] > 0.04).all()
