"""Nuclei and whole cells from Cellpose 3 or 4."""

from __future__ import annotations

import functools
import hashlib
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat

from napari_stx.methods.registry import method
from napari_stx.methods.segment.cellpose.weights import check_weights, find_weights, major_version
from napari_stx.methods.segment.filters import link_planes
from napari_stx.methods.segment.learned import predict_nuclei
from napari_stx.methods.segment.learned.scale import measure_width
from napari_stx.methods.segment.nuclei import check_width, nucleus_width
from napari_stx.methods.segment.sampling import Sample, sample_stain, stained_level
from napari_stx.methods.segment.tiling import blank_like, grow_slide, on_one_grid, segment_slide
from napari_stx.model.errors import InputError
from napari_stx.model.parameters import Advanced, Hint
from napari_stx.model.raster import Masks, Raster, as_raster
from napari_stx.model.work import check_cancelled, progress, record

_Model = Annotated[str | None, Hint.FILE]
Logit = Annotated[float, Field(ge=-6, le=6)]

# PyTorch spreads one patch over all cores or the GPU, so patches take turns.
_LOCK = threading.Lock()


@method(needs="cellpose", version=2)
def cellpose_nuclei(
    nuclear_stain: Raster,
    *,
    model: _Model = None,
    diameter_um: PositiveFloat | None = None,
    flow_threshold: Advanced[NonNegativeFloat] = 0.4,
    cellprob_threshold: Advanced[Logit] = 0.0,
    flows_3d: Advanced[bool] = False,
    gpu: Advanced[bool] = True,
) -> Masks:
    """Find nuclei with Cellpose's neural network.

    Parameters
    ----------
    nuclear_stain
        DAPI or the like, flat or a volume.
    model
        One of Cellpose's names, which is downloaded once, or the path of your own model. By
        default ``nuclei`` in version 3, and Cellpose-SAM in version 4.
    diameter_um
        The width of a usual nucleus.
    flow_threshold
        Masks whose flows err by more are dropped; raise it to keep odd shapes. 0 keeps all.
    cellprob_threshold
        Lower it for more and larger masks.
    flows_3d
        In a volume, run the network along all three axes, instead of joining the masks of each
        plane. It is slower, and needs closely spaced planes.
    gpu
        Use a GPU if there is one.

    Returns
    -------
    Masks
        ``nuclei``, a lazy label image on the stain's grid.

    References
    ----------
    Stringer, Wang, Michaelos and Pachitariu (2021) Cellpose. Nature Methods 18, 100-106.
    Pachitariu, Rariden and Stringer (2025) Cellpose-SAM. bioRxiv 2025.04.28.651001.

    Examples
    --------
    >>> import napari_stx as stx
    >>> images = stx.simulate.experiment(128).images
    >>> stain = images.tiles[0].raw(images.with_role("nuclei")[0])[0]
    >>> masks = stx.cellpose_nuclei(stain)  # doctest: +SKIP
    """
    options = _Options(flow_threshold, cellprob_threshold, flows_3d, gpu)
    stains = [as_raster(nuclear_stain)]
    return Masks(nuclei=_segment(stains, model or _default("nuclei"), diameter_um, options))


@method(needs="cellpose", version=2)
def cellpose_cells(
    cell_stain: Raster,
    nuclear_stain: Raster | None = None,
    *,
    model: _Model = None,
    diameter_um: PositiveFloat | None = None,
    flow_threshold: Advanced[NonNegativeFloat] = 0.4,
    cellprob_threshold: Advanced[Logit] = 0.0,
    flows_3d: Advanced[bool] = False,
    gpu: Advanced[bool] = True,
) -> Masks:
    """Find whole cells with Cellpose's neural network.

    Parameters
    ----------
    cell_stain
        A stain of the cytoplasm or the membrane, flat or a volume.
    nuclear_stain
        The network's second channel, on the same grid. What `predict_nuclei` finds of it within a
        cell is that cell's nucleus.
    model
        One of Cellpose's names, which is downloaded once, or the path of your own model. By
        default ``cyto3`` in version 3, and Cellpose-SAM in version 4.
    diameter_um
        The width of a usual cell. By default twice that of a nucleus, or with no nuclear stain,
        that of the cell stain's bright patches; give it if you have only a membrane stain.
    flow_threshold
        Masks whose flows err by more are dropped; raise it to keep odd shapes. 0 keeps all.
    cellprob_threshold
        Lower it for more and larger masks.
    flows_3d
        In a volume, run the network along all three axes, instead of joining the masks of each
        plane. It is slower, and needs closely spaced planes.
    gpu
        Use a GPU if there is one.

    Returns
    -------
    Masks
        ``cells``, a lazy label image, and with a nuclear stain ``nuclei`` of the same ids.

    References
    ----------
    Stringer and Pachitariu (2025) Cellpose3. Nature Methods 22, 592-599.
    Pachitariu, Rariden and Stringer (2025) Cellpose-SAM. bioRxiv 2025.04.28.651001.

    Examples
    --------
    >>> import napari_stx as stx
    >>> images = stx.simulate.experiment(128, cell_stain=True).images
    >>> stains = [images.tiles[0].raw(images.with_role(role)[0])[0] for role in ("cells", "nuclei")]
    >>> masks = stx.cellpose_cells(*stains)  # doctest: +SKIP
    """
    options = _Options(flow_threshold, cellprob_threshold, flows_3d, gpu)
    model = model or _default("cyto3")
    if nuclear_stain is None:
        stains = [as_raster(cell_stain)]
        return Masks(cells=_segment(stains, model, diameter_um, options, has_nuclei=False))
    nuclear_stain, cell_stain = on_one_grid(nuclear_stain, cell_stain)
    find_weights(model)  # a wrong name is refused before any long work
    nuclei = predict_nuclei(nuclear_stain).widest
    cells = _segment([cell_stain, nuclear_stain], model, diameter_um, options)
    return Masks(grow_slide(_within, [cells, nuclei], "Pairing nuclei with cells", halo=0), cells)


