"""What the readers of other tools' folders share."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from napari_stx.io import folder
from napari_stx.io.vendors.cells import Cells, link
from napari_stx.model.dataset import Dataset
from napari_stx.model.errors import InputError
from napari_stx.model.raster import Raster

if TYPE_CHECKING:
    from napari_stx.io.stack import Stack

TABLE = r"\.(parquet|csv\.gz|csv)"


@dataclass
class Folder:
    """A folder's files, and a record of those that were used."""

    root: Path
    names: Sequence[str]
    used: list[Path] = field(default_factory=list)

    def all(self, pattern: str) -> list[str]:
        """The files whose whole path fits a regular expression, in any case."""
        return [name for name in self.names if re.fullmatch(pattern, name, re.I)]

    def take(self, *patterns: str) -> Path | None:
        """The file that fits the earliest pattern; Parquet before text."""
        for pattern in patterns:
            found = folder.shallowest(self.all(pattern))
            if len({folder.stem(name) for name in found}) > 1:
                raise InputError(
                    f"{self.root} holds both {found[0]} and {found[-1]}: open one sample's folder, "
                    "or leave the other out with --exclude."
                )
            if found:
                return self.use(min(found, key=lambda name: not name.endswith(".parquet")))
        return None

    def use(self, name: str) -> Path:
        """A file's path, noting that it is read."""
        self.used.append(self.root / name)
        return self.root / name


def lazy_image(stack: Stack) -> Any:
    """A stack as a dask array; (y, x) if it has one plane."""
    import dask.array as da
    from dask.tokenize import tokenize

    meta: Any = np.empty((0, 0, 0), stack.dtype)
    name = f"image-{tokenize(stack)}"
    data = da.from_array(stack, (-1, 2048, 2048), name=name, meta=meta, fancy=False)
    return data[0] if len(stack) == 1 else data


def first_stack(paths: Sequence[Path]) -> Stack:
    """The brightest value over the planes of each file's first channel."""
    from napari_stx.io.formats import read_headers
    from napari_stx.io.raw.parts import split
    from napari_stx.io.stack import Stack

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
