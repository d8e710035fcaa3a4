"""What the readers of other tools' folders share."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from scipy import sparse

from napari_stx.io.columns import named_columns, sample_columns
from napari_stx.io.formats import read_headers
from napari_stx.io.options import Options
from napari_stx.io.raw.series import split
from napari_stx.io.stack import Stack
from napari_stx.io.vendors.cells import Cells, link
from napari_stx.io.vendors.tissues import sample_names, tissue_columns
from napari_stx.model.cells import PROTEIN
from napari_stx.model.dataset import Dataset
from napari_stx.model.errors import InputError
from napari_stx.model.molecule_table import MoleculeTable
from napari_stx.model.raster import Array, Raster
from napari_stx.model.results import counted
from napari_stx.model.work import record, stop


def first_stack(paths: Sequence[Path]) -> Stack:
    """The brightest value over the planes of each file's first channel."""
    planes = [plane for path in paths for plane in split(path.name, read_headers(path))[0].planes]
    if len({plane.source.shape for plane in planes}) > 1:
        raise InputError(f"{paths[0]} and its other planes differ in size: copy them again.")
    return Stack(tuple(planes), "max")


def is_nearly_square(step: np.ndarray) -> bool:
    """Whether `on_square_pixels` can take pixels of this height and width."""
    return bool(0 < step.max() < 1.1 * step.min())


def on_square_pixels(levels: Sequence[Array], step: np.ndarray, corner: np.ndarray) -> Raster:
    """A dask image and its pyramid, from the (y, x) size of its pixels and place of its corner.

    Rows are repeated or skipped where a difference in size has added up to half a pixel.
    """
    (down, across), evened = step, []
    for level in levels:
        height = level.shape[-2]
        centres = np.arange(max(round(height * down / across), 1)) + 0.5
        rows = (centres * across / down).astype(int).clip(max=height - 1)
        is_even = np.array_equal(rows, np.arange(height))
        evened.append(level if is_even else level[..., rows, :].rechunk(level.chunksize))
    top, left = np.add(corner, across / 2).tolist()
    return Raster(evened[0], float(across), origin_um=(top, left), coarser=tuple(evened[1:]))


def part_tissues(cells: Cells, options: Options) -> None:
    """Name the samples in a table of cells, as the user says or as `tissue_columns` finds them."""
    table, molecules = cells.table, cells.molecules
    if table is None or not len(table):
        return
    wanted = named_columns(options).get("sample")
    if wanted is None:
        counts = sparse.csr_matrix(np.ones((len(table), 1)))
        if cells.matrix is not None and cells.matrix.obs_names.is_unique:
            counts = cells.matrix.X[cells.matrix.obs_names.get_indexer(table.index)]
        known = "sample" if "sample" in table else None
        labels, xy = table.drop(columns=["x", "y"]), table[["x", "y"]].to_numpy(float)
        columns = tissue_columns(labels, xy, known, counts, options, only_overlaid=True)
    elif molecules is None or "sample" not in molecules:
        columns = sample_columns(map(str, table), wanted, "The table of cells")
    else:
        return  # Cells take the sample of their molecules.
    if columns == ["sample"]:
        return
    cells.table = table.rename(columns={"sample": "original_sample"})
    if not columns:
        return
    cells.table["sample"] = sample_names(table, columns)
    named = "+".join(columns)
    if table.index.has_duplicates:
        raise InputError(f"The tissues of each {named} share cell ids: open each by itself.")
    if molecules is not None and "sample" not in molecules:
        stop(
            "shared_coordinates",
            f"The cells of each {named} are a tissue, but the molecules are not told apart: name "
            "their column with --columns 'sample=NAME', or open each tissue by itself.",
        )


def record_full_image(pixel_um: float, corner_um: Sequence[float] = (0.0, 0.0)) -> None:
    """Keep the grid of the instrument's full image, which need not be there, for QuPath."""
    record(full_image={"pixel_um": float(pixel_um), "corner_um": [*map(float, corner_um)]})


def dataset(
    title: str, cells: Cells, files: Sequence[Path], unit: Literal["um", "px"], **images: Any
) -> Dataset:
    """The data, with a line that describes it. `images` are stains and pictures."""
    assignment, molecules = link(cells), cells.molecules
    held = []
    if molecules is not None:
        molecules = MoleculeTable.of(molecules).without("cell")
        genes = np.count_nonzero(molecules.count("gene"))
        held.append(f"{len(molecules):,} molecules of {genes:,} genes")
    if assignment:
        held.append(f"{assignment.cells.n_obs:,} cells")
        held += ["outlines"] * (assignment.outlines is not None)
        if proteins := sum(str(name).startswith(PROTEIN) for name in assignment.cells.obs):
            held.append(counted(proteins, "protein"))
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
