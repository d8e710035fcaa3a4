"""MkDocs hooks: the pages that are made from the README, the changelog and the code."""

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
    """A mkdocstrings entry for each public name: the methods by stage, after all else."""
    groups = {"Projects, types and functions": [], "Simulation": []}
    for method in all_methods():
        groups.setdefault(f"Methods: {method.stage}", []).append(method.name)
    methods = {name for names in groups.values() for name in names}
    groups["Simulation"] = [f"simulate.{name}" for name in napari_stx.simulate.__all__]
    groups["Projects, types and functions"] = [
        name for name in napari_stx.__all__ if name not in methods and name != "simulate"
    ]
    return "\n\n".join(
        "\n\n".join([f"## {title}", *(f"::: napari_stx.{name}" for name in names)])
        for title, names in groups.items()
    )
