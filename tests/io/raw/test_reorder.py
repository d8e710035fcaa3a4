import numpy as np
import pytest

import napari_stx as stx
from napari_stx.model.code_order import OrderText
from napari_stx.model.errors import InputError


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    return stx.simulate.experiment(64).write(tmp_path_factory.mktemp("raw"))


def test_the_lists_give_the_images_in_the_codebooks_order(raw):
    written = stx.open_data(raw).codebook.codes
    with stx.Work().active() as work:
        book = stx.open_data(raw, code_order="rounds=2,3,1,4; channels=C,A,G,T").codebook
    np.testing.assert_array_equal(book.codes[:, [1, 2, 0, 3]][:, :, [1, 0, 2, 3]], written)
    assert "read the rounds as 2, 3, 1, 4 and swap channels A and C" in work.checks[-1].message


@pytest.mark.parametrize(
    "text",
    [
        "A,C,G,T",
        "rounds=1,2,3",
        "rounds=1,1,2,3",
        "channels=A,C,G,U",
        "rounds=1,2,3,4;rounds=1,2,3,4",
        "swap=A,C",
        "swap=1/A",
        "swap=1/A,1/A",
        "swap=9/A,1/C",
    ],
)
def test_bad_text_is_refused(raw, text):
    with pytest.raises(InputError, match="code_order"):
        stx.open_data(raw, code_order=text)


def test_every_order_can_be_written_whatever_the_names():
    text, rng = OrderText(("1", "a/b", "#1"), ("Cy5, far", "x=1", "1")), np.random.default_rng(0)
    for order in [np.arange(9), *(rng.permutation(9) for _ in range(50))]:
        np.testing.assert_array_equal(text.read(text.write(order.reshape(3, 3))).ravel(), order)
