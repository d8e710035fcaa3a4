"""The kinds of data that pass between steps, with one entry each.

A method asks for a kind by naming a positional argument after it. The entry says which stages give
it, and how it is stored, loaded, cut to a region and exported.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from napari_stx.io import export
from napari_stx.io.export import Writer
from napari_stx.io.ome_export import write_mask
from napari_stx.model.codebook import Codebook
from napari_stx.model.dataset import Dataset
from napari_stx.model.errors import InputError
from napari_stx.model.experiment import Experiment, Image, Region, Role
from napari_stx.model.molecule_table import MoleculeTable
from napari_stx.model.mosaic import bounds, mosaic
from napari_stx.model.raster import Masks, Raster
from napari_stx.pipeline import formats, result_kinds


class Origin(NamedTuple):
    """Where a step's output is loaded from."""

    step: str
    folder: Path
    dataset: Callable[[], Dataset]
    """Opens the user's data."""
    sibling: Callable[[str], Any]
    """Another output of the same step, within `region`."""
    region: Region | None


@dataclass(frozen=True)
class Kind:
    """One kind of data."""

    lacking: str = ""
    """Why a step that needs it is skipped if nothing gives it."""
    made_by: tuple[str, ...] = ()
    """The stages after open that give it."""
    moved_by: tuple[str, ...] = ()
    """The stages that give it anew if it was there before."""
    opened: Callable[[Dataset], Any] = lambda dataset: None
    """Finds it in the user's data."""
    save: Callable[[Path, Any, str], None] | None = None
    """Writes it into a step's folder, given the unit."""
    copied: bool = True
    """Whether the open step saves it too, so that the user's file is parsed only once."""
    file: str = ""
    """What it is saved as, if earlier releases did not save it."""
    load: Callable[[Origin], Any] | None = None
    kept: bool = True
    """Whether what is loaded stays in memory. If not, `load` itself cuts it to the region."""
    within: Callable[[Any, Region], Any] = lambda value, region: value
    export: Callable[[Any, str], Mapping[str, Writer]] | None = None
    """Its files in an export by name, given the unit."""
    corrected: bool = False
    """Whether the user's corrections change it."""
    made_of: tuple[str, ...] = ()
    """The kinds that it is made of when a method asks for it. Any one of them will do."""
    of_sample: bool = False
    """Whether a study's joined tables lack it, so that an analysis of it runs for each sample."""
    of_slide: bool = False
    """Whether its file describes one slide, and is dropped when a recipe is used on another."""
    read: Callable[[Path], Any] | None = None
    """Reads it from the file that the step's parameter of the same name gives."""

    @property
    def is_stored(self) -> bool:
        """Whether the project holds all of it, and so needs none of the user's files."""
        return bool(self.save) and self.copied

    def is_among(self, written: Container[str]) -> bool:
        """As `is_stored`, for a step that wrote these files."""
        return self.is_stored and (not self.file or self.file in written)


def _codebook(origin: Origin) -> Codebook | None:
    is_saved = (origin.folder / formats.CODEBOOK).exists()
    return formats.load_codebook(origin.folder) if is_saved else origin.dataset().codebook


def _images(origin: Origin) -> Experiment | None:
    images = origin.dataset().images
    if images is None or origin.step == "open":
        return images
    return formats.load_alignment(origin.folder, images)


def _images_within(images: Experiment, region: Region) -> Experiment:
    images = replace(images, region=region)
    if any(side.stop <= side.start for side in bounds(images)):
        raise InputError(
            f"The region {region} lies outside the images: choose one over the tissue, or lift it "
            "with --region all."
        )
    return images


def _with_role(role: Role, dataset: Dataset) -> Experiment | None:
    return dataset.images if dataset.images and dataset.images.with_role(role) else None


def tiles_lacking(images: Experiment, image: Image) -> float:
    """In how many tiles an image was not measured, with parts of tiles counted as such."""
    shares = [np.mean(t.unmeasured.get(image, image not in t.stacks)) for t in images.tiles]
    return float(np.sum(shares))


def _stain(name: str, role: Role) -> Kind:
    def load(origin: Origin) -> Raster:
        images = origin.sibling("images")
        if not (images and images.with_role(role)):
            return getattr(origin.dataset(), name).cropped(origin.region)
        # The earliest round is the least bleached, unless some tiles lack it or a part of it.
        return mosaic(images, min(images.with_role(role), key=partial(tiles_lacking, images)))

    return Kind(
        f"there is no {name.replace('_', ' ')}",
        moved_by=("register",),
        opened=lambda dataset: _with_role(role, dataset) or getattr(dataset, name),
        load=load,
        kept=False,
        of_sample=True,
    )


def _picture(dataset: Dataset) -> Raster | None:
    coloured = (one for one in dataset.pictures.values() if one.data.ndim == 3)
    return next((replace(one, rgb=True) for one in coloured), None)


def _imported(part: str, dataset: Dataset) -> Any:
    return getattr(dataset.assignment, part, None)


def _opened_molecules(dataset: Dataset) -> pd.DataFrame | MoleculeTable | None:
    assigned = _imported("molecules", dataset)
    return dataset.molecules if assigned is None else assigned


