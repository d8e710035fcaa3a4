from typing import Annotated

import pytest
from pydantic import Field, PositiveFloat
from pydantic_core import to_jsonable_python

from napari_stx.gui.workflow.form import MethodForm
from napari_stx.methods.registry import REQUIRED, Method, all_methods
from napari_stx.model.parameters import (
    USUAL_LABELS,
    Advanced,
    DrawnPath,
    Gene,
    GraphName,
    Hint,
    Labels,
    ModelName,
    Names,
)
from napari_stx.pipeline.steps import OPEN


def form_of(qtbot, method, draw=None):
    form = MethodForm(method, lambda: None, draw)
    qtbot.addWidget(form)
    return form


def awkward(
    cells,
    reference=None,
    *,
    fine: float = 0.108,
    tiny: Annotated[float, Field(gt=0)] = 1e-4,
    many: int = 1_000_000,
    radius_um: PositiveFloat | None = None,
    gene: Gene = "",
    genes: Advanced[list[str] | None] = None,
    line: DrawnPath | None = None,
    markers: Names = ("ACTB", "007"),
    labels: Labels = USUAL_LABELS,
    graph: GraphName | None = None,
    model: ModelName = "",
    weights: Annotated[str, Hint.FILE] = "cpsam",
    renamed: Names | dict[str, str] = "",
):
    """Defaults that spin boxes would round, cap or turn into zero."""


@pytest.fixture
def method():
    return Method(awkward, "analyse")


def test_an_untouched_form_equals_the_signature(qtbot):
    for method in (OPEN, *all_methods()):
        form = form_of(qtbot, method)
        assert form.values() == {}, method.name
        form.advanced.setChecked(True)
        assert form.minimumSizeHint().width() < 370, method.name
        for name, parameter in method.parameters.items():
            if parameter.default is not REQUIRED:
                shown = form.fields[name].get()
                assert shown == to_jsonable_python(parameter.default), (method.name, name)


def test_values_come_back_exactly(qtbot, method):
    form = form_of(qtbot, method)
    values = {"fine": 0.1 + 0.2, "tiny": 3e-12, "many": 2**40, "radius_um": 1234.5678}
    values |= {"gene": "007", "genes": ["a, b", "1e3"], "line": [[1.5, 2.0], [3.0, 4.0]]}
    values |= {"reference": "/data/my reference.h5ad"}
    values |= {"markers": ["a", "b"], "labels": ["x; y"], "renamed": {"1": "T, naïve"}}
    form.set_values(values)
    assert form.values() == values
    form.set_values({})
    assert form.values() == {}


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        ("fine", "0,25", 0.25),
        ("fine", " .5", 0.5),
        ("fine", "1,000", "1,000"),
        ("many", "lots", "lots"),
        ("genes", "ACTB, 007", ["ACTB", "007"]),
        ("markers", "1e3, true", "1e3, true"),
        ("markers", "7", "7"),
        ("markers", '["a, b"]', ["a, b"]),
        ("renamed", "1=T", "1=T"),
        ("renamed", '{"1": "T"}', {"1": "T"}),
    ],
)
def test_typed_text_is_read_or_left_for_the_recipe_to_refuse(qtbot, method, name, typed, value):
    form = form_of(qtbot, method)
    form.fields[name].widget.value = typed
    assert form.values() == {name: value}


def test_auto_shows_what_was_measured_and_stays_auto(qtbot, method):
    form = form_of(qtbot, method)
    form.hint({"radius_um": 12.3456}, {Hint.GENE: ["ACTB", "GAPDH"]}, "um")
    assert form.fields["radius_um"].native.placeholderText() == "auto (12.3)"
    assert form.fields["gene"].native.count() == 2
    assert form.values() == {}


def test_hints_choose_the_field_and_what_it_offers(qtbot, method):
    form = form_of(qtbot, method)
    form.hint({}, {Hint.LABELS: ["leiden"], Hint.GRAPH: ["near"], Hint.MODEL: ["fit"]}, "um")
    assert form.values() == {} and form.fields["weights"].widget.choose_btn
    for name in ("labels", "graph", "model"):
        form.fields[name].native.setCurrentIndex(0)
    assert form.values() == {"labels": "leiden", "graph": "near", "model": "fit"}
