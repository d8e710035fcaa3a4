"""SpatialData stores, in and out, through the spatialdata library."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import shapely

from napari_stx.io import polygons, text
from napari_stx.io.columns import columns_of, named_columns, sample_columns
from napari_stx.io.options import Options
from napari_stx.io.raw.names import role_of
from napari_stx.io.vendors import matrices
from napari_stx.io.vendors.cells import Cells, cell_names
from napari_stx.io.vendors.common import dataset, part_tissues
from napari_stx.io.vendors.molecules import from_table, with_genes
from napari_stx.io.vendors.spots import to_counts
from napari_stx.io.vendors.tissues import sample_names, tissue_columns
from napari_stx.model.atomic import replacing
from napari_stx.model.dataset import Dataset
from napari_stx.model.errors import InputError
from napari_stx.model.molecules import passing
from napari_stx.model.raster import Masks, Raster
from napari_stx.model.work import warn

if TYPE_CHECKING:
    from anndata import AnnData


def _library(path: Path) -> Any:
    try:
        import spatialdata
    except ModuleNotFoundError as error:
        raise InputError(
            f"{path} needs the spatialdata library: pip install 'napari-stx[spatialdata]'."
        ) from error
    return spatialdata


def is_store(path: Path) -> bool:
    """Whether a Zarr store is SpatialData."""
    notes = [path / name for name in ("zarr.json", ".zattrs") if (path / name).is_file()]
    return any("spatialdata_attrs" in str(text.read_json(one)) for one in notes) or any(
        (path / name).is_dir() for name in ("points", "shapes")
    )


def write_spatialdata(
    path: Path,
    *,
    molecules: pd.DataFrame | None,
    cells: AnnData | None,
    masks: Masks | None,
    outlines: pd.Series | None,
    unit: str,
) -> None:
    """Write the points ``molecules``, shapes ``cells``, labels ``*_mask`` and a ``table``.

    All lie in the coordinate system "global". An earlier store at `path` is replaced.
    """
    path = Path(path)
    library = _library(path)
    if path.exists() and not (path.is_dir() and (is_store(path) or not any(path.iterdir()))):
        raise InputError(f"{path} holds something else: choose another name.")
    models, elements = library.models, {}
    if molecules is not None and len(points := passing(molecules)):
        points = points.drop(columns="rejected", errors="ignore").reset_index(drop=True)
        axes = {axis: axis for axis in "xyz" if axis != "z" or points["z"].any()}
        points = points if "z" in axes else points.drop(columns="z")
        elements["molecules"] = models.PointsModel.parse(
            points, coordinates=axes, feature_key="gene"
        )
    for kind in ("nuclei", "cells"):
        if raster := getattr(masks, kind, None):
            elements[f"{kind}_mask"] = _labels(library, raster)
    if (shapes := _shapes(cells, outlines)) is not None:
        elements["cells"] = models.ShapesModel.parse(shapes)
        if cells is not None:
            table = cells.copy()
            table.obs["region"] = pd.Categorical(["cells"] * table.n_obs)
            library.sanitize_table(table)  # It refuses column names such as CD4+.
            keys = {"region": "cells", "region_key": "region", "instance_key": "cell_id"}
            table.uns.pop("spatialdata_attrs", None)
            elements["table"] = models.TableModel.parse(table, **keys)
    store = library.SpatialData.init_from_elements(elements, attrs={"unit": unit})
    with replacing(path) as target:
        store.write(target)


def _labels(library: Any, raster: Raster) -> Any:
    import dask.array as da

    axes = tuple("zyx"[-raster.data.ndim :])
    # SpatialData counts from a pixel's corner, and we from its centre.
    corner = np.subtract(raster.translate, np.divide(raster.scale, 2))
    moves = library.transformations
    place = moves.Sequence([moves.Scale(list(raster.scale), axes), moves.Translation(corner, axes)])
    data = da.asarray(raster.data).rechunk(2048)
    model = library.models.Labels2DModel if len(axes) == 2 else library.models.Labels3DModel
    return model.parse(data, dims=axes, transformations={"global": place})


def _shapes(cells: AnnData | None, outlines: pd.Series | None) -> Any:
    """A shape for every cell: its outline, or else a small disc."""
    from geopandas import GeoDataFrame

    drawn = None if outlines is None else outlines[shapely.area(outlines.to_numpy(object)) > 0]
    if cells is None or not cells.n_obs:
        return (
            None
            if drawn is None or not len(drawn)
            else GeoDataFrame(geometry=list(drawn), index=drawn.index)
        )
    ids, xy = cells.obs["cell_id"].to_numpy(), np.asarray(cells.obsm["spatial"])[:, :2]
    radius = float(np.sqrt(np.ptp(xy, axis=0).prod() / len(xy))) / 4 or 1.0
    if drawn is None:
        return GeoDataFrame({"radius": radius}, geometry=shapely.points(xy), index=ids)
    shapes = drawn.reindex(ids).to_numpy(object, copy=True)
    bare = pd.isna(shapes)
    shapes[bare] = shapely.buffer(shapely.points(xy[bare]), radius / 4, quad_segs=2)
    return GeoDataFrame(geometry=shapes, index=ids)


def read_spatialdata(path: Path, options: Options) -> Dataset:
    """The largest table with its shapes, the largest set of points, and a nuclear stain."""
    library = _library(path)
    with text.reading(path):
        store = library.read_zarr(path)
    cells, frame = Cells(), _Frame(library, store, options)
    if store.tables:
        _add_table(cells, store, frame, path)
    if frame.points is not None:
        table = frame.points.compute().reset_index(drop=True)
        table.attrs = {"path": path}
        feature = frame.points.attrs.get("spatialdata_attrs", {}).get("feature_key")
        given = named_columns(options)
        wanted = given.pop("sample", None)
        columns = columns_of(table, ({"gene": feature} if feature else {}) | given)
        if "gene" not in columns:
            raise InputError(f"The points of {path} have no genes: give --columns 'gene=NAME'.")
        for name in {"gene", "cell", "tile", "sample", "is_control", "is_gene"} & set(columns):
            table[columns[name]] = text.labels(table[columns[name]])
        table, known = with_genes(table, columns), columns.pop("sample", None)
        cells.molecules = from_table(table, columns, options)
        if wanted is None:
            used = [column for name, column in columns.items() if name != "tile"]
            xy, genes = cells.molecules[["x", "y"]].to_numpy(), cells.molecules["gene"]
            samples = tissue_columns(table.drop(columns=used), xy, known, genes, options)
        else:
            samples = sample_columns(map(str, table), wanted, path)
        if samples:
            cells.molecules["sample"] = sample_names(table, samples)
        cells.molecules[["x", "y"]] = frame.place(
            frame.points, cells.molecules[["x", "y"]].to_numpy()
        )
        if "cell" in cells.molecules:
            names = cell_names(cells.molecules, per_field=False)
            cells.molecules["cell"] = names.map(lambda name: frame.names.get(name, name)).astype(
                "category"
            )
    part_tissues(cells, options)
    files = sorted(
        file for file in path.rglob("*") if file.suffix in (".json", ".parquet") and file.is_file()
    )
    return dataset("SpatialData", cells, files or [path], frame.unit, **_stain(store, frame))


class _Frame:
    """The coordinates that all is brought into: the points' own, which vendors keep in um."""

    def __init__(self, library: Any, store: Any, options: Options) -> None:
        self.library, self.names = library, {}  # type: ignore[var-annotated]
        self.points = max(store.points.values(), key=len, default=None)
        micrometres = store.attrs.get("unit") == "um"
        self.step = 1.0 if micrometres else options.pixel_size_um or 1.0
        self.unit: Any = "um" if micrometres or options.pixel_size_um else "px"
        systems = self._moves(self.points) if self.points is not None else store.coordinate_systems
        self.system = "global" if "global" in systems else min(systems, default="global")

    def _moves(self, element: Any) -> dict[str, Any]:
        return self.library.transformations.get_transformation(element, get_all=True)

    def matrix(self, element: Any) -> np.ndarray | None:
        """The affine matrix from an element's (x, y) to ours, if the two are linked."""

        def to_system(one: Any) -> np.ndarray:
            axes = tuple(self.library.models.get_axes_names(one))
            full = self._moves(one)[self.system].to_affine_matrix(axes, axes)
            return full[np.ix_(*[[axes.index("x"), axes.index("y"), -1]] * 2)]

        if self.system not in self._moves(element):
            return None
        back = np.eye(3) if self.points is None else np.linalg.inv(to_system(self.points))
        return np.diag([self.step, self.step, 1]) @ back @ to_system(element)

    def place(self, element: Any, xy: np.ndarray) -> np.ndarray:
        """An element's (x, y) as ours."""
        matrix = self.matrix(element)
        return xy * self.step if matrix is None else xy @ matrix[:2, :2].T + matrix[:2, 2]