@dataclass(frozen=True)
class _Options:
    flow_threshold: float
    cellprob_threshold: float
    flows_3d: bool
    gpu: bool


def _default(in_version_3: str) -> str:
    from cellpose import models

    return in_version_3 if major_version() < 4 else models.MODEL_NAMES[0]


def _within(cells: np.ndarray, nuclei: np.ndarray) -> np.ndarray:
    return cells * (nuclei > 0)


def _segment(
    stains: list[Raster],
    model: str,
    diameter_um: float | None,
    options: _Options,
    *,
    has_nuclei: bool = True,
) -> Raster:
    path, first = find_weights(model), stains[0]
    check_weights(path)
    samples = [sample_stain(stain) for stain in stains]
    if not samples[0]:
        return blank_like(first)
    samples = [one for one in samples if one]
    if diameter_um:
        width = diameter_um / first.pixel_um
    else:
        # The network of scale knows only nuclei.
        nuclear = len(samples) == len(stains) and has_nuclei
        learned = measure_width([one.pixels for one in samples[-1]]) if nuclear else None
        width = len(samples) * (learned or nucleus_width(samples[-1]))
        check_width(width / len(samples), first.pixel_um)
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    ranges = tuple(_range(one) for one in samples)
    network = _Network(path, digest, options, ranges, width, first.plane_um / first.pixel_um)
    try:
        progress("Loading Cellpose")
        device = _load(path, digest, options.gpu).device.type
        record(model=model, model_sha256=digest, device=device, diameter_um=width * first.pixel_um)
        # Cellpose resizes each patch until its cells are 30 pixels wide.
        size = 200 * max(1.0, (30 / width) ** 2)
        return segment_slide(
            network,
            stains[: len(samples)],
            "Running Cellpose",
            halo=int(2.5 * width),
            bytes_per_pixel=size,
        )
    finally:
        _load.cache_clear()


def _range(samples: list[Sample]) -> tuple[float, float]:
    """Cellpose's 1st and 99th percentiles, but of the slide: an empty patch is not stretched."""
    pixels = np.hstack([sample.pixels[~np.isnan(sample.pixels)] for sample in samples])
    low, high = np.percentile(pixels, [1, 99])
    return float(low), float(max(high, low + stained_level([pixels - low])))


@functools.lru_cache(1)
def _load(path: Path, digest: str, gpu: bool) -> Any:
    """The network. `digest` tells the cache when the file has changed."""
    from cellpose import core, models

    device, on_gpu = core.assign_device(gpu=gpu)
    # Most CPUs only emulate 16-bit floats, and slowly.
    precision = {"use_bfloat16": on_gpu} if major_version() >= 4 else {}
    try:
        return models.CellposeModel(pretrained_model=str(path), device=device, **precision)
    except (RuntimeError, ValueError, NameError) as error:
        raise InputError(
            f"Cellpose could not load {path} ({' '.join(str(error).split())[:200]}): "
            "give a model that opens in Cellpose itself."
        ) from error


@dataclass(frozen=True)
class _Network:
    """Labels one patch. Lengths are in pixels."""

    path: Path
    digest: str
    options: _Options
    ranges: tuple[tuple[float, float], ...]
    width: float
    depth: float

    def __call__(self, *patches: np.ndarray) -> np.ndarray:
        image = np.stack(patches, -1).astype(np.float32)
        known = np.isfinite(image)
        low, high = np.array(self.ranges, np.float32).T
        image = np.where(known, (image - low) / (high - low), np.float32(0))
        if image.max() < 0.1:
            return np.zeros(patches[0].shape, np.int32)
        if self.options.flows_3d and image.ndim == 4 and len(image) > 1:
            labels = self._evaluate(image, z_axis=0, do_3D=True, anisotropy=self.depth)
        else:
            planes = image.reshape(-1, *image.shape[-3:])
            labels = link_planes([self._evaluate(plane) for plane in planes])
        return labels.reshape(patches[0].shape) * known[..., 0]

    def _evaluate(self, image: np.ndarray, **keywords: Any) -> np.ndarray:
        single = image.shape[-1] == 1
        if major_version() < 4:
            keywords["channels"] = [1, 0 if single else 2]
        with _LOCK:
            check_cancelled()
            labels = _load(self.path, self.digest, self.options.gpu).eval(
                # An explicit second channel keeps Cellpose from guessing which axis is which.
                np.concatenate([image, np.zeros_like(image)], -1) if single else image,
                channel_axis=image.ndim - 1,
                normalize=False,
                diameter=self.width,
                flow_threshold=self.options.flow_threshold,
                cellprob_threshold=self.options.cellprob_threshold,
                max_size_fraction=1.0,
                **keywords,
            )[0]
        return labels.reshape(image.shape[:-1])
