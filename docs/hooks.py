"""MkDocs hooks: the pages that are made from the README, the changelog and the code."""

import inspect
import re
from pathlib import Path

from mkdocs.structure.files import File

import napari_stx
from napari_stx.methods.registry import all_methods
from napari_stx.report.reference import reference_page

ROOT = Path(__file__).parents[1]
COPIES = {"index.md": "README.md", "changelog.md": "CHANGELOG.md", "licence.md": "LICENSE"}


def on_files(files, config):
    """Add the files at the repository's root as pages, with their links turned to the site's."""
    for page, source in COPIES.items():
        text = (ROOT / source).read_text("utf-8").replace("](docs/", "](")
        for other_page, other_source in COPIES.items():
            text = text.replace(f"]({other_source})", f"]({other_page})")
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown, **_):
    """Replace each ``<!-- generated: NAME -->`` and the note after it with that reference."""
    sections = {"methods": methods_reference, "api": api_reference}
    return re.sub(r"<!-- generated: (\w+) -->.*", lambda m: sections[m[1]](), markdown, flags=re.S)


def methods_reference():
    """The registry's page from its first section on, since docs/methods.md has the title."""
    page = reference_page()
    return page[page.index("\n## ") :]


def api_reference():
    """A mkdocstrings entry for each public name, with the methods by stage."""
    stages = {method.name: method.stage for method in all_methods()}
    groups = {"Functions": [], "Types": []} | {f"Methods: {stage}": [] for stage in stages.values()}
    for name in napari_stx.__all__:
        value = getattr(napari_stx, name)
        if name in stages:
            groups[f"Methods: {stages[name]}"].append(name)
        elif not inspect.ismodule(value):
            groups["Functions" if inspect.isfunction(value) else "Types"].append(name)
    groups["Simulation"] = [f"simulate.{name}" for name in napari_stx.simulate.__all__]
    return "\n\n".join(
        "\n\n".join([f"## {title}", *(f"::: napari_stx.{name}" for name in names)])
        for title, names in groups.items()
    )
