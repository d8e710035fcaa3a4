"""How images' alignment, molecules, masks, cells and outlines are stored, in open formats."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from pydantic_core import to_json

from napari_stx.io.export import OUTLINES_AT_ONCE
from napari_stx.io.molecule_parquet import read_parquet, write_parquet
from napari_stx.model.codebook import Codebook
from napari_stx.model.errors import InputError
from napari_stx.model.experiment import Experiment, Image
from napari_stx.model.molecule_table import MoleculeTable
from napari_stx.model.raster import Masks
from napari_stx.model.warp import Warp
from napari_stx.pipeline.rasters import read_raster, write_raster

if TYPE_CHECKING:
    from anndata import AnnData

GENES, CODEBOOK, MOLECULES = "genes.json", "codebook.npz", "molecules.parquet"


def write_json(path: Path, value: Any) -> None:
    path.write_bytes(to_json(value, indent=1, fallback=lambda array: array.tolist()))


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def save_codebook(folder: Path, book: Codebook) -> None:
    order: dict[str, Any] = {} if book.order is None else {"order": book.order}
    np.savez_compressed(folder / CODEBOOK, names=np.array(book.names), codes=book.codes, **order)


def load_codebook(folder: Path) -> Codebook:
    with np.load(folder / CODEBOOK) as saved:
        return Codebook(tuple(saved["names"]), saved["codes"], saved.get("order"))


def save_molecules(folder: Path, molecules: pd.DataFrame | MoleculeTable) -> None:
    molecules = MoleculeTable.of(molecules)
    write_parquet(molecules, folder / MOLECULES)
    # Parquet drops the categories of an empty table, and genes with no call must keep their 0.
    write_json(folder / GENES, list(molecules.genes))


def load_molecules(folder: Path) -> MoleculeTable:
    return read_parquet(folder / MOLECULES, read_json(folder / GENES))


def save_masks(folder: Path, masks: Masks, unit: str) -> None:
    for part, raster in vars(masks).items():
        if raster:
            write_raster(folder / f"{part}.ome.zarr", raster, unit)


def load_masks(folder: Path) -> Masks:
    paths = {part: folder / f"{part}.ome.zarr" for part in ("nuclei", "cells", "bodies")}
    return Masks(**{part: read_raster(path) for part, path in paths.items() if path.exists()})


def load_cells(path: Path) -> AnnData:
    import anndata

    return anndata.read_h5ad(path)


def save_outlines(path: Path, outlines: pd.Series) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq
    import shapely

    schema = pa.schema({"cell_id": pa.int64(), "geometry": pa.binary()})
    with pq.ParquetWriter(path, schema, use_dictionary=False) as writer:
        for start in range(0, len(outlines), OUTLINES_AT_ONCE):
            some = outlines.iloc[start : start + OUTLINES_AT_ONCE]
            columns = [some.index.to_numpy(), shapely.to_wkb(some.to_numpy(object))]
            writer.write_table(pa.table(columns, schema))


def load_outlines(path: Path) -> pd.Series:
    import pyarrow.parquet as pq
    import shapely

    with pq.ParquetFile(path) as file:
        ids = file.read(["cell_id"])["cell_id"].to_numpy()
        batches = file.iter_batches(OUTLINES_AT_ONCE, columns=["geometry"])
        shapes = [shapely.from_wkb(one[0].to_numpy(zero_copy_only=False)) for one in batches]
    joined = np.concatenate([np.zeros(0, object), *shapes])
    return pd.Series(joined, pd.Index(ids.copy(), name="cell_id"), dtype=object)


def save_alignment(folder: Path, experiment: Experiment) -> None:
    """The tiles' origins, the images' warps, and what was not measured. No pixel is stored."""
    tiles = {
        tile.name: {"origin": [*map(int, tile.origin)], "shape": tile.shape, "flag": tile.flag}
        for tile in experiment.tiles
    }
    write_json(folder / "tiles.json", {"placement": experiment.placement, "tiles": tiles})
    rows = [
        {
            "tile": tile.name,
            **image._asdict(),
            "matrix": warp.matrix.ravel().astype(float),
            "dz": warp.dz,
            "tilt_y": warp.tilt[0],
            "tilt_x": warp.tilt[1],
            "bend": np.zeros(0) if warp.bend is None else warp.bend.ravel().astype(float),
            "bend_rows": 0 if warp.bend is None else warp.bend.shape[1],
            "bend_step": warp.bend_step,
            "residual_px": warp.residual_px,
            "arrows": warp.arrows.ravel().astype(float),
            "flag": warp.flag,
            "unmeasured": np.ravel(tile.unmeasured.get(image, np.zeros(0, bool))),
            "unmeasured_rows": len(tile.unmeasured.get(image, ())),
        }
        for tile in experiment.tiles
        for image, warp in tile.warps.items()
    ]
    pd.DataFrame(rows).to_parquet(folder / "warps.parquet")


def aligned_channels(folder: Path) -> set[str]:
    """The channels that have warps."""
    return set(pd.read_parquet(folder / "warps.parquet", columns=["channel"])["channel"])


def load_alignment(folder: Path, experiment: Experiment, *, relabelled: bool = False) -> Experiment:
    """The freshly opened experiment, with the stored origins and warps laid on it.

    Images that were `relabelled` since have no warps, so only their tiles' places are of use.
    """
    stored = read_json(folder / "tiles.json")
    warps: dict[str, dict[Image, Warp]] = {name: {} for name in stored["tiles"]}
    masks: dict[str, dict[Image, np.ndarray]] = {name: {} for name in warps}
    for row in pd.read_parquet(folder / "warps.parquet").itertuples():
        image = Image(row.round, row.channel, row.role)
        if rows := getattr(row, "unmeasured_rows", 0):  # format 1 has no such column
            masks[row.tile][image] = np.array(row.unmeasured, bool).reshape(rows, -1)
        warps[row.tile][image] = Warp(
            matrix=np.array(row.matrix).reshape(2, 3),
            dz=row.dz,
            tilt=(getattr(row, "tilt_y", 0.0), getattr(row, "tilt_x", 0.0)),  # older have none
            bend=np.array(row.bend).reshape(2, row.bend_rows, -1) if row.bend_rows else None,
            bend_step=row.bend_step,
            residual_px=row.residual_px,
            arrows=np.array(row.arrows).reshape(-1, 4),
            flag=row.flag,
        )
    fits = [
        tuple(entry.get("shape", tile.shape)) == tuple(tile.shape)  # format 1 has no shapes
        for tile in experiment.tiles
        if (entry := stored["tiles"].get(tile.name))
    ]
    now = {image[:2] for image in experiment.images}
    then = {image[:2] for own in warps.values() for image in own}
    if not (fits and all(fits)) or (then - now and now - then and not relabelled):
        raise InputError(
            "The images are now read as other tiles, rounds or channels than when they were "
            "registered: `napari-stx run` registers them again."
        )
    tiles = tuple(
        replace(
            tile,
            origin=tuple(entry["origin"]),
            flag=entry["flag"],
            warps=warps[tile.name],
            unmeasured={i: mask for i, mask in masks[tile.name].items() if i in tile.stacks},
        )
        for tile in experiment.tiles
        if (entry := stored["tiles"].get(tile.name))
    )
    return replace(experiment, tiles=tiles, placement=stored["placement"])
