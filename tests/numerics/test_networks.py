import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import napari_stx
from napari_stx.model.errors import Cancelled, InputError
from napari_stx.model.work import Work
from napari_stx.numerics.networks.runtime import read_network

torch = pytest.importorskip("torch")

from torch.nn import functional  # noqa: E402

from napari_stx.numerics.networks.training import seeded, train  # noqa: E402
from napari_stx.numerics.networks.unet import UNet, from_network, to_network  # noqa: E402


def negatives(rng):
    images = rng.normal(size=(4, 1, 16, 16)).astype(np.float32)
    return images, -images


def trained(seed=0, steps=60, **options):
    with seeded(seed):
        module = UNet(1, 1, (8, 8), **options)
    settings = {"steps": steps, "learning_rate": 0.02, "seed": seed, "label": "Training"}
    return module, train(module, negatives, functional.mse_loss, **settings)


@pytest.fixture(scope="module", params=[False, True], ids=["full", "light"])
def exported(request):
    module, _ = trained(light=request.param)
    return module, to_network(module, {"kind": "spots"})


def test_training_learns_and_follows_its_seed_alone():
    before = torch.get_rng_state(), torch.get_num_threads()
    with Work(workers=1).active():
        losses = [trained(seed)[1] for seed in (0, 0, 1)]
    assert losses[0][-1] < 0.1 * losses[0][0]
    assert np.array_equal(losses[0], losses[1]) and not np.array_equal(losses[0], losses[2])
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == torch.get_num_threads()


def test_training_shows_progress_and_stops_when_cancelled():
    seen = []

    def listen(label, done, total):
        seen.append((done, total))
        if done == 3:
            work.cancel.set()

    with Work(on_progress=listen).active() as work, pytest.raises(Cancelled):
        trained()
    assert seen == [(0, 60), (1, 60), (2, 60), (3, 60)]


def test_onnx_in_pieces_gives_torchs_answer_and_loads_back(exported):
    module, network = exported
    image = np.random.default_rng(0).normal(size=(1, 100, 76)).astype(np.float32)
    with torch.no_grad():
        expected, again = (m(torch.tensor(image[None]))[0] for m in (module, from_network(network)))
    np.testing.assert_allclose(network(image, np.array([0]), 30, 24), expected, atol=1e-4)
    np.testing.assert_allclose(again, expected, atol=1e-4)
    assert network(image[:, :3, :5], np.array([0]), 30, 24).shape == (1, 3, 5)


@pytest.mark.parametrize("fault", ["text", "cut short", "kind", "operator", "other file", "absent"])
def test_only_plain_models_of_the_right_kind_are_read(exported, tmp_path, fault):
    path, content = tmp_path / "model.onnx", exported[1].content
    path.write_bytes(content)
    assert read_network(path, "spots") == exported[1]
    model = onnx.load_from_string(content)
    if fault == "operator":
        model.graph.node[1].op_type = "Loop"
    elif fault == "other file":
        model.graph.initializer[0].external_data.add(key="location", value="weights.bin")
    path.write_bytes(
        {"text": b"hello", "cut short": content[:999]}.get(fault, model.SerializeToString())
    )
    if fault == "absent":
        path.unlink()
    with pytest.raises(InputError, match=r"model\.onnx"):
        read_network(path, "nuclei" if fault == "kind" else "spots")


def test_the_shipped_models_are_small_plain_and_run_without_torch():
    paths = list(Path(napari_stx.__file__).parent.rglob("*.onnx"))
    assert sorted(path.stem for path in paths) == ["nuclei", "scale", "spots"]
    assert sum(len(read_network(path, path.stem).content) for path in paths) < 5e6
    script = (
        "import sys; sys.modules['torch'] = None; import napari_stx as stx\n"
        "images = stx.simulate.experiment(96, code='smfish').aligned\n"
        "assert len(stx.predict_spots(images))\n"
        "stain = images.tiles[0].raw(images.with_role('nuclei')[0])[0]\n"
        "assert stx.predict_nuclei(stain).nuclei.data.max()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
