import numpy as np

from napari_stx.model.array_cache import ArrayCache


def test_the_array_used_longest_ago_goes_first_and_the_last_stays_whatever_its_size():
    cache = ArrayCache(20)
    cache.put("a", np.zeros(1)), cache.put("b", np.zeros(1)), cache.get("a")
    cache.put("c", np.zeros(1))
    assert [key for key in "abc" if cache.get(key) is not None] == ["a", "c"]
    cache.put("d", np.zeros(9))
    assert [key for key in "abcd" if cache.get(key) is not None] == ["d"]
