"""What the readers of other tools' folders share."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from napari_stx.io.formats import read_headers
from napari_stx.io.raw.series import split
from napari_stx.io.stack import Stack
from napari_stx.io.vendors.cells import Cells, link
from napari_stx.model.dataset import Dataset
from napari_stx.model.errors import InputError
from napari_stx.model.raster import Raster

TABLE = r"\.(parquet|csv\.gz|csv)"


def first_stack(paths: Sequence[Path]) -> Stack:
    """The brightest value over the planes of each file's first channel."""
    planes = [plane for path in paths for plane in split(path.name, read_headers(path))[0].planes]
    if len({plane.source.shape for plane in planes}) > 1:
        raise InputError(f"{paths[0]} and its other planes differ in size: copy them again.")
    return Stack(tuple(planes), "max")


def dataset(
    title: str, cells: Cells, files: Sequence[Path], unit: Literal["um", "px"], **images: Any
) -> Dataset:
    """The data, with a line that describes it. `images` are stains and pictures."""
    assignment, molecules = link(cells), cells.molecules
    held = []
    if molecules is not None:
        molecules = molecules.drop(columns="cell", errors="ignore")
        held.append(f"{len(molecules):,} molecules of {molecules['gene'].nunique():,} genes")
    if assignment:
        held.append(f"{assignment.cells.n_obs:,} cells")
        held += ["outlines"] * (assignment.outlines is not None)
    elif molecules is None:
        raise InputError(f"{files[0].parent} has no molecules and no placed cells: copy all of it.")
    stains = {"nuclear_stain": "nuclear stain", "cell_stain": "cell stain"}
    held += [name for key, name in stains.items() if isinstance(images.get(key), Raster)]
    held += ["lengths in unknown units"] * (unit == "px")
    return Dataset(
        f"{title}: {', '.join(held)}",
        tuple(dict.fromkeys(files)),
        unit,
        molecules=molecules,
        assignment=assignment,
        **images,
    )
