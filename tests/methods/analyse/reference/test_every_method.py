"""What all methods with a reference, and all deconvolutions, have in common."""

import numpy as np
import pandas as pd
import pytest
from reference_pairs import simulated

from napari_stx.methods.registry import methods_of
from napari_stx.model.errors import Cancelled, InputError
from napari_stx.model.results import CellValues, flatten
from napari_stx.model.work import Work

METHODS = [
    one
    for one in methods_of("analyse")
    if one.function.__module__.split(".")[3] in ("reference", "deconvolution")
    and not one.install_hint
]
pytestmark = [
    pytest.mark.parametrize("one", METHODS, ids=lambda one: one.name),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]


def run(one, cells, reference, work=None):
    with (work or Work()).active():
        return one.function(*(cells, reference)[: len(one.inputs)])


def test_it_repeats_itself_and_alters_nothing(one):
    cells, reference = simulated(120)
    counts, theirs = cells.X.toarray(), reference.X.toarray()
    first = flatten("", run(one, cells, reference))
    np.testing.assert_array_equal(cells.X.toarray(), counts)
    np.testing.assert_array_equal(reference.X.toarray(), theirs)
    cells.X, reference.X = counts.astype(np.float32), theirs.astype(np.float32)
    for name, result in flatten("", run(one, cells, reference)).items():
        pd.testing.assert_frame_equal(result.table, first[name].table, check_exact=True)
    np.testing.assert_array_equal(cells.X, counts)
    np.testing.assert_array_equal(reference.X, theirs)


@pytest.mark.parametrize("case", ["one cell", "all alike", "some empty", "tiny reference"])
def test_awkward_input(one, case):
    cells, reference = simulated(120)
    counts = cells.X.toarray()
    if case == "one cell":
        cells = cells[:1]
    elif case == "all alike":
        cells.X = np.ones_like(counts)
    elif case == "some empty":
        cells.X = counts * (np.arange(len(counts)) % 3 > 0)[:, None]
        cells.obs["sample"] = np.arange(len(counts)) == 1
    else:
        reference = reference[:6]
    if (one.name, case) == ("stdeconvolve", "one cell"):
        with pytest.raises(InputError, match="two or more spots"):
            run(one, cells, reference)
        return
    result = run(one, cells, reference, Work(accepted=["rare_types"]))
    assert result.table[np.ravel(cells.X.sum(axis=1)) > 0].notna().all(axis=None)
    for part in flatten("", result).values():
        assert not isinstance(part, CellValues) or part.table.index.equals(cells.obs_names)


def test_cells_without_counts_are_refused(one):
    cells, reference = simulated(120)
    cells.X = np.zeros(cells.shape)
    with pytest.raises(InputError, match="no counts"):
        run(one, cells, reference)


def test_it_can_be_cancelled_midway(one):
    work = Work(on_progress=lambda label, done, total: done and work.cancel.set())
    with pytest.raises(Cancelled):
        run(one, *simulated(120), work)


def test_the_overlap_is_reported_and_labels_can_be_named(one):
    if "reference" not in one.inputs:
        return
    cells, reference = simulated(120)
    reference = reference[:, 2:].copy()
    reference.var_names = reference.var_names.str.swapcase()
    result = one.function(cells, reference, label_key="Cell Type")
    assert "; the reference has 38 of the panel's 40 genes" in result.describe()
    assert ("accuracy" in result.extras) == ("; withheld genes are predicted" in result.describe())
    overlap = result.extras["overlap"]
    assert overlap.roles.genes == ("gene",)
    assert overlap.label == "The reference has 38 of the panel's 40 genes"
    assert list(overlap.table.query("~in_reference")["gene"]) == list(cells.var_names[:2])
    with pytest.raises(InputError, match="no column 'kind'"):
        one.function(cells, reference, label_key="kind")
    with pytest.raises(InputError, match="read_reference"):
        one.function(cells, "reference.h5ad")
