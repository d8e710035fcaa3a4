"""The one entry point for users' data."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import pandas as pd
from pydantic import Field, NonNegativeFloat, PositiveFloat

from napari_stx.io import folder, nested, unread
from napari_stx.io.formats import format_of
from napari_stx.io.layout import matches
from napari_stx.io.options import Options
from napari_stx.io.raw import acquisitions
from napari_stx.io.raw.autodetect import recognise
from napari_stx.io.raw.channels import GENE, is_table
from napari_stx.io.raw.names import LABELS
from napari_stx.io.raw.reader import open_images
from napari_stx.io.raw.reorder import reordered
from napari_stx.io.study_folder import find_samples, shared_tables, strays
from napari_stx.io.summary import samples_text, some, summarise
from napari_stx.io.vendors import detect
from napari_stx.io.vendors.codes import codebook_of_table
from napari_stx.model.checks import Check, Remedy
from napari_stx.model.dataset import Dataset
from napari_stx.model.errors import InputError
from napari_stx.model.parameters import Advanced, Hint, Names
from napari_stx.model.work import Work, current, stop

_Pairs = Names | Mapping[str, str]
_SlideFile = Annotated[Path | None, Hint.OF_SLIDE]


def open_data(
    data: Path | str,
    *,
    codebook: Path | None = None,
    channels: _Pairs | None = None,
    pixel_size_um: PositiveFloat | None = None,
    masks: _SlideFile = None,
    layout: Advanced[list[dict[str, str]] | None] = None,
    exclude: Advanced[Annotated[list[str] | None, Hint.OF_SLIDE]] = None,
    numbers: Advanced[Names | None] = None,
    axes: Advanced[str | None] = None,
    rounds: Advanced[Names | Sequence[int] | None] = None,
    code_order: Advanced[str | None] = None,
    positions: Advanced[_SlideFile] = None,
    grid: Advanced[str | None] = None,
    overlap: Advanced[Annotated[float, Field(ge=0, le=0.9)] | None] = None,
    projection: Advanced[Literal["none", "max", "mean"]] = "none",
    plane_um: Advanced[PositiveFloat | None] = None,
    mask_pixel_um: Advanced[PositiveFloat | None] = None,
    masks_are: Advanced[Literal["auto", "nuclei", "cells"]] = "auto",
    columns: Advanced[_Pairs | None] = None,
    min_qv: Advanced[NonNegativeFloat] = 20.0,
    one_sample: Advanced[Annotated[bool, Hint.OF_SLIDE]] = False,
) -> Dataset:
    """Open raw images, a table of molecules, or another tool's output, where it lies.

    Pixels stay on disk. The layout is checked here, on a few thumbnails, before long work.
    Options with several values take a list or a dict, as well as text with commas.

    Parameters
    ----------
    data
        A folder of images, one image, a table of molecules, a vendor's folder or one above it, an
        .h5ad file or a SpatialData store. A name with *, as in 'study/ctrl_dish1_*', is the images
        that fit it.
    codebook
        The table of genes and their codes. By default it is found beside the images. A table of
        molecules needs it only for `merfishtools`.
    channels
        What the channels are: bases ('Y5=A,FAM=T'), roles ('DAPI=nuclei,GFP=stain'), genes
        ('Cy3=ACTB', or 'Cy3=gene:T' for a name that looks like either), the codebook's order
        ('Cy5,Cy3'), or 'nuclei' for a lone image.
    pixel_size_um
        The side of a pixel, if the files lack it or have it wrong. For a table, the micrometres
        in one unit of x and y.
    masks
        Your own nuclei or cells: a label image, sparse labels (.npz), GeoJSON or a polygon table.
    layout
        Corrections to the recognised table, each with a file and a new tile, round, channel, z or
        role.
    exclude
        Images to go on without: file names, folders, patterns with *, or 'tile=3 round=2'.
    numbers
        What the unlabelled numbers in file names count, in order, such as 'tile,round'.
    axes
        What the frames inside a file are, slowest first: Z, C, R (round) or P (tile). 'ZC3' is
        planes of three channels.
    rounds
        The rounds to decode, in the codebook's order, such as '2,1,3'; '-' is one not imaged.
    code_order
        How to read the codebook if its rounds or channels are in another order than the images.
        A run that finds this out stops, and gives the value.
    positions
        A table of the tiles' stage positions. By default it is found beside the images.
    grid
        The tiles' rows and columns, such as '3x4', '3x4 snake' or '3x4 columns'.
    overlap
        The share of a tile that its neighbour in a grid shows too.
    projection
        Flatten each stack to its brightest or mean value, and work in 2D.
    plane_um
        The step between planes. For a table, the micrometres in one unit of z.
    mask_pixel_um
        The side of a mask's pixel, or the unit of its polygons, if it differs from the data's.
    masks_are
        Whether the masks show nuclei, which are grown into cells, or whole cells.
    columns
        A table's columns, if their names are unusual, such as 'x=posX,y=posY,gene=target'. Also z,
        cell, tile and quality; 'cell=' ignores a column. 'sample=NAME' or 'sample=a+b' names the
        columns that tell tissues apart, and 'sample=' takes all rows as one tissue.
    min_qv
        The Xenium quality value below which a molecule is rejected.
    one_sample
        Take a folder as one sample, though its names are those of a study's samples.

    Returns
    -------
    Dataset
        What the data holds: images and codebook, or molecules, cells and masks.

    Examples
    --------
    >>> import napari_stx as stx
    >>> folder = stx.simulate.experiment(128).write("raw")
    >>> data = stx.open_data(folder, rounds=[1, 2, 3, 4], channels={"DAPI": "nuclei"})
    >>> data.images.channels
    ('A', 'C', 'G', 'T')
    """
    return open_with(locals()).loaded()


def open_with(keywords: Mapping[str, Any]) -> Dataset:
    """As `open_data`, with any field of `Options` as a keyword, and with molecules in parts."""
    given = {name: value for name, value in keywords.items() if value is not None}
    given = {name: value for name, value in given.items() if not isinstance(value, str) or value}
    path = acquisitions.opened_for(Path(given.pop("data", "")).expanduser().absolute())
    for name in {"codebook", "masks", "positions"} & set(given):
        given[name] = Path(given[name]).expanduser().absolute()
    for name in {"channels", "numbers", "rounds", "columns", "exclude"} & set(given):
        given[name] = option_values(name, given[name])
    given["exclude"] = [_within(path, pattern) for pattern in given.get("exclude", ())]
    options = Options(**{name: value for name, value in given.items() if name != "one_sample"})
    if not folder.exists(path):
        raise InputError(f"{path} does not exist: check the path.")
    with _refusing_a_study(path, given):
        dataset = reordered(_open_with_codes(path, options), options.code_order)
    own = options.masks or _masks_beside(path, dataset)
    if own is None or (options.only_images and dataset.molecules is None):
        return dataset
    from napari_stx.io.masks import ScaleError, with_masks

    try:
        return with_masks(dataset, own, options)
    except ScaleError:
        if dataset.images or not options.pixel_size_um:
            raise
    # The pixel size may be the mask's alone, with the table already in micrometres.
    return with_masks(_open_with_codes(path, replace(options, pixel_size_um=1.0)), own, options)


def study_in(
    data: Path, keywords: Mapping[str, Any], among: Sequence[str] = (), *, by_file: bool = False
) -> list[dict[str, Any]]:
    """The samples in a folder; none if it is one, or if these keywords of `open_data` make it one.

    They do if they are of one slide, or if `numbers` counts the samples themselves.
    """
    if any(keywords.get(name) for name in ("one_sample", "layout", "masks", "positions")):
        return []
    samples = find_samples(data, among, by_file=by_file)
    if samples and keywords.get("numbers") and not among:
        options = Options(
            numbers=option_values("numbers", keywords["numbers"]), axes=keywords.get("axes")
        )
        if not _numbers_fit(samples[0]["data"], options) and _numbers_fit(data, options):
            return []
    return samples


def _numbers_fit(data: Path, options: Options) -> bool:
    root, pattern = (data.parent, data.name) if data.is_file() else folder.split_pattern(data)
    with suppress(InputError):
        images = list(filter(format_of, folder.list_files(root, pattern)))
        return bool(recognise(root, images, replace(options, pattern=pattern)))
    return False


@contextmanager
def _refusing_a_study(path: Path, keywords: Mapping[str, Any]) -> Iterator[None]:
    """Say that a folder is a study, before any other reason why it cannot be opened."""
    excluded = keywords["exclude"]
    samples = [
        row["name"] or row["data"].name
        for row in study_in(path, keywords)
        if not matches(_within(path, str(row["data"])), *excluded)
    ]
    if len(samples) < 2:
        yield
        return
    message = f"{path} holds {len(samples)} samples ({some(samples, 6)}): `run` it as a study"
    try:
        yield
    except InputError as error:
        error.add_note(f"{message}.")
        raise
    remedy = Remedy("It is one sample", {"one_sample": True})
    stop("samples", f"{message}, open one of them, or give --one-sample.", remedy)


def option_values(option: str, value: Any) -> list[str]:
    """An option's values, with those of a dict as 'key=value'. A pattern or a path stays whole."""
    if isinstance(value, Mapping):
        mark = GENE * (option == "channels")  # so that a gene's own = parts nothing
        plain = ((key, str(item)) for key, item in value.items())
        return [f"{k}={mark + v.removeprefix(mark) if '=' in v else v}" for k, v in plain]
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [str(item) for item in value]
    if option == "exclude" or (option == "channels" and is_table(str(value))):
        return [str(value)]
    return re.split("[,;\n]" if option == "channels" else ",", str(value))


