"""The open step of one sample: reading the user's data, and noting what it offers."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import is_dataclass, replace
from pathlib import Path
from typing import Any

from dask.tokenize import tokenize

from napari_stx.io.formats import format_of
from napari_stx.io.open import open_with
from napari_stx.io.raw.names import default_role
from napari_stx.io.stack import Stack
from napari_stx.model.codebook import Codebook
from napari_stx.model.dataset import Dataset
from napari_stx.model.errors import InputError
from napari_stx.model.experiment import Experiment
from napari_stx.model.molecule_table import MoleculeTable
from napari_stx.model.results import counted
from napari_stx.pipeline import fingerprints, formats, sources
from napari_stx.pipeline.digests import digest, files_digest
from napari_stx.pipeline.fingerprints import Fingerprints, Survey
from napari_stx.pipeline.kinds import KINDS
from napari_stx.pipeline.plan import Planned, compare
from napari_stx.pipeline.recipe import Recipe
from napari_stx.pipeline.records import Record
from napari_stx.pipeline.steps import OPEN, all_parameters, files_named
from napari_stx.pipeline.store import Store

_NO_STAINS = "no_stains_by_name"
_LIF_NAMES = "lif_names"


def read(recipe: Recipe, **further: Any) -> Dataset:
    """Open the data of a recipe for one sample. Its molecules stay in parts until `loaded`."""
    return open_with(_keywords(recipe) | further)


def reread(
    recipe: Recipe, store: Store, stored: Record | None, only_images: bool = False
) -> Dataset:
    """As `read`, but channels are called, and their names mean, what they did when `stored`."""
    return read(
        recipe,
        stains_by_name=not _has_no_stains(stored),
        lif_names=not _is_unnamed(stored),
        stored_channels=_channels(store, stored),
        only_images=only_images,
    )


def _channels(store: Store, record: Record | None) -> tuple[str, ...]:
    """The names under which a project has kept spots, corrections or warps."""
    if record is None:
        return ()
    names = {channel for _, channel, _ in record.measured.get("channels", ())}
    if not names and (registered := store.records.get("register")):
        with suppress(OSError, ValueError):  # The register step reports its own damage.
            names = formats.aligned_channels(store.path(registered))
    return tuple(sorted(names))


def refuse_other_scale(dataset: Dataset, stored: Record) -> None:
    """Refuse images whose pixel size was unknown when the `stored` results were made."""
    if dataset.images and stored.measured.get("unit", dataset.images.unit) != dataset.images.unit:
        raise InputError(
            f"The images are now read in {dataset.images.unit}, and the results are in "
            f"{stored.measured['unit']}: `napari-stx run` makes them again."
        )


def _keywords(recipe: Recipe) -> dict[str, Any]:
    if not recipe.data:
        raise InputError("No data is chosen: give a folder of images, or a table.")
    # The recipe has settled what its samples are.
    settled = {"data": recipe.data[0], "one_sample": True}
    return OPEN.validate(recipe.step("open").parameters) | settled


def _has_no_stains(record: Record | None) -> bool:
    """Whether a channel named ER is one of spots, as in releases that recorded no fields."""
    if record is None or record.is_study or "images" not in record.outputs:
        return False
    return "fields" not in record.measured or _NO_STAINS in record.measured


def _has_lif(record: Record) -> bool:
    return any(format_of(file) == "leica" for file in record.files)


def _is_unnamed(record: Record | None) -> bool:
    """Whether a LIF's channels are c0, c1 and so on, as in releases that read no names."""
    return record is not None and _has_lif(record) and _LIF_NAMES not in record.measured


def moves(record: Record, recipe: Recipe) -> dict[Path, Path]:
    """From where the stored results' files were, to where the recipe has them."""
    files = files_named("open", None, recipe.step("open").parameters)
    return sources.moves_of(record, files, recipe.data[0] if recipe.data else None)


def holds(record: Record | None, data: Path) -> bool:
    """Whether this is the data that the record opened, or a copy of it."""
    if record is None or record.is_study:
        return False
    if record.parameters["data"] == [str(data)]:
        return True
    return sources.survey(record, sources.moves_of(record, {}, data)).share >= sources.SAME_TISSUE


def is_replaced(record: Record | None) -> bool:
    """Whether other data now lies where the record's did."""
    found = sources.survey(record, {}) if record and record.read else Survey()
    return bool(found.changed) and found.share < sources.SAME_TISSUE


def may_hold(record: Record | None, data: Path) -> bool:
    """Whether format 1 opened files of these names, which are gone from where they were."""
    if record is None or record.read or Path(record.parameters["data"][0]).exists():
        return False
    same_name = Path(record.parameters["data"][0]).name == data.name
    return same_name and not sources.survey(record, sources.moves_of(record, {}, data)).missing


def plan_open(recipe: Recipe, record: Record | None) -> Planned:
    """The open step's state. Files that were copied, moved or archived have not changed."""
    try:
        wanted = _wanted(recipe, [])
    except InputError as error:
        return Planned("open", "open", "failed", str(error), OPEN, record=record)
    if record is None:
        return Planned("open", "open", "waiting", "", OPEN, wanted=wanted)
    found = sources.survey(record, moves(record, recipe))
    named = files_named("open", None, wanted.parameters)
    # A file that the recipe names no more is not missed.
    dropped = {v for k, v in files_named("open", None, record.parameters).items() if k not in named}
    found = replace(found, missing=tuple(p for p in found.missing if str(p) not in dropped))
    paths = [name for name, path in named.items() if Path(path).exists()]
    if found.share >= sources.SAME_TISSUE:
        paths.append("data")
    same = {name: record.parameters[name] for name in paths if record.parameters.get(name)}
    inputs = {"files": ""} if found.changed else record.inputs
    changes = compare(
        record, replace(wanted, parameters=wanted.parameters | same, inputs=inputs), OPEN
    )
    state: Any = "out of date" if changes else "done"
    message = record.summary + (f". {absent(found)}; results are kept" if found.missing else "")
    return Planned("open", "open", state, message, OPEN, {}, wanted, record, changes, files=found)


