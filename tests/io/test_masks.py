import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import shapely
import tifffile
from io_folders import opened, save, write
from numpy.testing import assert_array_equal
from PIL import Image
from scipy import ndimage, sparse

from napari_stx import simulate
from napari_stx.model.errors import InputError
from napari_stx.model.labels import labels_at, trace_outlines

LABELS = np.zeros((200, 200), np.uint16)
LABELS[20:60, 20:60], LABELS[150:195, 150:195] = 7, 9
BOXES = [shapely.box(19.5, 19.5, 59.5, 59.5), shapely.box(149.5, 149.5, 194.5, 194.5)]
PIXELS = np.array([40, 170, 100, 199])


def molecules(folder, step=1.0):
    table = pd.DataFrame({"x": PIXELS * step, "y": PIXELS * step, "gene": "A"})
    table.to_csv(folder / "m.csv", index=False)
    return folder / "m.csv"


def found(dataset):
    return labels_at((dataset.masks or dataset.assignment.masks).widest, dataset.molecules).tolist()


WRITERS = {
    "a.tif": lambda path: tifffile.imwrite(path, LABELS, compression="zlib"),
    "float.tif": lambda path: tifffile.imwrite(path, LABELS.astype("f4")),
    "a.png": lambda path: Image.fromarray(LABELS).save(path),
    "a.npy": lambda path: np.save(path, LABELS),
    "dense.npz": lambda path: np.savez(path, LABELS),
    "sparse.npz": lambda path: sparse.save_npz(path, sparse.coo_matrix(LABELS)),
}


@pytest.mark.parametrize("name", WRITERS)
def test_label_files(tmp_path, name):
    WRITERS[name](tmp_path / name)
    dataset, _ = opened(molecules(tmp_path), masks=tmp_path / name)
    assert_array_equal(dataset.masks.nuclei, LABELS)
    assert found(dataset) == [7, 9, 0, 0]
    assert tmp_path / name in dataset.files


def test_a_black_and_white_mask_is_split_into_cells(tmp_path):
    path = save(tmp_path / "cell_mask.tif", (LABELS > 0) * 255)
    dataset, _ = opened(molecules(tmp_path), masks=path)
    assert (found(dataset), dataset.masks.nuclei) == ([1, 2, 0, 0], None)


def test_masks_in_pixels_on_molecules_in_micrometres(tmp_path):
    table, path = molecules(tmp_path, 0.2125), save(tmp_path / "mask.tif", LABELS)
    with pytest.raises(InputError, match=r"mask\.tif reaches.*--mask-pixel-um.*about 0\.21"):
        opened(table, masks=path)
    assert found(opened(table, masks=path, mask_pixel_um=0.2125)[0]) == [7, 9, 0, 0]
    assert found(opened(table, masks=path, pixel_size_um=0.2125)[0]) == [7, 9, 0, 0]
    save(path, LABELS, imagej=True, resolution=(1 / 0.2125,) * 2, metadata={"unit": "um"})
    assert found(opened(table, masks=path)[0]) == [7, 9, 0, 0]
    assert found(opened(molecules(tmp_path), masks=path)[0]) == [7, 9, 0, 0]


def test_a_given_scale_at_which_nothing_overlaps_is_refused(tmp_path):
    path = save(tmp_path / "mask.tif", LABELS)
    with pytest.raises(InputError, match=r"seems to be about 0\.99"):
        opened(molecules(tmp_path), masks=path, mask_pixel_um=0.01)


def test_masks_on_images(tmp_path):
    save(tmp_path / "spots.tif", np.ones((200, 200)))
    path = save(tmp_path / "nuclei.tif", LABELS)
    dataset, _ = opened(tmp_path, masks=path, pixel_size_um=0.3)
    assert (dataset.masks.nuclei.pixel_um, len(dataset.images.images)) == (0.3, 1)
    with pytest.raises(InputError, match=r"about 0\.6"):
        opened(tmp_path, masks=save(path, LABELS[::2, ::2]), pixel_size_um=0.3)


