"""Opening raw images: recognise the files, try each layout, and ask if several fit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from napari_stx.io.formats import format_of
from napari_stx.io.layout import Layout, LayoutError, is_excluded, matches, table
from napari_stx.io.options import Options
from napari_stx.io.raw import autodetect, channels, merlin, spacetx
from napari_stx.io.raw.assemble import DatasetBuilder
from napari_stx.io.raw.tables import Tables, find_tables
from napari_stx.model.dataset import Dataset
from napari_stx.model.errors import InputError
from napari_stx.model.work import warn


def open_images(root: Path, files: Sequence[str], options: Options, only: str = "") -> Dataset:
    """Open the images among a folder's `files`, or `only` that one with the tables beside it."""
    data, lone = root / only, bool(only)
    others = [name for name in files if not format_of(name) and not matches(name, *options.exclude)]
    manifest = data if lone else root / "experiment.json"
    if spacetx.is_experiment(manifest):
        layouts = [spacetx.recognise(manifest)]
        if layouts[0].codebook and not options.codebook:
            options = replace(options, codebook=root / layouts[0].codebook)
        others, lone = [], False
    elif not lone and (organization := merlin.find_organization(root, others)):
        layouts = [merlin.recognise(root, files, organization)]
    else:
        images = [data.name] if lone else [name for name in files if format_of(name)]
        layouts = autodetect.recognise(root, images, options)
    try:
        tables = find_tables(root, others, options, lone)
    except InputError as error:
        channels.apply(layouts[0].entries, [], None)
        raise LayoutError(str(error), table(layouts[0].entries)) from error
    builder = DatasetBuilder(root, _choose(data, root, layouts, tables, options), tables, options)
    dataset = builder.dataset()
    for pattern in options.exclude:
        named = any(is_excluded(entry, [pattern]) for entry in builder.entries)
        if not named and not any(matches(name, pattern) for name in files):
            warn(f"--exclude '{pattern}' matches nothing, so nothing is left out for it.")
    for message in dict.fromkeys(builder.warnings):
        warn(message)
    return dataset


def _choose(
    data: Path, root: Path, layouts: list[Layout], tables: Tables, options: Options
) -> Layout:
    """The one layout that fits. Corrections apply to the table that the user was shown."""
    if len(layouts) == 1 and not layouts[0].ambiguous:
        return layouts[0]
    fitting = []
    for layout in layouts:
        try:
            plain = replace(options, layout=(), overlap=0.0)
            fitting.append((layout, DatasetBuilder(root, layout, tables, plain).dataset()))
        except LayoutError:
            continue
    for prefer in (
        lambda d: d.codebook is not None,
        lambda d: len(d.images.tiles) > 1 and d.images.placement != "unknown",
    ):
        fitting = [one for one in fitting if prefer(one[1])] or fitting
    fitting = [one for one in fitting if _plausible(*one)] or fitting
    if not fitting:
        return layouts[0]
    first, dataset = fitting[0]
    as_rounds = "round" in first.choice
    ambiguous = first.ambiguous and not (as_rounds and _barcoded(dataset))
    if options.layout or (len(fitting) == 1 and not ambiguous):
        return first
    if ambiguous and not as_rounds:
        message = (
            f"{data} has several folders of like images: open one of them, or pool them with "
            f"{first.choice}."
        )
    elif ambiguous and len(fitting) == 1:
        message = (
            f"{data} has several sets of like images: open each sample on its own, pool them with "
            f"{first.choice.replace('round', 'tile')}, or if they are rounds give {first.choice}."
        )
    else:
        ways = "; or ".join(
            f"{one.description.split(' of ')[0]} ({way.choice})" for way, one in fitting[:4]
        )
        ways += f"; or in {len(fitting) - 4} more ways" * (len(fitting) > 4)
        message = f"{data} can be read as {ways}: choose one, or correct the layout."
    raise LayoutError(message, fitting[0][1].layout)


def _plausible(layout: Layout, dataset: Dataset) -> bool:
    """Unlabelled frames are not rounds unless a codebook says so."""
    return _barcoded(dataset) or "R" not in layout.choice


def _barcoded(dataset: Dataset) -> bool:
    return bool(dataset.codebook and dataset.codebook.is_barcoded)
