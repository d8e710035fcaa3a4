"""The public names: editors see each one, and its example runs."""

import doctest
import inspect
import subprocess
import sys

import pytest

import napari_stx
from napari_stx.methods import registry

NAMES = {name: getattr(napari_stx, name) for name in set(napari_stx.__all__) - {"gui"}}
NAMES |= {f"simulate.{n}": getattr(napari_stx.simulate, n) for n in napari_stx.simulate.__all__}
FUNCTIONS = sorted(name for name, value in NAMES.items() if inspect.isfunction(value))
CLASSES = sorted(name for name, value in NAMES.items() if inspect.isclass(value))


def test_every_method_is_in_the_stub():
    ours = {one.name for one in registry.all_methods() if registry._is_ours(one.function)}
    assert ours <= set(napari_stx.__all__)


def test_importing_the_package_imports_nothing_heavy():
    code = "import sys, napari_stx; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_listing_the_decoders_does_not_import_the_compiler():
    code = "import sys, napari_stx as stx; stx.matching_pursuit, stx.decode_pixels, stx.link_spots"
    code += "; sys.exit('numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_says_what_it_returns_and_has_an_example(name):
    text, returns = inspect.getdoc(NAMES[name]), NAMES[name].__annotations__["return"]
    assert "\nReturns\n---" in text or returns in (None, "None")
    assert "\nExamples\n---" in text


@pytest.mark.parametrize("name", [*FUNCTIONS, *CLASSES])
def test_its_example_runs(name, tmp_path, monkeypatch):
    list(registry.all_methods())
    monkeypatch.setattr(registry, "_METHODS", dict(registry._METHODS))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("linecache.cache", {})  # or doctest checks every source file each time
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for example in doctest.DocTestFinder().find(NAMES[name], name, globs={}):
        assert runner.run(example).failed == 0
