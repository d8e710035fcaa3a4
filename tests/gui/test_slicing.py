"""Lazy images on a real viewer, with napari's slicing on the GUI thread and off it."""

import threading

import numpy as np
import pytest
from napari.settings import get_settings

from napari_stx.gui.layers.pictures import Picture
from napari_stx.gui.layers.pyramid import Pyramid


@pytest.fixture(params=[False, True], ids=["sync", "async"])
def slicing(request, user):
    get_settings().experimental.async_ = request.param
    yield
    user.scene.pictures.show("test", [])
    user.wait()
    get_settings().experimental.async_ = False


def test_raw_images_are_shown(user, raw, slicing):
    user.open(raw)
    stain = user.viewer.layers["DAPI (nuclei)"]
    pixels = np.asarray(stain.data[0] if stain.multiscale else stain.data)
    y, x = stain.data_to_world(np.unravel_index(pixels.argmax(), pixels.shape))
    assert user.colour_at(y, x).min() > 0.4
    assert stain.as_layer_data_tuple()[2] == "image"


def test_a_slow_slide_holds_up_neither_the_window_nor_other_layers(user, project, slicing):
    disk, readers = threading.Event(), set()

    def read(frame, level, rows, columns):
        readers.add(threading.current_thread().name.partition("_")[0])
        disk.wait(60)
        return np.ones((1, rows.stop - rows.start, columns.stop - columns.start))

    levels = Pyramid(read, (1, 1, 2**14, 2**14), deepest=3).levels(False, False)
    options = {"data": levels, "multiscale": True, "scale": (0.01, 0.01), "colormap": "red"}
    options |= {"contrast_limits": (0, 1)}
    try:
        user.scene.pictures.show("test", [Picture("Slide", "image", "marks", options)])
        user.scene.molecules.choose(["Gene01"])
        user.until(lambda: readers and all(one.loaded for one in user.viewer.layers if one.visible))
        assert readers == {"napari-stx"} and not user.dock.is_idle
    finally:
        disk.set()
    np.testing.assert_allclose(user.colour_at(25, 25), (1, 0, 0), atol=0.02)
    assert readers == {"napari-stx"}
    # Any other reader of the layer's data gets the true pixels, even where none were fetched.
    assert user.viewer.layers["Slide"].data[0][-9:, -9:].all()
