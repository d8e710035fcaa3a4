"""The real Cellpose, with weights made here. `.ci/cellpose` installs it and runs these."""

import functools
import http.server
import ssl
import threading
from pathlib import Path

import numpy as np
import pytest
from stained import balls, ellipses, f1, stain

from napari_stx.methods.segment.cellpose import cellpose_cells, cellpose_nuclei
from napari_stx.methods.segment.cellpose import weights as cellpose_weights
from napari_stx.model.errors import InputError
from napari_stx.model.raster import Raster
from napari_stx.model.work import Work

models = pytest.importorskip("cellpose.models")
torch = pytest.importorskip("torch")

pytestmark = pytest.mark.cellpose
VERSION = cellpose_weights.major_version()
only_3 = pytest.mark.skipif(VERSION != 3, reason="only Cellpose 3 trains from scratch")
only_4 = pytest.mark.skipif(VERSION != 4, reason="needs Cellpose 4")
BARE_4 = {"W2": torch.eye(192).reshape(192, 3, 8, 8)}


@pytest.fixture(autouse=True)
def model_folder(tmp_path, monkeypatch):
    """An empty store of models, and no way for Cellpose to download its own."""
    monkeypatch.setattr(models, "MODEL_DIR", tmp_path / "models")
    monkeypatch.setattr(
        "cellpose.utils.download_url_to_file", lambda *_, **__: pytest.fail("download")
    )
    return models.MODEL_DIR


def cores(labels):
    """The inner part of each label, as its nucleus."""
    from scipy import ndimage

    return labels * (ndimage.minimum_filter(labels, 5) == ndimage.maximum_filter(labels, 5))


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """Cellpose 3 trained from scratch on small ellipses, with and without a second channel."""
    from cellpose import train

    torch.manual_seed(0)
    labels = [ellipses(seed, side=64, radius=6, count=12, spacing=1.15) for seed in range(16)]
    images = [
        np.stack([stain(one, i), stain(cores(one), i) * (i % 2)]) for i, one in enumerate(labels)
    ]
    network = models.CellposeModel(gpu=True, diam_mean=12.0).net
    folder = tmp_path_factory.mktemp("trained")
    options = {"n_epochs": 20, "learning_rate": 0.005, "batch_size": 4, "bsize": 48}
    train.train_seg(
        network, images, labels, channels=[1, 2], save_path=folder, model_name="own", **options
    )
    return str(folder / "models" / "own")


@only_3
def test_nuclei_are_found_once_across_chunks(trained):
    true = ellipses(99, side=200, radius=6, count=90, spacing=1.3)
    image = stain(true).astype(np.float32)
    image[:, 180:], true[:, 180:] = np.nan, 0
    with Work().active() as work:
        whole = cellpose_nuclei(Raster(image, 0.5), model=trained).nuclei
    with Work(memory=1).active():
        chunked = cellpose_nuclei(Raster(image, 0.5), model=trained).nuclei
    assert chunked.data.numblocks == (2, 2)
    assert f1(whole, true) > 0.9 and f1(chunked, whole) > 0.97
    assert not np.asarray(chunked)[:, 180:].any()
    assert work.measured["diameter_um"] == pytest.approx(6, rel=0.15)
    assert work.measured["device"] == "cuda" or not torch.cuda.is_available()


@only_3
def test_cells_and_their_nuclei_share_ids(trained):
    true = ellipses(98, side=100, radius=6, count=20, spacing=1.3)
    with Work().active() as work:
        masks = cellpose_cells(
            stain(true), stain(cores(true)), model=trained, diameter_um=12, gpu=False
        )
    cells, nuclei = np.asarray(masks.cells), np.asarray(masks.nuclei)
    assert f1(cells, true) > 0.85
    assert np.array_equal(cells[nuclei > 0], nuclei[nuclei > 0])
    assert 0.1 < np.count_nonzero(nuclei) / np.count_nonzero(cells) < 0.8
    assert (work.measured["diameter_um"], work.measured["device"]) == (12, "cpu")


@only_3
@pytest.mark.parametrize("flows_3d", [False, True])
def test_volume(trained, flows_3d):
    true = balls([(4, 12, 12), (8, 14, 34), (6, 35, 22)], 6.5, (13, 48, 48), (2, 1, 1))
    volume = Raster(stain(true), plane_um=2.0)
    assert f1(cellpose_nuclei(volume, model=trained, flows_3d=flows_3d), true) == 1


