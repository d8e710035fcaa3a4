"""What a project holds, loaded when it is first asked for."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from graphlib import TopologicalSorter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from napari_stx.model.dataset import Dataset
from napari_stx.model.edits import Edit
from napari_stx.model.errors import InputError
from napari_stx.model.experiment import Experiment, Region
from napari_stx.model.mosaic import bounds, mosaic
from napari_stx.model.raster import Raster
from napari_stx.model.results import CellValues, Result
from napari_stx.model.work import current
from napari_stx.pipeline import formats, opening, samples
from napari_stx.pipeline.digests import digest
from napari_stx.pipeline.plan import STAINS
from napari_stx.pipeline.recipe import Recipe, Step
from napari_stx.pipeline.store import Record, Store

if TYPE_CHECKING:
    from anndata import AnnData

    from napari_stx.methods.correct.corrected import Corrected

_ORDER = ("open", "register", "decode", "segment", "assign")


class Contents:
    """Reads steps' outputs from a store, and keeps the current ones in memory."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._loaded: dict[tuple[str, str], tuple[str, Any]] = {}
        self._corrected: tuple[str, Corrected] | None = None

    @property
    def unit(self) -> str:
        opened = self.store.records.get("open")
        return opened.measured["unit"] if opened else "px"

    @property
    def scale_um(self) -> float:
        """The pixel size that positions depend on, or 0 if they came in micrometres."""
        opened = self.store.records.get("open")
        return opened.measured.get("scale_um", 0.0) if opened else 0.0

    @property
    def edits(self) -> tuple[Edit, ...]:
        """The corrections in force, in the present frame."""
        return tuple(edit.at_pixel_size(self.scale_um) for edit in self.store.history.edits)

    def dataset(self) -> Dataset:
        """The user's data, opened as it was for the stored results."""
        record = self.store.records["open"]
        parameters = dict(record.parameters)
        data = parameters.pop("data")
        if len(data) > 1:
            return Dataset(record.summary, ())
        recipe = Recipe(data, {"open": Step(parameters=parameters)})
        # The open step has its warnings already, and they are not those of the step that asks.
        with replace(current()).active():
            return self._once(record, "dataset", lambda: opening.read(recipe))

    def remember(self, record: Record, name: str, value: Any) -> None:
        """Spare reading back what a step has just made."""
        self._loaded[record.step, name] = (record.key + record.code, value)

    def get(self, step: str, name: str, region: Region | None = None) -> Any:
        """One output of a step, or None if it gave none of that name."""
        record = self.store.records[step]
        if name not in record.outputs:
            return None
        if name in STAINS:
            return self._stain(step, name, region)
        if name == "images":
            return _within(self._once(record, name, lambda: self._images(record)), region)
        if name == "codebook":
            return self.dataset().codebook
        return self._once(record, name, lambda: formats.load(self.store.path(record), name))

    def coherent(self) -> dict[str, Record]:
        """The stored results that belong together, in order.

        A result is left out once a step that it drew on has run again, since its ids no longer fit.
        """
        records = self.store.records
        found: dict[str, Record] = {}
        offered: dict[str, str] = {}
        needs = {
            step: [key.partition(":")[2] for key in record.inputs if ":" in key]
            for step, record in records.items()
            if step not in _ORDER
        }
        for step in [*_ORDER, *TopologicalSorter(needs).static_order()]:
            record = records.get(step)
            if record and all(
                offered.get(key) == value
                for key, value in record.inputs.items()
                if key not in _FROM_OUTSIDE
            ):
                found[step] = record
                offered |= record.outputs
                offered[f"results:{step}"] = record.outputs.get("results", "")
        return found

    def latest(self, name: str) -> Any:
        """An output of the last step that gives it, or None."""
        for step, record in reversed(self.coherent().items()):
            if name in record.outputs:
                return self.get(step, name)
            if "cells" in record.outputs and name in ("outlines", "masks"):
                break
        return None

    def corrected(self) -> Corrected:
        """The latest molecules, cells, outlines and masks, with the user's edits."""
        from napari_stx.methods.correct.corrected import Corrected, correct

        history = self.store.history
        stages = [stamp(record) for step, record in self.coherent().items() if step in _ORDER]
        key = digest(stages, history.digest)
        if self._corrected is None or self._corrected[0] != key:
            base = Corrected(*map(self.latest, ("molecules", "cells", "outlines", "masks")))
            self._corrected = key, correct(base, self.edits)
        return self._corrected[1]

    def edited(self, name: str) -> Any:
        """As `latest`, with the user's edits."""
        return getattr(self.corrected(), name) if self.store.history.edits else self.latest(name)

    def nucleus_outlines(self) -> pd.Series | None:
        """The nuclei as polygons, by cell id. They are traced only when an analysis asks."""
        from napari_stx.model.labels import trace_outlines

        data = self.store.records["open"].parameters["data"]
        if len(data) > 1:
            names = samples.sample_names([Path(path) for path in data])
            own = {
                name: Contents(Store(self.store.folder / samples.FOLDER / name)) for name in names
            }
            shapes = {name: one.nucleus_outlines() for name, one in own.items()}
            return samples.renumbered(shapes, self.latest("cells"))
        masks = self.edited("masks")
        makers = [step for step, record in self.coherent().items() if "masks" in record.outputs]
        as_imported = masks and makers == ["open"] and not self.store.history.edits
        if as_imported and (exact := self.get("open", "nucleus_outlines")) is not None:
            return exact
        return trace_outlines(masks.nuclei) if masks and masks.nuclei else None

    def results(self, steps: list[str]) -> dict[str, Result]:
        """These analyses' results, after those that came with the cells."""
        records = self.coherent()
        makers = [step for step, record in records.items() if "cells" in record.outputs]
        found: dict[str, Result] = {}
        for step in [*makers[-1:], *steps]:
            if step in records:
                found |= self.get(step, "results") or {}
        return found

    def _once(self, record: Record, name: str, make: Callable[[], Any]) -> Any:
        stamp, value = self._loaded.get((record.step, name), ("", None))
        if stamp != record.key + record.code:
            self._loaded.pop((record.step, name), None)
            value = make()
            self.remember(record, name, value)
        return value

    def _images(self, record: Record) -> Experiment | None:
        images = self.dataset().images
        if images is None or record.step == "open":
            return images
        return formats.load_alignment(self.store.path(record), images)

    def _stain(self, step: str, name: str, region: Region | None) -> Raster | None:
        images = self.get(step, "images", region)
        stains = (
            images.with_role("nuclei" if name == "nuclear_stain" else "cells") if images else ()
        )
        if not stains:
            return _crop(getattr(self.dataset(), name), region)
        # The earliest round is the least bleached, unless some tiles lack it.
        fullest = max(stains, key=lambda image: sum(image in t.stacks for t in images.tiles))
        return mosaic(images, fullest)