def _within(data: Path, pattern: str) -> str:
    """An absolute path as a path within the data folder."""
    path = Path(pattern)
    return path.relative_to(data).as_posix() if path.is_relative_to(data) else pattern


def _open_with_codes(path: Path, options: Options) -> Dataset:
    dataset = _open(path, options)
    if dataset.images or not options.codebook:
        return dataset
    files = (*dataset.files, options.codebook)
    return replace(dataset, codebook=codebook_of_table(options.codebook), files=files)


def _open(path: Path, options: Options) -> Dataset:
    root, pattern = folder.split_pattern(path)
    if pattern:
        files = nested.raw_files(root, folder.list_files(root, pattern), options)
        nested.refuse_unread(root, files, options)
        return open_images(root, files, replace(options, pattern=pattern))
    if path.suffix.lower() == ".xenium":
        path = path.parent
    if folder.is_zarr(path) and not (path / "0").exists():
        if (path / "obs").is_dir():
            return detect.open_file(path, options)
        from napari_stx.io import spatialdata

        if spatialdata.is_store(path):
            if folder.is_zarr(path.parent):  # A store's elements bear its mark too.
                nested.refuse_part(path)
            from napari_stx.io.vendors.spatialdata.reader import read_spatialdata

            return read_spatialdata(path, options)
    is_listing = path.suffix.lower() == ".json" or acquisitions.is_index(path.name)
    if folder.is_zarr(path) or format_of(path.name) or is_listing:
        if folder.is_zarr(path.parent) and not options.channels:
            nested.refuse_part(path)
        nested.raw_files(path.parent, [path.name], options, lone=True)
        beside = folder.visible(one.name for one in path.parent.iterdir())
        return open_images(path.parent, beside, options, only=path.name)
    if path.is_dir() and path.suffix.lower() != ".n5":
        return _open_folder(path, options)
    unread.refuse(path)
    return detect.open_file(path, options)