@only_3
def test_noise_gives_no_cells(trained):
    with pytest.warns(UserWarning, match=r"Not measured.*nothing but noise"):
        assert not np.asarray(cellpose_nuclei(stain(np.zeros((64, 64), int)), model=trained)).any()


@only_3
def test_named_model_is_fetched_once_with_certificate_checks_left_on(
    trained, tmp_path, model_folder, monkeypatch
):
    (tmp_path / "nucleitorch_0").write_bytes(Path(trained).read_bytes())
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    context = ssl._create_default_https_context
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(
            cellpose_weights, "VERSION_3_URL", f"http://127.0.0.1:{server.server_port}"
        )
        try:
            fetched = cellpose_weights.find_weights("nuclei")
            with pytest.raises(InputError, match=r"cyto3 could not be downloaded.*save it as"):
                cellpose_cells(np.zeros((9, 9)))
            (tmp_path / "nucleitorch_0").unlink()
            true = ellipses(97, side=80, radius=8, count=8, spacing=1.5)
            assert f1(cellpose_nuclei(stain(true)), true) > 0.7
        finally:
            server.shutdown()
    assert list(model_folder.iterdir()) == [fetched]
    assert ssl._create_default_https_context is context


@only_4
def test_default_model_comes_through_the_hub_and_runs(tmp_path, monkeypatch):
    """The weights are random, so this shows only that Cellpose 4 takes what it is given."""
    torch.save(BARE_4, tmp_path / "bare")
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda *name: asked.append(name) or tmp_path / "bare"
    )
    true = balls([(30, 30), (60, 90)], 15, (100, 120))
    with Work().active() as work:
        masks = cellpose_cells(stain(true), stain(cores(true)), diameter_um=30)
    assert asked[0] == ("mouseland/cellpose-sam", work.measured["model"])
    assert work.measured["device"] == "cuda" or not torch.cuda.is_available()
    assert np.asarray(masks.cells).shape == np.asarray(masks.nuclei).shape == true.shape


@only_4
@pytest.mark.parametrize("planes, flows_3d", [(0, False), (13, False), (13, True)])
def test_version_4_makes_masks_of_known_flows(tmp_path, monkeypatch, planes, flows_3d):
    """All of Cellpose 4 runs but its network, which gives way to flows up the stain's slope."""
    import torchvision.transforms.functional as tf

    class Uphill(torch.nn.Module):
        device, dtype = torch.device("cpu"), torch.float32

        def load_model(self, *_, **__):
            pass

        def forward(self, x):
            dy, dx = torch.gradient(tf.gaussian_blur(x[:, :1], 31, 8), dim=(2, 3))
            flows = 5 * torch.cat([dy, dx], 1) / (torch.hypot(dy, dx) + 1e-3)
            return torch.cat([flows, 10 * x[:, :1] - 4], 1), torch.zeros(len(x), 256)

    monkeypatch.setattr(models, "CPSAM", lambda **_: Uphill())
    torch.save(BARE_4, tmp_path / "bare")
    true = balls([(6, 20, 20), (6, 24, 64)], 14, (13, 44, 90), (3, 1, 1))
    true = true if planes else true[6]
    options = {"model": str(tmp_path / "bare"), "flow_threshold": 0, "gpu": False}
    found = cellpose_nuclei(Raster(stain(true), plane_um=3), flows_3d=flows_3d, **options)
    assert f1(found, true) == 1


def test_wrong_path_is_refused_rather_than_replaced(tmp_path):
    with pytest.raises(InputError, match=r"no Cellpose model .*typo: give a model's file, or one"):
        cellpose_nuclei(np.zeros((9, 9)), model=str(tmp_path / "typo"))


def test_model_of_the_other_version_is_refused(tmp_path):
    torch.save(BARE_4 if VERSION == 3 else {"output.2.weight": torch.ones(3)}, tmp_path / "other")
    with pytest.raises(InputError, match=f"is a Cellpose {7 - VERSION} model"):
        cellpose_nuclei(np.zeros((9, 9)), model=str(tmp_path / "other"))


def test_model_file_runs_no_code(tmp_path, monkeypatch):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.save({"W2" if VERSION == 4 else "output.2.weight": Touch()}, tmp_path / "code")
    (tmp_path / "text").write_text("not a model")
    for name in ("code", "text"):
        with pytest.raises(InputError, match="not plain Cellpose weights"):
            cellpose_nuclei(stain(ellipses(0, side=64)), model=str(tmp_path / name))
    assert not (tmp_path / "ran").exists()
