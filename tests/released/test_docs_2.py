"""Programs that follow the second release's docs go on working. ``docs-2.md`` never changes."""

import re
from pathlib import Path

import napari_stx as stx
from napari_stx.methods import registry

TEXT = (Path(__file__).parent / "docs-2.md").read_text()
PAGES = dict(re.findall(r"^## (\S+)\n(.*?)(?=^## |\Z)", TEXT, re.S | re.M))


def blocks(page):
    return re.findall(r"```\w+\n(.*?)```", PAGES[page], re.S)


def test_methods_are_called_on_arrays_and_tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks("python.md")), names := {})
    assert names["counts"].n_obs == names["labels"].max() > 0
    assert len(names["molecules"]) and len(names["signals"].table)


def test_a_method_of_ones_own_is_applied(small_project):
    exec(blocks("own-method.md")[0], names := {"__name__": "my_lab"})
    try:
        result = small_project.apply(names["type_depth"], quantile=0.75)
    finally:
        del registry._METHODS["type_depth"]
    assert len(result.table) == small_project.cells.n_obs and "half" in result.describe()


def test_a_recipe_lists_samples(tmp_path):
    (tmp_path / "recipe.yaml").write_text(*blocks("scripting.md"))
    first, second = stx.Recipe.load(tmp_path / "recipe.yaml").samples
    assert first.columns == {"condition": "control"} and second.open == {"exclude": ["tile=3"]}