def _add_table(cells: Cells, store: Any, frame: _Frame, path: Path) -> None:
    from napari_stx.model.labels import trace_outlines

    data = matrices.with_raw_counts(max(store.tables.values(), key=len).copy(), path)
    to_counts(data, path)
    link = data.uns.get("spatialdata_attrs", {})
    regions = [name for name in np.atleast_1d(link.get("region", [])) if name in store]
    cells.matrix = matrices.annotated(data.X, list(data.obs_names), list(data.var_names))
    obs = data.obs.drop(columns=["x", "y", "z", "cell_id"], errors="ignore")
    tables, drawn = [], []
    for region in regions:
        rows = data.obs[data.obs[link["region_key"]] == region]
        names = dict(zip(map(str, rows[link["instance_key"]]), rows.index, strict=True))
        frame.names |= names if len(regions) == 1 else {}
        element = store[region]
        if region in store.shapes:
            shapes = pd.Series(element.geometry.to_numpy(), element.index, dtype=object)
        else:
            shapes = trace_outlines(Raster(_finest(element).data, origin_um=(0.5, 0.5)))
        shapes = shapes.set_axis([names.get(str(one)) for one in shapes.index])
        shapes = shapes[shapes.index.notna()]
        placed = shapely.transform(
            shapes.to_numpy(object), lambda xy, e=element: frame.place(e, xy)
        )  # type: ignore[misc]
        centres = shapely.get_coordinates(shapely.centroid(placed))
        tables.append(pd.DataFrame(centres, shapes.index, ["x", "y"]))
        drawn.append(polygons.largest(placed, shapes.index))
    if not tables and "spatial" in data.obsm:
        tables = [pd.DataFrame(data.obsm["spatial"][:, :2] * frame.step, obs.index, ["x", "y"])]
    if len(regions) > 1 and len(store.coordinate_systems) > 1 and "sample" not in obs:
        obs["sample"] = data.obs[link["region_key"]]
    cells.table = obs.join(pd.concat(tables), how="inner") if tables else None
    cells.outlines = pd.concat(drawn) if any(map(len, drawn)) else None


def _finest(element: Any) -> Any:
    return element if hasattr(element, "data") else next(iter(element["scale0"].values()))


def _stain(store: Any, frame: _Frame) -> dict[str, Raster]:
    found: dict[str, Raster] = {}
    for name, element in store.images.items():
        image, matrix = _finest(element), frame.matrix(element)
        upright = matrix is not None and np.allclose(matrix[:2, :2], abs(matrix[0, 0]) * np.eye(2))
        for at, channel in enumerate(map(str, image.coords["c"].values)):
            role = role_of(channel if len(image) > 1 else f"{channel} {name}")
            key = {"nuclei": "nuclear_stain", "cells": "cell_stain"}.get(role)
            if key and matrix is not None and upright:
                step = float(matrix[0, 0])
                origin = float(matrix[1, 2] + step / 2), float(matrix[0, 2] + step / 2)
                found.setdefault(key, Raster(image.data[at], step, origin_um=origin))
            elif key:
                warn(f"The image {name} is turned against the molecules, and is not used.")
    return found
