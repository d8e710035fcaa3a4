"""Nuclei from a nuclear stain, by a small network that comes with the package."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np
from pydantic import PositiveFloat

from napari_stx.methods.registry import method
from napari_stx.methods.segment.bodies import with_bodies
from napari_stx.methods.segment.learned.inputs import WIDTH
from napari_stx.methods.segment.learned.scale import level_of, measure_width, stained_crops
from napari_stx.methods.segment.learned.segmenter import Segmenter, usual_sureness
from napari_stx.methods.segment.nuclei import check_width
from napari_stx.methods.segment.sampling import grey_step, stained_windows
from napari_stx.methods.segment.tiling import blank_like, segment_slide
from napari_stx.model.experiment import Experiment
from napari_stx.model.parameters import Advanced
from napari_stx.model.raster import Masks, Raster, as_raster
from napari_stx.model.work import record
from napari_stx.numerics.networks.runtime import Network, read_network, shipped

_HALO = 3  # widths: half of the widest nucleus, and what the network sees around its edge


@method(recommended=True, version=3)
def predict_nuclei(
    nuclear_stain: Raster,
    cell_stain: Raster | None = None,
    images: Experiment | None = None,
    *,
    diameter_um: PositiveFloat | None = None,
    model: Path | None = None,
    cell_bodies: bool = True,
    threshold: Advanced[PositiveFloat | None] = None,
) -> Masks:
    """U-Net: find nuclei in tissue or culture, flat or in a stack, with nothing to download.

    The network measures the size of the nuclei, says which pixels lie in one, and points each to
    its centre. In a stack it looks at the planes above and below, so that a mask ends where the
    nucleus does and not where its glow does.

    Parameters
    ----------
    nuclear_stain
        DAPI or the like, flat or a volume. NaN marks pixels that were not imaged.
    cell_stain, images
        Where the bodies of cultured cells may show: in a stain, or as a glow under the spots.
    diameter_um
        The width of a usual nucleus; those from a third to three times as wide are found. Raise
        it if nuclei fall to pieces, and lower it if small ones are missed.
    model
        A model that was taught your tissue, in place of the one that comes with napari-stx.
    cell_bodies
        Also outline whole cells, if their bodies clearly show on an empty ground.
    threshold
        Leave out nuclei that rise less than this above their background, in the image's own values.
        By default, those that noise could make.

    Returns
    -------
    Masks
        ``nuclei``, a lazy label image on the stain's grid, with ids from 1 in reading order,
        and ``bodies`` of the same ids if cultured cells were outlined.

    References
    ----------
    Stringer et al. (2021). Cellpose: a generalist algorithm for cellular segmentation. Nature
    Methods 18, 100-106.

    Examples
    --------
    >>> import napari_stx as stx
    >>> sample = stx.simulate.experiment(128)
    >>> stain = sample.images.tiles[0].raw(sample.images.with_role("nuclei")[0])[0]
    >>> int(stx.predict_nuclei(stain).nuclei.data.max())
    4
    """
    stain = as_raster(nuclear_stain)
    backend = fit_segmenter(stain, nuclei_network(model), diameter_um, threshold)
    if backend is None:
        return Masks(nuclei=blank_like(stain))
    record(diameter_um=backend.width * stain.pixel_um)
    nuclei = segment_slide(
        backend,
        [stain],
        "Finding nuclei",
        halo=int(_HALO * backend.width),
        align=backend.block,
        bytes_per_pixel=16 + 80 * backend.zoom**2 / (backend.binning if stain.data.ndim > 2 else 1),
    )
    return with_bodies(nuclei, backend.width, cell_stain, images if cell_bodies else None)


def nuclei_network(model: Path | None = None) -> Network:
    """The user's model, or else the shipped one."""
    return (
        read_network(Path(model), "nuclei") if model else shipped(Path(__file__).parent, "nuclei")
    )


def fit_segmenter(
    stain: Raster, network: Network, diameter_um: float | None, threshold: float | None = None
) -> Segmenter | None:
    """The network with this slide's scale and brightness; None if the stain shows no nuclei."""
    samples = stained_windows(stain)
    planes = [sample.pixels for sample in samples]
    if not planes:
        return None
    known = diameter_um / stain.pixel_um if diameter_um else taught_width(network, stain)
    width = known or measure_width(planes)
    if width is None:
        return None
    if not known:
        check_width(width, stain.pixel_um)
    level, depth = level_of(planes, WIDTH / width), stain.plane_um / stain.pixel_um
    # Noise alone lies about its own spread above the floor, and so does one step of grey.
    noise = float(np.median([sample.noise for sample in samples])) * min(WIDTH / width, 1)
    if level < 1.7 * noise:
        return None
    threshold = threshold or max(1.7 * noise, 1.25 * grey_step(samples))
    padded = all(np.nanmin(plane) > 5 * noise for plane in planes)
    segmenter = Segmenter(network, width, max(level, 2.5 * noise), depth, threshold, padded)
    if stain.data.ndim == 3 and stain.data.shape[0] > 1:
        return segmenter
    # In blurred or packed tissue the network is less sure of every nucleus, and less is asked.
    usual = usual_sureness(network, stained_crops(planes, WIDTH / width))
    return replace(segmenter, surest=float(np.clip(usual - 0.26, 0.33, segmenter.surest)))


def taught_width(network: Network, stain: Raster) -> float | None:
    """The width in pixels of the nuclei that a model was taught, if it is not to be measured."""
    if "width_px" not in network.facts:
        return None
    width, pixel_um = float(network.facts["width_px"]), float(network.facts["pixel_um"])
    # A pixel size of 1 is an unknown one, and then the magnification is taken to be the same.
    return width if 1 in (pixel_um, stain.pixel_um) else width * pixel_um / stain.pixel_um