def _open_folder(path: Path, options: Options) -> Dataset:
    files = [name for name in folder.list_files(path) if path / name != options.masks]
    wanted = [name for name in files if not matches(name, *options.exclude)]
    if inner := nested.output_within(path, wanted, options):
        return _open(*inner)
    if found := detect.open_folder(path, wanted, options):
        return found
    files = nested.raw_files(path, files, options)
    nested.refuse_unread(path, wanted, options)
    if "experiment.json" in files or any(map(format_of, files)):
        return open_images(path, files, options)
    raise InputError(
        f"{path} holds no images and no table of x, y and gene: choose the folder that the "
        "microscope wrote, or one file."
    )


def _masks_beside(path: Path, dataset: Dataset) -> Path | None:
    """The one label image in a folder whose molecules have no cells yet."""
    if dataset.images or dataset.assignment or not path.is_dir():
        return None
    found = [one for one in path.glob("[!.]*") if LABELS.fullmatch(one.name)]
    return found[0] if len(found) == 1 else None


@dataclass(frozen=True, eq=False)
class Description:
    """What `describe` found."""

    text: str
    layout: pd.DataFrame | None
    problem: str | None
    """Why the data cannot be opened, if it cannot."""
    checks: tuple[Check, ...] = ()


def describe(data: Path | str, *, by_file: bool = False, **keywords: Any) -> Description:
    """Say what is recognised, missing and surplus, also when `open_data` would refuse the data.

    Of a study's folder it gives the table of samples, and what is recognised in each.
    """
    path = acquisitions.opened_for(Path(data).expanduser().absolute())
    outer = current()
    work = Work(on_progress=outer.on_progress, cancel=outer.cancel, accepted=outer.accepted)
    with work.active():
        rows = study_in(path, keywords, by_file=by_file)
    if rows:
        return _describe_study(path, rows, keywords, work.warnings)
    dataset, problem = None, None
    try:
        with work.active():
            dataset = open_data(data, **keywords)
        layout = dataset.layout
    except InputError as error:
        layout, problem = getattr(error, "layout", None), str(error)
    text = summarise(dataset, layout, work.warnings, work.checks, problem)
    return Description(text, layout, problem, tuple(work.checks))


def _describe_study(
    study: Path, rows: list[dict[str, Any]], keywords: Mapping[str, Any], warnings: list[str]
) -> Description:
    paths = [row["data"] for row in rows]
    shared = {**shared_tables(study, paths), **keywords, "one_sample": True}
    found = {row["name"] or row["data"].name: describe(row["data"], **shared) for row in rows}
    problems = [f"{name}: {one.problem}" for name, one in found.items() if one.problem]
    (name, first), *others = found.items()
    lines = [samples_text(study, rows, strays(study, paths)), *(f"Check: {w}" for w in warnings)]
    lines += ["", f"{name}: {first.text}", ""]
    lines += [f"{name}: {one.problem or one.text.splitlines()[0]}" for name, one in others]
    checks = (replace(check, sample=name) for name, one in found.items() for check in one.checks)
    return Description(
        "\n".join(lines).strip(), first.layout, next(iter(problems), None), (*checks,)
    )