def test_files_that_are_no_masks_are_refused(tmp_path):
    np.save(tmp_path / "a_seg.npy", {"masks": LABELS}, allow_pickle=True)
    with pytest.raises(InputError, match="could run code"):
        opened(molecules(tmp_path), masks=tmp_path / "a_seg.npy")
    tifffile.imwrite(tmp_path / "a.tif", LABELS / 2)
    with pytest.raises(InputError, match="not a label image"):
        opened(molecules(tmp_path), masks=tmp_path / "a.tif")


def polygon_file(folder, kind):
    pairs = list(zip(("left", "right"), BOXES, strict=True))
    if kind == "geojson":
        features = [{"id": name, "geometry": box.__geo_interface__} for name, box in pairs]
        return write(folder / "a.geojson", json.dumps({"features": features}))
    if kind == "wkt":
        return write(
            folder / "a.csv", "cell,geometry\n" + "".join(f'{n},"{b}"\n' for n, b in pairs)
        )
    rows = [f"{n};{x};{y}\n".replace(".", ",") for n, b in pairs for x, y in b.exterior.coords]
    return write(folder / "a.csv", "Cell ID;X;Y\n" + "".join(rows))


@pytest.mark.parametrize("kind", ["geojson", "wkt", "vertices"])
def test_polygons_keep_their_names(tmp_path, kind):
    path = polygon_file(tmp_path, kind)
    dataset, _ = opened(molecules(tmp_path), masks=path)
    assert dataset.assignment.cells.obs["total_counts"].to_dict() == {"left": 1, "right": 1}
    assert found(dataset) == list(dataset.assignment.molecules["cell_id"]) == [1, 2, 0, 0]
    dataset, _ = opened(molecules(tmp_path), masks=path, masks_are="nuclei")
    assert (found(dataset), dataset.assignment) == ([1, 2, 0, 0], None)
    with pytest.raises(InputError, match="--mask-pixel-um"):
        opened(molecules(tmp_path, 0.2125), masks=path)


def test_real_sparse_labels_and_outlines(real_data):
    dataset, _ = opened(real_data / "tables/pciseq-ca1")
    assert (len(dataset.molecules), dataset.masks.nuclei.data.shape) == (72_336, (5471, 7602))
    folder = real_data / "tables/bento-subcellular"
    masks = folder / "merfish_outlines_wkt.csv.gz"
    made = opened(folder / "merfish_molecules.csv.gz", masks=masks)[0].assignment
    assert (labels_at(made.masks.nuclei, made.molecules) > 0).mean() == pytest.approx(
        0.252, abs=0.02
    )


@pytest.mark.parametrize("kind", ["stain", "probabilities", "colours"])
def test_a_picture_of_the_nuclei_is_no_mask(tmp_path, kind):
    soft = ndimage.gaussian_filter(1.0 * (LABELS > 0), 2)
    pictures = {
        "stain": np.random.default_rng(0).poisson(10 + 90 * soft),
        "probabilities": (255 * soft).astype("u1"),
        "colours": np.dstack([LABELS, 2 * LABELS, 0 * LABELS]),
    }
    np.save(tmp_path / "a.npy", pictures[kind])
    with pytest.raises(InputError, match=r"no label image|colour picture"):
        opened(molecules(tmp_path), masks=tmp_path / "a.npy")


def test_outlines_that_are_upside_down_are_put_right(tmp_path):
    tissue = simulate.tissue(200)
    tissue.molecules[["x", "y", "gene"]].to_csv(tmp_path / "m.csv", index=False)
    nuclei = tissue.masks().nuclei
    counts = []
    for labels in (nuclei.data, nuclei.data[::-1]):
        outlines = trace_outlines(replace(nuclei, data=labels))
        outlines.map(str).rename("geometry").to_csv(tmp_path / "a.csv")
        made = opened(tmp_path / "m.csv", masks=tmp_path / "a.csv")[0].assignment
        counts.append(made.cells.obs["total_counts"])
    assert np.corrcoef(*counts)[0, 1] > 0.9
