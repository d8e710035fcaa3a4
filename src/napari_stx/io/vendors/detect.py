"""Telling which tool wrote a folder or file. Readers are imported only when they are needed."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path

from napari_stx.io import folder, text
from napari_stx.io.formats import format_of
from napari_stx.io.options import Options
from napari_stx.io.raw.names import role_of
from napari_stx.io.vendors import molecules
from napari_stx.model.dataset import Dataset
from napari_stx.model.errors import InputError

_VENDORS = {
    "xenium.read": r"experiment\.xenium|cell_feature_matrix\.h5|nucleus_boundaries\.[pc].*",
    "merscope.read": r"[^/]*(detected_transcripts|cell_by_gene)[^/]*\.(csv|csv\.gz|parquet)",
    "cosmx.read": r"[^/]*(tx|exprMat)_file\.(csv|csv\.gz|parquet)",
    "spots.read_visium": r"spatial/tissue_positions(_list)?\.(csv|txt|parquet)",
}
LABELS = re.compile(r"(.*[\W_])?(masks?|labels?|segmentation)([\W_].*)?\.(tiff?|png|npz|npy)", re.I)
_PLANE = re.compile(r"(?<![a-z])z\d+", re.I)


def _reader(name: str) -> Callable[..., Dataset]:
    module, function = name.split(".")
    return getattr(import_module(f"{__package__}.{module}"), function)


def open_file(path: Path, options: Options) -> Dataset:
    """An .h5ad file, or a table of molecules."""
    if path.suffix.lower() == ".h5ad" or path.is_dir():
        return _reader("spots.read_anndata")(path, options)
    return _reader("plain.read")(path, options)


def open_folder(root: Path, names: Sequence[str], options: Options) -> Dataset | None:
    """Another tool's output, or None if the folder is something else, such as raw images."""
    tables = [name for name in names if not format_of(name)]
    vendor = next(
        (key for key, mark in _VENDORS.items() if any(re.fullmatch(mark, n, re.I) for n in tables)),
        None,
    )
    # Beside raw images, a table of molecules is an earlier result.
    raw = "export.json" not in names
    images = set(filter(_may_be_raw, filter(format_of, names))) if raw and not vendor else set()
    if images and (options.channels or options.codebook or not any(map(folder.is_table, tables))):
        return None
    if images.difference(*stain_files(names).values()):
        return None
    from napari_stx.io.vendors.parts import Folder

    files = Folder(root, names)
    if vendor:
        return _reader(vendor)(files, options)
    given = molecules.named_columns(options)
    headers = {name: _header(root / name, given) for name in tables[:200] if folder.is_table(name)}
    found = folder.shallowest(
        n for n, cells in headers.items() if molecules.is_header(cells, given)
    )
    found = found if raw else [name for name in found if name == "molecules.csv"]
    if len(found) > 1:
        raise InputError(f"{root} has several tables, such as {found[0]} and {found[1]}: open one.")
    if found:
        return _reader("plain.read")(root / found[0], options, files)
    if not images and (path := files.take(r"[^/]*\.h5ad")):
        return open_file(path, options)
    places = [n for n, cells in headers.items() if {"x", "y"} <= set(molecules.columns_of(cells))]
    if len(places) == 1 and len(headers) > 1:
        counts = max(set(headers) - set(places), key=lambda name: (len(headers[name]), name))
        if len(headers[counts]) > 3 and not any(map(format_of, names)):
            return _reader("spots.read_counts")(root / counts, root / places[0], options)
    return None


def stain_files(names: Sequence[str]) -> dict[str, list[str]]:
    """The one image of each stain, or its planes. Several fields or rounds give none."""
    stems = {name: name.rpartition("/")[2] for name in names if format_of(name)}
    found = {
        key: [
            n for n, stem in stems.items() if role_of(stem) == role and not LABELS.fullmatch(stem)
        ]
        for key, role in (("nuclear_stain", "nuclei"), ("cell_stain", "cells"))
    }
    return {k: v for k, v in found.items() if len({_PLANE.sub("", name) for name in v}) == 1}


def _may_be_raw(name: str) -> bool:
    stem = name.rpartition("/")[2]
    shown = format_of(name) == "picture" and role_of(stem) != "signal"
    return not (shown or LABELS.fullmatch(stem))


def _header(path: Path, given: dict[str, str]) -> list[str]:
    try:
        return text.names_of(path, lambda cells: molecules.is_header(cells, given))
    except InputError:
        return []
