"""How each thing that passes between steps is stored: Parquet, h5ad, OME-Zarr and JSON."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from napari_stx.model import results as kinds
from napari_stx.model.experiment import Experiment, Image
from napari_stx.model.molecules import as_molecules
from napari_stx.model.raster import Masks
from napari_stx.model.results import Map, Result
from napari_stx.model.warp import Warp
from napari_stx.pipeline.rasters import read_raster, write_raster

_KINDS = {
    kind.__name__: kind
    for kind in (kinds.Table, kinds.CellValues, kinds.GeneTable, kinds.PairMatrix, kinds.Curves)
}


def save(folder: Path, name: str, value: Any, unit: str) -> None:
    """Store one of a step's outputs in its folder."""
    if name == "images":
        _save_alignment(folder, value)
    elif name == "molecules":
        value.to_parquet(folder / "molecules.parquet", index=False)
        # Parquet drops the categories of an empty table, and genes with no call must keep their 0.
        _write_json(folder / "genes.json", list(value["gene"].cat.categories))
    elif name == "masks":
        for part in ("nuclei", "cells"):
            if raster := getattr(value, part):
                write_raster(folder / f"{part}.ome.zarr", raster, unit)
    elif name == "cells":
        from napari_stx.io.export import write_h5ad

        write_h5ad(value, folder / "cells.h5ad")
    elif name.endswith("outlines"):
        import shapely

        shapes = shapely.to_wkb(value.to_numpy(object))
        table = pd.DataFrame({"cell_id": value.index, "geometry": shapes})
        table.to_parquet(folder / f"{name}.parquet", index=False)
    else:
        _save_results(folder, value, unit)


def load(folder: Path, name: str) -> Any:
    """Read back what `save` stored. For images, see `load_alignment`."""
    if name == "molecules":
        genes = _read_json(folder / "genes.json")
        return as_molecules(_read_by_column(folder / "molecules.parquet"), genes)
    if name == "masks":
        paths = {part: folder / f"{part}.ome.zarr" for part in ("nuclei", "cells")}
        return Masks(**{part: read_raster(path) for part, path in paths.items() if path.exists()})
    if name == "cells":
        import anndata

        return anndata.read_h5ad(folder / "cells.h5ad")
    if name.endswith("outlines"):
        import shapely

        table = pd.read_parquet(folder / f"{name}.parquet")
        shapes = shapely.from_wkb(table["geometry"].to_numpy(object))
        return pd.Series(shapes, table["cell_id"], dtype=object)
    entries = _read_json(folder / "results.json")
    return {name: _load_result(folder, entry) for name, entry in entries.items()}


def _read_by_column(path: Path) -> pd.DataFrame:
    """A large table, which read at once would take thrice its memory."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    with pq.ParquetFile(path) as file:
        columns = {}
        for name in file.schema_arrow.names:
            columns[name] = file.read([name]).to_pandas()[name]
            pa.default_memory_pool().release_unused()
    return pd.DataFrame(columns, copy=False)


def _write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=1), "utf-8")


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def _save_results(folder: Path, results: Mapping[str, Result], unit: str) -> None:
    entries = {}
    for number, (name, result) in enumerate(results.items()):
        if isinstance(result, Map):
            file = f"result{number}.ome.zarr"
            write_raster(folder / file, result.raster, unit)
        else:
            file = f"result{number}.parquet"
            result.table.rename(columns=str).to_parquet(folder / file)
        options = {
            f.name: getattr(result, f.name)
            for f in fields(result)
            if f.kw_only and f.name != "extras"
        }
        if "roles" in options:
            options["roles"] = vars(options["roles"])
        entries[name] = {"kind": type(result).__name__, "file": file, "options": options}
    _write_json(folder / "results.json", entries)


def _load_result(folder: Path, entry: Mapping[str, Any]) -> Result:
    path, options = folder / Path(entry["file"]).name, entry["options"]
    if entry["kind"] in ("Map", "RgbPicture"):
        return getattr(kinds, entry["kind"])(read_raster(path), **options)
    options["roles"] = kinds.Roles(**options["roles"])
    return _KINDS[entry["kind"]](pd.read_parquet(path), **options)


def _save_alignment(folder: Path, experiment: Experiment) -> None:
    tiles = {
        tile.name: {"origin": [*map(int, tile.origin)], "flag": tile.flag}
        for tile in experiment.tiles
    }
    _write_json(folder / "tiles.json", {"placement": experiment.placement, "tiles": tiles})
    rows = [
        {
            "tile": tile.name,
            **image._asdict(),
            "matrix": warp.matrix.ravel().astype(float),
            "dz": warp.dz,
            "bend": np.zeros(0) if warp.bend is None else warp.bend.ravel().astype(float),
            "bend_rows": 0 if warp.bend is None else warp.bend.shape[1],
            "bend_step": warp.bend_step,
            "residual_px": warp.residual_px,
            "arrows": warp.arrows.ravel().astype(float),
            "flag": warp.flag,
        }
        for tile in experiment.tiles
        for image, warp in tile.warps.items()
    ]
    pd.DataFrame(rows).to_parquet(folder / "warps.parquet")


def load_alignment(folder: Path, experiment: Experiment) -> Experiment:
    """The freshly opened experiment, with the stored origins and warps laid on it."""
    stored = _read_json(folder / "tiles.json")
    warps: dict[str, dict[Image, Warp]] = {name: {} for name in stored["tiles"]}
    for row in pd.read_parquet(folder / "warps.parquet").itertuples():
        warps[row.tile][Image(row.round, row.channel, row.role)] = Warp(
            matrix=np.array(row.matrix).reshape(2, 3),
            dz=row.dz,
            bend=np.array(row.bend).reshape(2, row.bend_rows, -1) if row.bend_rows else None,
            bend_step=row.bend_step,
            residual_px=row.residual_px,
            arrows=np.array(row.arrows).reshape(-1, 4),
            flag=row.flag,
        )
    tiles = tuple(
        replace(tile, origin=tuple(entry["origin"]), flag=entry["flag"], warps=warps[tile.name])
        for tile in experiment.tiles
        if (entry := stored["tiles"].get(tile.name))
    )
    return replace(experiment, tiles=tiles, placement=stored["placement"])