def absent(found: Survey) -> str:
    """Which files are missing, as a clause."""
    verb = "is" if len(found.missing) == 1 else "are"
    return f"{counted(len(found.missing), 'file')} of the data {verb} missing ({found.missing[0]})"


def record_of(dataset: Dataset, recipe: Recipe) -> Record:
    """The open step's record. Each output has its own digest: new masks leave decoding current."""
    wanted = _wanted(recipe, [str(path) for path in dataset.files])
    return described(wanted, dataset)


def described(wanted: Record, dataset: Dataset) -> Record:
    """A record of the open step, with what the data offers."""
    images, outputs = digest(tokenize(dataset.images)), {}
    for name, kind in KINDS.items():
        value = kind.opened(dataset)
        if isinstance(value, Codebook):
            outputs[name] = digest(value.names, value.codes.tolist())
        elif value is not None:
            outputs[name] = images if isinstance(value, Experiment) else wanted.stamp
    measured: dict[str, Any] = {"unit": dataset.images.unit if dataset.images else dataset.unit}
    # What positions were multiplied by, so that corrections can follow a change of it.
    given = wanted.parameters["pixel_size_um"] or float(dataset.unit == "px")
    measured["scale_um"] = dataset.images.pixel_um if dataset.images else given
    measured |= _panel(dataset)
    return replace(wanted, outputs=outputs, summary=dataset.description, measured=measured)


def _panel(dataset: Dataset) -> dict[str, Any]:
    """How many genes and fields there are, and what each channel of unbarcoded images shows."""
    images, book, calls = dataset.images, dataset.codebook, dataset.molecules
    if images is None:
        if dataset.assignment:
            return {"genes": dataset.assignment.cells.n_vars}
        return {} if calls is None else {"genes": len(MoleculeTable.of(calls).genes)}
    found: dict[str, Any] = {"fields": len(images.tiles)}
    shown = {image: str(image.role) for image in images.images}
    signal = [image for image in shown if image.role == "signal"]
    found["genes"] = int((book.kinds == "gene").sum()) if book else len(signal)
    if book and book.is_barcoded:
        return found
    for name, code in zip(book.names, book.codes, strict=True) if book else ():
        shown[images.signal[int(code.argmax())]] = name
    return found | {"channels": [[i.round, i.channel, what] for i, what in shown.items()]}


def fingerprinted(record: Record, dataset: Dataset, stored: Record | None) -> Record:
    """With its files' fingerprints. Images that equal the `stored` ones keep their digest."""
    signal = dataset.images.signal if dataset.images and _has_no_stains(stored) else ()
    if any(default_role(image.channel) == "stain" for image in signal):
        record = replace(record, measured=record.measured | {_NO_STAINS: True})
    if _has_lif(record) and not _is_unnamed(stored):
        record = replace(record, measured=record.measured | {_LIF_NAMES: True})
    known = stored.read if stored else {}
    read = fingerprints.take(dataset.files, known=known)
    record = replace(record, read=read, likeness=_likeness(dataset.images, read))
    if not (stored and record.likeness and "images" in stored.outputs):
        return record
    if record.likeness != stored.likeness and not _only_masks_differ(record, stored):
        return record
    new, old = record.outputs["images"], stored.outputs["images"]
    return replace(record, outputs={k: old if v == new else v for k, v in record.outputs.items()})


def _only_masks_differ(record: Record, stored: Record) -> bool:
    """For format 1, which has no likeness to tell that the images are the same."""
    masks = {name: record.parameters[name] for name in ("masks", "mask_pixel_um", "masks_are")}
    changes = compare(
        replace(stored, parameters=stored.parameters | masks, inputs=record.inputs), record, OPEN
    )
    return (
        not (stored.likeness or changes)
        and {*record.files} <= {*stored.files, masks["masks"]}
        and sources.survey(stored, {}) == Survey()
    )


def _likeness(images: Experiment | None, read: Fingerprints) -> str:
    if images is None:
        return ""

    def content(stack: Any) -> Any:
        if not isinstance(stack, Stack):
            return [*map(content, vars(stack).values())] if is_dataclass(stack) else stack
        planes = [
            (read.get(source.path, [source.path, source.stamp])[-1], source.detail, frames)
            for source, frames in stack.planes
        ]
        return repr(planes), stack.shape, stack.projection, tuple(stack.orientation)

    tiles = [
        (t.name, t.origin, [(i, content(s)) for i, s in t.stacks.items()]) for t in images.tiles
    ]
    return digest(
        tokenize(
            tiles,
            images.rounds,
            images.channels,
            images.pixel_um,
            images.plane_um,
            images.unit,
            images.placement,
        )
    )


def _wanted(recipe: Recipe, files: list[str]) -> Record:
    parameters = all_parameters(OPEN, recipe.step("open").parameters)
    parameters["data"] = [str(path) for path in recipe.data]
    inputs = {"files": files_digest(files)}
    return Record.wanted("open", OPEN.name, OPEN.version, parameters, inputs, files=files)
