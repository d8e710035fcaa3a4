"""What a project holds, loaded when it is first asked for."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from graphlib import TopologicalSorter
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from napari_stx.methods.decode.coverage import has_gaps, with_missing_counts, without_genes
from napari_stx.methods.decode.smfish.min_intensity import uncounted
from napari_stx.model.checks import Check, CheckFailed
from napari_stx.model.dataset import Dataset
from napari_stx.model.edits import Edit
from napari_stx.model.errors import InputError
from napari_stx.model.experiment import Region
from napari_stx.model.molecule_table import MoleculeTable, in_memory
from napari_stx.model.pieces import SPLIT
from napari_stx.model.raster import Masks, Raster
from napari_stx.model.results import CellValues, Result
from napari_stx.model.stains import Stains
from napari_stx.model.work import current
from napari_stx.pipeline import earlier_tables, opening, sources, split_cells, study
from napari_stx.pipeline.digests import digest
from napari_stx.pipeline.formats import GENES, read_json
from napari_stx.pipeline.kinds import KINDS, Origin
from napari_stx.pipeline.plan import ARCHIVED, EACH, Planned, plan
from napari_stx.pipeline.recipe import Recipe, Step
from napari_stx.pipeline.records import Record
from napari_stx.pipeline.result_kinds import keep_aside, with_results
from napari_stx.pipeline.steps import files_named
from napari_stx.pipeline.store import SAMPLES, STAGE_STEPS, Store

if TYPE_CHECKING:
    from anndata import AnnData

    from napari_stx.methods.correct.corrected import Corrected

_FROM_OUTSIDE = {"files", "region", "edits", "overruled", "assignments", ARCHIVED}
_IN_MEMORY = "molecules in memory"
_MOST_REPAINTED = 5000  # cells; fewer share the same number of pixels


class Contents:
    """Reads steps' outputs from a store, and keeps the current ones in memory."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._loaded: dict[tuple[str, str], tuple[str, Any]] = {}
        self._corrected: tuple[str, Corrected] | None = None
        self._edited_calls: tuple[Corrected, pd.DataFrame | None] | None = None
        self._marks: tuple[str, pd.DataFrame] | None = None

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
    def gene_by_image(self) -> dict[str, str]:
        """What the stored spots of each image are called; empty if they have barcodes."""
        found = self.store.records.get("decode")
        return found.measured.get("gene_by_image", {}) if found else {}

    @property
    def edits(self) -> tuple[Edit, ...]:
        """The corrections in force, in the present frame and with the genes' present names."""
        scale, genes = self.scale_um, self.gene_by_image
        return tuple(
            one.at_pixel_size(scale).with_gene_of(genes) for one in self.store.history.edits
        )

    def steps(self, recipe: Recipe) -> Iterator[Planned]:
        """A recipe's stages up to assign, then each analysis, with their states."""
        store, members = self.store, study.members(self.store, recipe)
        record = store.records.get("open")
        if members:
            opened = study.plan_join(recipe, record, members.values())
        else:
            opened = opening.plan_open(recipe, record)
        records = store.records if opened.record else {}
        for step in chain([opened], plan(recipe, records, opened, store.history.digest, self)):
            key, check = store.stops.get(step.name, ("", {}))
            if step.wanted and step.wanted.key == key and check["name"] not in recipe.accept:
                stopped = Check(**check)
                step = replace(
                    step, state="failed", message=str(CheckFailed(stopped)), stopped=stopped
                )
            if step.record and step.wanted and (damage := store.damage(step.record)):
                step = replace(step, changes=step.changes | {"damage"})
                step = replace(step, state="out of date", message=f"{damage}: run this step again.")
            yield step

    def files_read(self, recipe: Recipe) -> set[Path]:
        """The user's files and folders that results were made from, or that the recipe names."""
        steps = [*recipe.stages.items(), *(("analyse", step) for step in recipe.analyses.values())]
        named = (files_named(stage, step.method, step.parameters).values() for stage, step in steps)
        stored = (record.files for record in self.store.records.values() if not record.is_study)
        return {Path(path) for paths in (*named, *stored) for path in paths}

    def joined(self) -> dict[str, Contents]:
        """In a study, the samples whose tables it holds, by the names that those tables use."""
        record = self.store.records.get("open")
        if record is None or not record.is_study:
            return {}
        paths = [Path(path) for path in record.parameters["data"]]
        folders = record.measured.get("folders")
        if folders is None:  # format 1, whose summary ends with the names
            names = record.summary.partition(": ")[2].split(", ")
            folders = {
                n: n for n in (names if len(names) == len(paths) else study.sample_names(paths))
            }
        root = self.store.folder / SAMPLES
        return {name: Contents(Store(root / Path(folder).name)) for name, folder in folders.items()}

    def of_samples(self) -> set[str]:
        """In a study, the kinds of data that any sample has in its own project."""
        record = self.store.records.get("open")
        if record is None or not record.is_study:
            return set()

        def survey() -> set[str]:
            records = (r for one in self.joined().values() for r in one.coherent().values())
            return {kind for one in records for kind in one.outputs}

        return self._once(record, EACH, survey)

    def assignments(self) -> str:
        """A digest of the assign methods that have been run, in any sample."""
        stores = [one.store for one in self.joined().values() or [self]]
        return digest(
            [[(r.method, r.parameters) for r in store.tried("assign")] for store in stores]
        )

    def is_archived(self) -> bool:
        """Whether any of the files that were opened is missing, in any sample."""
        opened = (one.store.records.get("open") for one in self.joined().values() or [self])
        return any(record and sources.survey(record, {}).missing for record in opened)

    def status(self, recipe: Recipe, name: str) -> Planned:
        """One of `steps`."""
        for step in self.steps(recipe):
            if step.name == name:
                return step
        names = ", ".join([*STAGE_STEPS, *recipe.analyses])
        raise InputError(f"There is no step {name!r}: choose from {names}.")

    def dataset(self, *, tables: bool = True) -> Dataset:
        """The user's data, opened as it was for the stored results.

        Without `tables` it may lack its molecules and cells, which the project has too.
        """
        record = self.store.records["open"]
        parameters = dict(record.parameters)
        data = parameters.pop("data")
        if record.is_study:
            return Dataset(record.summary, ())
        recipe = Recipe(data, {"open": Step(parameters=parameters)})
        # The open step has its warnings already, and they are not those of the step that asks.
        accepted = [check.name for check in record.checks]
        is_held = self._loaded.get(("open", "dataset"), [""])[0] == _version(record)
        is_whole = tables or is_held or "images" in record.outputs
        read = partial(self._reread, recipe, record, is_whole)
        accepting = Everything() if record.format == 1 else accepted
        with replace(current(), accepted=accepting, scratch=self.store.folder).active():
            dataset = self._once(record, "dataset" if is_whole else "pictures", read)
        if tables:
            self.remember(record, "dataset", dataset := dataset.loaded())
        return dataset

    def _reread(self, recipe: Recipe, record: Record, tables: bool) -> Dataset:
        is_earlier, held = earlier_tables.are_earlier(record), partial(self.get, "open")
        # Masks may settle what the pixel size is of, and they are placed on the molecules.
        only_images = not (tables or is_earlier or record.parameters.get("masks"))
        dataset = opening.reread(recipe, self.store, record, only_images)
        opening.refuse_other_scale(dataset, record)
        if is_earlier and earlier_tables.have_moved(dataset, held):
            raise InputError(
                "The data's images would not lie on the tables that an earlier release imported: "
                "`napari-stx run` imports those again."
            )
        return dataset if tables else replace(dataset, molecules=None, assignment=None)

    def remember(self, record: Record, name: str, value: Any) -> None:
        """Spare reading back what a step has just made."""
        self._loaded[record.step, name] = (_version(record), value)

    def get(self, step: str, name: str, region: Region | None = None) -> Any:
        """One output of a step, or None if it gave none of that name. Molecules are a DataFrame."""
        value = self.lazily(step, name, region)
        if not isinstance(value, MoleculeTable):
            return value
        record = self.store.records[step]
        load = partial(self._unless_damaged, record, value.to_frame)
        if region:
            return load()
        frame = self._once(record, _IN_MEMORY, load)
        if not value.whole:  # so that corrections share the columns that they leave alone
            self.remember(record, name, MoleculeTable.of(frame))
        return frame

    def lazily(self, step: str, name: str, region: Region | None = None) -> Any:
        """As `get`, but molecules are a `MoleculeTable`."""
        record, kind = self.store.records[step], KINDS[name]
        if name not in record.outputs or kind.load is None:
            return None
        sibling = partial(self.get, step, region=region)
        dataset = partial(self.dataset, tables=False)
        load = partial(kind.load, Origin(step, self.store.path(record), dataset, sibling, region))
        if kind.is_among(record.written):
            load = partial(self._unless_damaged, record, load)
        if name == "molecules":
            load = partial(self._watched, record, load)
        value = self._once(record, name, load) if kind.kept else load()
        return kind.within(value, region) if region and value is not None else value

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
            if step not in STAGE_STEPS
        }
        for step in [*STAGE_STEPS, *TopologicalSorter(needs).static_order()]:
            record = records.get(step)
            if record and all(
                offered.get(key) == value
                for key, value in record.inputs.items()
                if key not in _FROM_OUTSIDE
            ):
                found[step] = record
                offered |= record.outputs | ({EACH: record.stamp} if record.is_study else {})
                offered[f"results:{step}"] = record.outputs.get("results", "")
        return found

    def latest(self, name: str, *, lazily: bool = False) -> Any:
        """An output of the last step that gives it, or None."""
        for step, record in reversed(self.coherent().items()):
            if name in record.outputs:
                return (self.lazily if lazily else self.get)(step, name)
            if "cells" in record.outputs and name in ("outlines", "masks"):
                break
        return None

    def corrected(self) -> Corrected:
        """The latest molecules, cells, outlines and masks, with the user's edits."""
        from napari_stx.methods.correct.corrected import Corrected, correct

        calls = self.latest("molecules", lazily=True)
        key = digest(self._stages_version(), calls is not None and bool(calls.whole))
        if self._corrected is None or self._corrected[0] != key:
            base = Corrected(calls, *map(self.latest, ("cells", "outlines", "masks")))
            self._corrected = key, correct(base, self.edits)
        return self._corrected[1]

    def edited(self, name: str, *, lazily: bool = False) -> Any:
        """As `latest`, with the user's edits."""
        if not self.store.history.edits:
            return self.latest(name, lazily=lazily)
        if name != "molecules" or lazily:
            return getattr(self.corrected(), name)
        self.latest(name)  # Corrections then share its columns, and read nothing.
        corrected = self.corrected()
        if self._edited_calls is None or self._edited_calls[0] is not corrected:
            self._edited_calls = corrected, in_memory(corrected.molecules)
        return self._edited_calls[1]

    def cells(self, analyses: list[str], *, to_read: bool = False) -> AnnData | None:
        """A copy of the corrected cells, with the results of these analyses."""
        cells = self.edited("cells")
        if cells is None:
            return None
        cells = with_results(cells, results := self.results(analyses), to_read=to_read)
        for name in analyses:
            if name in results and self.store.records[name].method == SPLIT:
                split_cells.lay_on(cells, name, results, self.store.records["open"].is_study)
        for name, values in self._field_marks().items():
            keep_aside(cells.obs, name)
            cells.obs[name] = values.array.copy()
        found = self.coherent().get("decode")
        if found and (dark := uncounted(found.measured, found.parameters.get("min_intensity"))):
            cells = without_genes(cells, dark)
        coverage = found and self.get("decode", "results")
        if coverage and has_gaps(coverage):  # or the outlines would be read for nothing
            cells = with_missing_counts(cells, self.edited("outlines"), coverage)
        cells.uns["unit"] = self.unit
        return cells

    def nucleus_outlines(self) -> pd.Series | None:
        """The nuclei as polygons, by cell id. They are traced only when an analysis asks."""
        from napari_stx.model.labels import trace_outlines

        if samples := self.joined():
            shapes = {name: one.nucleus_outlines() for name, one in samples.items()}
            return _renumbered(shapes, self.latest("cells"))
        masks = self.edited("masks")
        makers = [step for step, record in self.coherent().items() if "masks" in record.outputs]
        as_imported = masks and makers == ["open"] and not self.store.history.edits
        if as_imported and (exact := self.get("open", "nucleus_outlines")) is not None:
            return exact
        return trace_outlines(masks.nuclei) if masks and masks.nuclei else None

    def finest_masks(self) -> Masks | None:
        """The corrected masks. Imported polygons are painted anew, finely enough to measure."""
        from napari_stx.methods.correct.corrected import Corrected, correct
        from napari_stx.model.labels import paint_outlines

        makers = [step for step, record in self.coherent().items() if "masks" in record.outputs]
        outlines = self.get("open", "outlines") if makers == ["open"] else None
        masks = self.edited("masks")
        if masks is None or outlines is None or len(outlines) > _MOST_REPAINTED:
            return masks
        finer = min(int(np.sqrt(_MOST_REPAINTED / max(len(outlines), 1))), 16)
        coarse, nuclei = masks.widest, self.get("open", "nucleus_outlines")
        pixel, shape = coarse.pixel_um / finer, np.multiply(coarse.data.shape[-2:], finer)
        top, left = np.add(coarse.origin_um, (pixel - coarse.pixel_um) / 2).tolist()
        grid = Raster(np.broadcast_to(False, shape), pixel, origin_um=(top, left))
        masks = Masks(
            *(None if one is None else paint_outlines(one, grid) for one in (nuclei, outlines))
        )
        if not self.edits:
            return masks
        calls = self.latest("molecules", lazily=True)
        base = Corrected(calls, self.latest("cells"), outlines, masks)
        return correct(base, self.edits).masks

    def stains(self, region: Region | None = None) -> Stains:
        """The stains and the genes' channels by name, aligned. This opens the user's data."""
        from napari_stx.pipeline.stains import stains_of

        records = self.coherent()
        images = self.get("register" if "register" in records else "open", "images", region)
        genes = self.store.path(records["decode"]) / GENES if "decode" in records else None
        counted = read_json(genes) if genes and genes.exists() else None
        return stains_of(self.dataset(tables=False), images, counted)

    def results(self, steps: list[str]) -> dict[str, Result]:
        """These analyses' results, after those that came with the cells."""
        records = self.coherent()
        makers = [step for step, record in records.items() if "cells" in record.outputs]
        found: dict[str, Result] = {}
        for step in ["decode", *makers[-1:], *steps]:
            if step in records:
                own = self.get(step, "results") or {}
                from_images = step == "assign" and "molecules" not in records[step].outputs
                found |= self._of_unchanged_cells(own) if from_images and self.edits else own
        return found

    def _of_unchanged_cells(self, results: Mapping[str, Result]) -> dict[str, Result]:
        """What was measured with a cell's counts no longer holds once it is merged with another."""
        before, now = (
            cells.obs.get("area") for cells in (self.latest("cells"), self.edited("cells"))
        )
        if before is None or now is None:
            return dict(results)
        same = now.index[now == before.reindex(now.index)]
        return {
            name: replace(one, table=one.table.reindex(same))
            if isinstance(one, CellValues)
            else one
            for name, one in results.items()
        }

    def _stages_version(self) -> str:
        stages = [_version(one) for step, one in self.coherent().items() if step in STAGE_STEPS]
        return digest(stages, self.store.history.digest)

    def _field_marks(self) -> pd.DataFrame:
        """``field`` and ``at_edge`` of the corrected cells, unless they have or can have none."""
        key = self._stages_version()
        if self._marks is None or self._marks[0] != key:
            cells, parts = self.edited("cells"), []
            ids = pd.Index(cells.obs["cell_id"])
            if not (samples := self.joined()):
                parts = [self._marked(self, np.ones(len(ids), bool))]
            elif "at_edge" not in cells.obs:  # joined by an earlier release
                owners = sample_of(cells.obs)
                parts = [self._marked(one, owners == name) for name, one in samples.items()]
            found = [part for part in parts if part is not None]
            marks = pd.concat(found) if found else pd.DataFrame()
            if found and len(marks) < len(ids):
                marks = marks.astype({"at_edge": "boolean"})
            marks = marks.astype({"field": "category"}).reindex(ids) if found else marks
            self._marks = key, marks
        return self._marks[1]

    def _marked(self, sample: Contents, rows: np.ndarray) -> pd.DataFrame | None:
        from napari_stx.pipeline import fields

        records = sample.coherent()
        masks = partial(sample.get, "segment" if "segment" in records else "open", "masks")
        ground = "open" in records and fields.stored_fields(
            sample.store, records, sample.edits, masks
        )
        if not ground:
            return None
        cells, outlines = self.edited("cells"), self.edited("outlines")
        given = masks() if "assign" in records and "masks" in records["assign"].inputs else None
        shown = "assign" not in records or bool(given and (given.cells or given.bodies))
        seen = pd.Series(shown, cells.obs["cell_id"].to_numpy()[rows], bool)
        if outlines is not None and self.store.history.edits:  # what the user drew was seen
            now, before = (one.reindex(seen.index) for one in (outlines, self.latest("outlines")))
            seen |= np.array(list(map(operator.is_not, now, before)), bool)
        return fields.marks(np.asarray(cells.obsm["spatial"])[rows], outlines, seen, ground)

    def _unless_damaged(self, record: Record, load: Callable[[], Any]) -> Any:
        if self.store.damage(record, afresh=True):
            raise self._damaged(record)
        return self._noting_damage(record, load)

    def _watched(self, record: Record, load: Callable[[], MoleculeTable]) -> MoleculeTable:
        """Damage within a table's file shows only when that part is read."""
        table, read = load(), partial(partial, self._noting_damage, record)
        return replace(table, sources=tuple(p._replace(read=read(p.read)) for p in table.sources))

    def _noting_damage(self, record: Record, load: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return load(*arguments)
        except PermissionError:
            raise
        except (OSError, ValueError, LookupError) as error:
            self.store.note_damage(record, error)
            self._loaded.pop((record.step, "molecules"), None)  # It knows that file's layout.
            self._corrected = None
            raise self._damaged(record) from None

    def _damaged(self, record: Record) -> InputError:
        return InputError(f"{self.store.damage(record)}: `napari-stx run` makes it again.")

    def _once(self, record: Record, name: str, make: Callable[[], Any]) -> Any:
        stamp, value = self._loaded.get((record.step, name), ("", None))
        if stamp != _version(record):
            self._loaded.pop((record.step, name), None)
            value = make()
            self.remember(record, name, value)
        return value


class Everything(frozenset[str]):
    """Accepts every check, for data that a release without checks has opened."""

    def __contains__(self, name: object) -> bool:
        return True


def _version(record: Record) -> str:
    return digest(record.stamp, record.outputs, record.parameters)


def sample_of(obs: pd.DataFrame) -> np.ndarray:
    """The sample of the study that each joined cell came from, which may have samples within."""
    return obs["sample"].map(lambda name: str(name).partition("/")[0]).to_numpy(object)


def _renumbered(shapes: Mapping[str, pd.Series | None], cells: AnnData) -> pd.Series | None:
    """Each sample's shapes under the ids of the joined cells; None if no sample has any."""
    owners, parts = sample_of(cells.obs), []
    for name, own in shapes.items():
        if own is not None:
            ids = cells.obs[owners == name].set_index("sample_cell_id")["cell_id"]
            known = own[own.index.isin(ids.index)]
            parts.append(known.set_axis(ids[known.index].to_numpy()))
    return pd.concat(parts) if parts else None
