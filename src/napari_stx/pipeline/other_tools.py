"""What a project exports for particular programs: scanpy's pictures, and Xenium's files."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from napari_stx.io.export import Writer, backdrops, hdf5_key, xenium
from napari_stx.io.export.backdrops import Backdrop, Box
from napari_stx.io.stack import Stack
from napari_stx.model.errors import InputError
from napari_stx.model.molecule_table import MoleculeTable
from napari_stx.model.pieces import SLIDES, slides_of
from napari_stx.model.raster import Raster
from napari_stx.model.results import CellValues, Result
from napari_stx.model.work import warn
from napari_stx.pipeline.contents import Contents, sample_of

if TYPE_CHECKING:
    from anndata import AnnData

_PICTURES = ("picture", "nuclear_stain", "cell_stain")
_MOST_PIXELS = 2**31  # of all planes, that are read for a picture: about a minute of stitching


@dataclass(frozen=True)
class Backdrops:
    """The tissue behind the cells of each slide. That of a study's sample is made only once."""

    contents: Contents
    made: dict[Any, Backdrop]

    def __call__(self, slide: str, xy: np.ndarray, box: Box, diameter: float) -> Backdrop:
        own = self.contents
        if samples := own.joined():
            sample, _, slide = slide.partition("/")
            own = samples[sample]
        key = own.store.folder, slide, *np.ravel(box)
        if key not in self.made:
            self.made[key] = _backdrop(own, slide, xy, box, diameter)
        return self.made[key]


def _backdrop(contents: Contents, slide: str, xy: np.ndarray, box: Box, size: float) -> Backdrop:
    """The first that there is of a picture, a stain, the molecules' density and the cells."""
    try:
        for image in _images(contents, slide):
            part = backdrops.level_under(image, box)
            if 0 < backdrops.pixels_held(part) * _planes(contents, part) <= _MOST_PIXELS:
                return backdrops.of_image(part)
    except (InputError, OSError) as error:
        warn(f"cells.h5ad has no image of the tissue, which could not be read: {error}")
    if (calls := contents.edited("molecules", lazily=True)) is None:
        return backdrops.of_cells(xy, box, size)
    if slide and "sample" in calls:
        calls = calls.where(lambda part: part["sample"] == slide, ["sample"])
    return backdrops.of_molecules(calls.passing(), box, size)


def _planes(contents: Contents, image: Raster) -> int:
    """How many are read for an image, which may be a projection of raw stacks."""
    raw = contents.latest("images")
    stacks = [stack for tile in raw.tiles[:1] for stack in tile.stacks.values()] if raw else []
    own = len(image.data) if image.data.ndim == 3 and not image.rgb else 1
    return max([own, *(len(one.planes) for one in stacks if isinstance(one, Stack))])


def _images(contents: Contents, slide: str) -> Iterator[Raster]:
    if not contents.is_archived():
        yield from filter(None, map(contents.latest, _PICTURES))
    # An .h5ad may have come with a picture for each of its samples.
    cells = contents.latest("cells")
    with suppress(LookupError, TypeError, AttributeError, ValueError):
        libraries = cells.uns["spatial"]
        (library,) = [libraries[hdf5_key(slide)]] if len(libraries) > 1 else libraries.values()
        size = next(iter({"hires"} & library["images"].keys()), "lowres")
        pixels, scale = np.asarray(library["images"][size]), contents.scale_um or 1.0
        step = scale / float(library["scalefactors"][f"tissue_{size}_scalef"])
        if not library.get("metadata", {}).get("drawn"):
            yield Raster(pixels, step, rgb=pixels.ndim == 3)


def group_columns(cells: AnnData, results: Mapping[str, Result]) -> list[str]:
    """The columns of ``obs`` with our labels: clusters, types, domains, regions and pieces."""
    names = [name for name, one in results.items() if isinstance(one, CellValues)]
    names += ["region"] + ["sample"] * (SLIDES in cells.uns)
    return list(cells.obs.filter(dict.fromkeys(names)).select_dtypes("category"))


def with_study(cells: AnnData, joined: AnnData, sample: str) -> AnnData:
    """A sample's cells, with the columns that the study's analyses gave them and all categories."""
    from anndata import AnnData

    rows = joined.obs[sample_of(pd.DataFrame({"sample": slides_of(joined)})) == sample]
    rows = rows.set_index("sample_cell_id").drop(columns="cell_id").reindex(cells.obs["cell_id"])
    obs = cells.obs.copy()
    for name, values in rows.items():
        obs[name] = values.array
    return AnnData(cells.X, obs, cells.var, dict(cells.uns), obsm=dict(cells.obsm))


def xenium_files(
    contents: Contents,
    cells: AnnData,
    molecules: MoleculeTable | None,
    outlines: pd.Series | None,
    groups: Collection[str],
) -> dict[str, Writer]:
    """Cell groups and the segmentation, if the data is one Xenium run's."""
    opened = contents.store.records["open"]
    has_ids = molecules is not None and xenium.TRANSCRIPT_ID in molecules
    if opened.is_study or not (has_ids or opened.summary.startswith("Xenium:")):
        return {}
    if "assign" in contents.coherent() or opened.parameters.get("masks"):
        names = xenium.ranger_name(cells.obs["cell_id"])
    else:  # The vendor's, among which a cell that the user drew is unknown.
        known = cells.obs_names.isin(contents.get("open", "cells").obs_names)
        names = cells.obs_names.to_series().where(known)
    writers = xenium.group_files({name: cells.obs[name] for name in groups}, names)
    if molecules is None or outlines is None or "cell_id" not in molecules:
        return writers
    if not has_ids and not contents.is_archived():  # an earlier release did not keep them
        with suppress(InputError, KeyError):
            calls: Any = contents.dataset().molecules
            ids = pd.Series(calls[xenium.TRANSCRIPT_ID].to_numpy(), calls["molecule_id"])
            found = ids.loc[molecules.to_frame(["molecule_id"])["molecule_id"]].to_numpy()
            molecules = molecules.map(lambda part: {xenium.TRANSCRIPT_ID: found[part.index]}, [])
            has_ids = True
    if not has_ids:
        warn("Xenium Ranger gets no files, as the transcripts' ids are unknown: relink the data.")
        return writers
    return writers | xenium.ranger_files(molecules, outlines)