_FROM_OUTSIDE = {"files", "region", "edits"}


def stamp(record: Record) -> str:
    """The digest by which later steps know a result."""
    return digest(record.key, record.code)


def with_results(cells: AnnData, results: Mapping[str, Result]) -> AnnData:
    """A copy of the cells with per-cell results in ``obs``, or ``obsm`` if of several columns."""
    cells = cells.copy()
    for name, result in results.items():
        if isinstance(result, CellValues):
            table: pd.DataFrame = result.table.reindex(cells.obs_names)
            if result.is_column:
                cells.obs[name] = table.iloc[:, 0]
            else:
                cells.obsm[name] = table
    return cells


def _within(images: Experiment | None, region: Region | None) -> Experiment | None:
    if images is None or region is None:
        return images
    images = replace(images, region=region)
    if any(side.stop <= side.start for side in bounds(images)):
        raise InputError(
            f"The region {region} lies outside the images: choose one over the tissue, or lift it "
            "with --region all."
        )
    return images


def _crop(raster: Raster, region: Region | None) -> Raster:
    if region is None:
        return raster
    corners = (np.reshape(region, (2, 2)) - raster.origin_um) / raster.pixel_um
    (top, left), (bottom, right) = np.clip(np.ceil(corners), 0, raster.data.shape[-2:]).astype(int)
    y, x = np.add(raster.origin_um, np.multiply((top, left), raster.pixel_um)).tolist()
    return replace(
        raster, data=raster.data[..., top:bottom, left:right], origin_um=(y, x), coarser=()
    )
