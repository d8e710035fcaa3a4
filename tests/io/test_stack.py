import os
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import psutil
import pytest
from dask.tokenize import tokenize
from hypothesis import given
from hypothesis import strategies as st
from io_folders import opened, plain, save
from numpy.testing import assert_array_equal

from napari_stx.io.formats import tiff
from napari_stx.io.stack import Orientation
from napari_stx.model.errors import InputError

PIXELS = np.random.default_rng(0).integers(9999, size=(3, 37, 53), dtype=np.uint16)
WAYS = {
    "plain": {},
    "big-endian": {"byteorder": ">"},
    "strips": {"compression": "zlib", "rowsperstrip": 5, "predictor": True},
    "tiles": {"compression": "lzw", "tile": (16, 16)},
    "planar": {"photometric": "rgb", "planarconfig": "separate", "compression": "zlib"},
    "ome": {"ome": True, "metadata": {"axes": "ZYX"}},
}


def stack_of(path):
    (stack,) = opened(path, axes="Z")[0].images.tiles[0].stacks.values()
    return stack


@pytest.fixture(scope="module", params=WAYS)
def stack(request, tmp_path_factory):
    return stack_of(save(tmp_path_factory.mktemp("stack") / "a.tif", PIXELS, **WAYS[request.param]))


@given(st.tuples(st.slices(3), st.slices(37), st.slices(37)), st.tuples(*[st.booleans()] * 3))
def test_any_window_equals_numpy(stack, key, turn):
    expected = PIXELS.transpose(0, 2, 1) if turn[0] else PIXELS
    expected = expected[:, :: 1 - 2 * turn[1], :: 1 - 2 * turn[2]]
    assert_array_equal(
        replace(stack, orientation=Orientation(*turn))[key], expected[key], strict=True
    )


@pytest.mark.parametrize("way", WAYS)
def test_only_plain_pixels_are_mapped(way, tmp_path):
    stack = stack_of(save(tmp_path / "a.tif", PIXELS, **WAYS[way]))
    if way == "plain":
        assert_array_equal(stack.mapped(), PIXELS, strict=True)
        os.truncate(tmp_path / "a.tif", PIXELS.nbytes // 2)
        changes = {"projection": "max"}, {"orientation": Orientation(flip_rows=True)}
        whole = stack_of(save(tmp_path / "b.tif", PIXELS))
        assert all(replace(whole, **change).mapped() is None for change in changes)
    assert stack.mapped() is None


def test_a_stack_is_small_and_leaves_no_file_open(stack):
    copy = pickle.loads(pickle.dumps(stack))
    assert len(pickle.dumps(stack)) < 1000
    assert tokenize(copy) == tokenize(stack)
    assert_array_equal(copy[1, ..., 5], PIXELS[1, ..., 5])
    assert_array_equal(copy[-1, 2:], PIXELS[-1, 2:])
    assert stack.planes[0].source.path not in [file.path for file in psutil.Process().open_files()]


def test_windows_side_by_side_decode_a_strip_once_and_a_new_file_anew(tmp_path, monkeypatch):
    decode, strips = tiff._decode, []
    monkeypatch.setattr(tiff, "_decode", lambda *of: strips.append(of[2]) or decode(*of))
    for pixels in (PIXELS, PIXELS // 99):
        stack = stack_of(save(tmp_path / "a.tif", pixels, **WAYS["strips"]))
        strips.clear()
        for columns in (slice(0, 30), slice(20, 53)):
            assert_array_equal(stack[2, 15:25, columns], pixels[2, 15:25, columns])
        assert strips == [3, 4]


def test_a_file_replaced_between_reads_gives_no_mixture_of_old_and_new(tmp_path):
    stack = stack_of(save(tmp_path / "a.tif", PIXELS, **WAYS["strips"]))
    stack[2, 15:25, :30]
    save(tmp_path / "a.tif", PIXELS // 99, **WAYS["strips"])
    assert_array_equal(stack[:], PIXELS // 99)


def test_the_token_follows_the_file_and_the_frames(tmp_path):
    path = save(tmp_path / "a.tif", PIXELS)
    before = stack_of(path)
    assert tokenize(stack_of(path)) == tokenize(before)
    os.utime(path, (1, 1))
    others = [stack_of(path), replace(before, planes=before.planes[::-1])]
    assert len(set(map(tokenize, [before, *others, replace(before, projection="max")]))) == 4


def test_damage_that_shows_only_in_the_pixels_names_the_file(tmp_path):
    path = save(tmp_path / "a.tif", PIXELS, compression="zlib")
    content = bytearray(path.read_bytes())
    content[1000:2000] = bytes(1000)
    path.write_bytes(content)
    stack = stack_of(path)
    assert_array_equal(stack[2], PIXELS[2])
    with pytest.raises(InputError, match=r'a\.tif is truncated or damaged.*--exclude "a\.tif"'):
        stack[0]


def test_opening_tiffs_imports_nothing_heavy(tmp_path):
    heavy = {"anndata", "scipy", "zarr", "shapely", "dask.array", "nd2", "h5py"}
    code = (
        "import sys; from napari_stx.io.open import open_data; open_data(sys.argv[1]);"
        f"print(sorted({heavy} & set(sys.modules)))"
    )
    run = [sys.executable, "-c", code, str(plain(tmp_path))]
    assert subprocess.run(run, capture_output=True, text=True, check=True).stdout.strip() == "[]"