def _masks_within(masks: Masks, region: Region) -> Masks:
    # The margin leaves masks that were found in this region as they are.
    grown = np.add(region, np.multiply((-1, -1, 1, 1), 2 * masks.widest.pixel_um)).tolist()
    return Masks(*(raster and raster.cropped(grown) for raster in vars(masks).values()))


def _mask_files(masks: Masks, unit: str) -> dict[str, Writer]:
    return {
        f"{part}.ome.tif": partial(write_mask, raster, unit=unit)
        for part, raster in vars(masks).items()
        if raster
    }


def _outlines(name: str, **options: Any) -> Kind:
    return Kind(
        opened=partial(_imported, name),
        save=lambda folder, shapes, unit: formats.save_outlines(folder / f"{name}.parquet", shapes),
        load=lambda origin: formats.load_outlines(origin.folder / f"{name}.parquet"),
        **options,
    )


def _file(reader: str, **options: Any) -> Kind:
    """Its reader is named, not imported, as few steps need it."""
    return Kind(read=lambda path: resolve_name(reader)(path), **options)


KINDS: dict[str, Kind] = {
    "images": Kind(
        "there are no raw images",
        moved_by=("register",),
        opened=attrgetter("images"),
        save=lambda folder, images, unit: formats.save_alignment(folder, images),
        copied=False,
        load=_images,
        within=_images_within,
        of_sample=True,
    ),
    "signal": Kind("there are no images of spots", opened=partial(_with_role, "signal")),
    "nuclear_stain": _stain("nuclear_stain", "nuclei"),
    "cell_stain": _stain("cell_stain", "cells"),
    "stains": Kind(
        "there are no images", made_of=("images", "nuclear_stain", "cell_stain"), of_sample=True
    ),
    "picture": Kind(
        "there is no colour picture of the tissue",
        opened=_picture,
        load=lambda origin: _picture(origin.dataset()),
        within=Raster.cropped,
        of_sample=True,
    ),
    "codebook": Kind(
        "there is no codebook",
        opened=attrgetter("codebook"),
        save=lambda folder, codebook, unit: formats.save_codebook(folder, codebook),
        file=formats.CODEBOOK,
        load=_codebook,
        of_sample=True,
    ),
    "barcodes": Kind(
        opened=lambda data: data.codebook if data.codebook and data.codebook.is_barcoded else None
    ),
    "molecules": Kind(
        "there are no molecules",
        made_by=("decode", "assign"),
        opened=_opened_molecules,
        save=lambda folder, molecules, unit: formats.save_molecules(folder, molecules),
        load=lambda origin: formats.load_molecules(origin.folder),
        within=MoleculeTable.within,
        export=lambda calls, unit: {"molecules.csv": partial(export.write_molecules, calls)},
        corrected=True,
    ),
    "cells": Kind(
        "there are no cells",
        made_by=("assign",),
        opened=partial(_imported, "cells"),
        save=lambda folder, cells, unit: export.write_h5ad(cells, folder / "cells.h5ad"),
        load=lambda origin: formats.load_cells(origin.folder / "cells.h5ad"),
        export=lambda cells, unit: {"cells.h5ad": partial(export.write_h5ad, cells)},
        corrected=True,
    ),
    "masks": Kind(
        "there are no nuclei or cell masks",
        made_by=("segment", "assign"),
        opened=lambda dataset: dataset.masks or _imported("masks", dataset),
        save=formats.save_masks,
        load=lambda origin: formats.load_masks(origin.folder),
        within=_masks_within,
        export=_mask_files,
        corrected=True,
        of_sample=True,
    ),
    "outlines": _outlines(
        "outlines",
        lacking="there are no cell outlines",
        made_by=("assign",),
        export=lambda shapes, unit: {"cells.geojson": partial(export.write_geojson, shapes)},
        corrected=True,
    ),
    "nucleus_outlines": _outlines(
        "nucleus_outlines", lacking="there are no nuclei or cell masks", made_of=("masks",)
    ),
    "regions": Kind("there are no cells", made_of=("cells",)),
    "assignments": Kind("there are no cells", made_of=("cells",), of_sample=True),
    "results": Kind(
        opened=lambda dataset: dict(_imported("extras", dataset) or {}) or None,
        save=result_kinds.save,
        load=lambda origin: result_kinds.load(origin.folder),
        export=result_kinds.files,
    ),
    "reference": _file("napari_stx.io.reference:read_reference"),
    "signatures": _file("napari_stx.io.reference:read_signatures"),
    "marker_table": _file("napari_stx.io.markers:read_markers"),
    "gene_sets": _file("napari_stx.io.gene_sets:read_gene_sets"),
    "pairs": _file("napari_stx.io.pairs:read_pairs"),
    "organelle_mask": _file("napari_stx.io.organelles:read_organelle", of_sample=True),
    "landmarks": _file("napari_stx.io.landmarks:read_landmarks", of_slide=True),
    "matrix": _file("napari_stx.io.landmarks:read_matrix", of_sample=True, of_slide=True),
    "image": _file("napari_stx.io.later_image:read_image", of_sample=True),
    "sample_sheet": _file("napari_stx.io.samples:read_sample_sheet", of_slide=True),
}
