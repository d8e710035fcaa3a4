import cv2
import numpy as np
import pytest
from io_folders import opened, plain, save, write

from napari_stx.model.errors import InputError


def origins(folder, **keywords):
    images = opened(folder, **keywords)[0].images
    return [tile.origin for tile in images.tiles], images.placement


@pytest.mark.parametrize(
    "text",
    [
        "tile,x_um,y_um\n1,100,-20\n2,104.5,-20\n3,100,-16.5\n",
        "Stage list\n\nY (µm);X (µm);FOV\n-16,5;100;Pos3\n-20;100;Pos1\n-20;104,5;Pos2\n;;\n",
        "100,-20\n104.5,-20\n100,-16.5\n",
        "0\t100\t-20\n1\t104.5\t-20\n2\t100\t-16.5\n",
        "fov,x_mm,y_mm\n0,0.1,0\n1,0.1045,0\n2,0.1,0.0035\n",
        "tile,x,y\n3.0,100,-16.5\n1.0,100,-20\n2.0,104.5,-20\n",
        "x_px,y_px\n0,0\n9,0\n0,7\n",
    ],
)
def test_a_table_of_positions_is_found(tmp_path, text):
    write(plain(tmp_path, tiles=3, rounds=1) / "positions.csv", text)
    assert origins(tmp_path, pixel_size_um=0.5) == ([(0, 0), (0, 9), (7, 0)], "stage")


@pytest.mark.parametrize(
    ("text", "pixel", "message"),
    [
        ("tile,x,y\n1,0,0\n", 1, "do not match the 2 tiles"),
        ("tile,x,y\n1,0,0\n2,n/a,0\n", 1, "Row 3 .* 'n/a'"),
        ("tile,x,y\n1,0,0\n2,5,0\n", None, "add --pixel-size"),
        ("tile,x,y\n1,0,0\n2,0.009,0\n", 1, "on top of each other.*x_mm"),
        ("tile,x,y\n", 1, "do not match"),
    ],
)
def test_faulty_positions_are_refused(tmp_path, text, pixel, message):
    write(plain(tmp_path, tiles=2, rounds=1) / "positions.csv", text)
    with pytest.raises(InputError, match=message):
        opened(tmp_path, pixel_size_um=pixel)


def test_grids_and_unknown_places(tmp_path):
    plain(tmp_path, tiles=4, rounds=1)
    assert origins(tmp_path, grid="2x2 snake", overlap=0.5)[0] == [(0, 0), (0, 5), (4, 5), (4, 0)]
    assert origins(tmp_path, grid="2x2 columns", overlap=0)[0] == [(0, 0), (8, 0), (0, 10), (8, 10)]
    assert origins(tmp_path) == ([(0, 0), (0, 13), (10, 0), (10, 13)], "unknown")
    with pytest.raises(InputError, match="does not fit the 4 tiles"):
        opened(tmp_path, grid="3x2")


@pytest.mark.parametrize("step", [70, 100, 160, 184, 200])
def test_the_overlap_of_a_grid_is_measured(tmp_path, step):
    rng = np.random.default_rng(0)
    tissue = cv2.GaussianBlur((rng.random((400, 400)) < 0.02) * 4000.0, (0, 0), 1.3) + 100
    for y, x in np.ndindex(2, 2):
        field = tissue[y * step :, x * step :][:200, :200]
        save(tmp_path / f"tile_X{x}_Y{y}.tif", rng.poisson(field))
    assert origins(tmp_path) == ([(0, 0), (step, 0), (0, step), (step, step)], "stage")
