import numpy as np
import pytest

from napari_stx.numerics.windows import (
    central_window,
    even_windows,
    points_by_window,
    windows,
    with_halo,
)

SHAPE = (3, 70, 101)


@pytest.mark.parametrize("cut", [windows, even_windows])
def test_each_position_belongs_to_one_chunk(cut):
    y, x = np.mgrid[-0.5:69.5:0.25, -0.5:100.5:0.25]
    assert (sum(with_halo(core, 5, SHAPE).holds(y, x) for core in cut(SHAPE, 32)) == 1).all()


@pytest.mark.parametrize("align", [1, 8])
def test_a_window_holds_its_core_and_as_much_halo_as_the_image_has(align):
    image = np.arange(70 * 101).reshape(70, 101)
    for core in windows(SHAPE, 32):
        chunk = with_halo(core, 5, SHAPE, align)
        assert np.array_equal(image[chunk.window][chunk.inner], image[core])
        for inner, outer, length in zip(core, chunk.window, image.shape, strict=True):
            assert 0 <= outer.start <= max(inner.start - 5, 0)
            assert min(inner.stop + 5, length) <= outer.stop <= length
            assert outer.start % align == 0


def test_aligned_windows_leave_out_the_remainder():
    parts = even_windows(SHAPE, 40, align=4)
    assert all(side.start % 4 == side.stop % 4 == 0 for part in parts for side in part)
    assert [side.stop for side in parts[-1]] == [68, 100]


def test_the_central_window_stays_within_the_image():
    assert central_window(SHAPE, 80) == (slice(0, 70), slice(10, 90))


def test_points_go_to_every_window_within_the_halo():
    found = list(points_by_window(np.array([[5.0, 5], [5, 33]]), SHAPE, 32, 2))
    assert [(x.start, rows.tolist()) for (_, x), rows in found] == [(0, [0, 1]), (32, [1])]
