"""MERlin's pixel-based decoding: each pixel's nearest codeword, then connected components."""

from __future__ import annotations

from typing import Annotated

import numpy as np
from pydantic import Field, PositiveFloat

from napari_stx.methods.decode.classic.common import Filter, Reader, decode
from napari_stx.methods.decode.error_rate import ErrorRate
from napari_stx.methods.registry import method
from napari_stx.model.codebook import Codebook
from napari_stx.model.experiment import Experiment, Tile
from napari_stx.model.molecule_table import MoleculeTable, in_parts
from napari_stx.model.parameters import Advanced
from napari_stx.model.raster import Array
from napari_stx.model.tasks import Arrays
from napari_stx.numerics.windows import Window

_BLOCK = 4096


@method(version=3)
@in_parts
def decode_pixels(
    images: Experiment | Array,
    codebook: Codebook,
    *,
    error_rate: ErrorRate = 0.05,
    filter: Filter = "richardson_lucy",
    max_distance: Advanced[Annotated[float, Field(gt=0, le=1.4)]] = 0.5176,
    min_intensity: Advanced[PositiveFloat] = 0.2,
) -> MoleculeTable:
    """MERlin: give each pixel its nearest codeword, and join touching pixels of one word.

    Parameters
    ----------
    images
        Aligned images: an experiment, or (round, channel, [z,] y, x) pixels.
    codebook
        The images that each gene shines in.
    error_rate
        The highest misidentification rate to accept: calls per blank codeword over calls per gene
        codeword.
    filter
        How the background is removed.
    max_distance
        The farthest that a pixel may lie from its word, both scaled to length one. The default is
        the distance at which one bit of four is lost.
    min_intensity
        The faintest pixel to decode, as a share of the typical molecule's peak.

    Returns
    -------
    DataFrame
        A row for each call, with its ``gene``, ``quality`` and ``intensity``, and why it is
        ``rejected``, if it is.

    References
    ----------
    Moffitt et al. (2016). High-throughput single-cell gene-expression profiling with multiplexed
    error-robust fluorescence in situ hybridization. PNAS 113, 11046-11051.
    Xia et al. (2019). Spatial transcriptome profiling by MERFISH reveals subcellular RNA
    compartmentalization and cell cycle-dependent gene expression. PNAS 116, 19490-19499.

    Examples
    --------
    >>> import napari_stx as stx
    >>> sample = stx.simulate.experiment(96, code="merfish")
    >>> sample.score(stx.decode_pixels(sample.aligned, sample.codebook)).precision > 0.9
    True
    """
    return decode(images, codebook, filter, error_rate, _decode_window, max_distance, min_intensity)


def nearest_words(traces: np.ndarray, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each trace's nearest code and its distance, with both at length one over the images seen.

    `traces` is (pixels, images). The distance is infinite where two words are equally near.
    """
    flat = codes.reshape(len(codes), -1).T.astype(np.float32)
    word, distance = np.zeros(len(traces), np.int32), np.zeros(len(traces), np.float32)
    for start in range(0, len(traces), _BLOCK):
        part = slice(start, start + _BLOCK)
        unit = np.fmax(traces[part], 0)
        unit /= np.maximum(np.linalg.norm(unit, axis=1, keepdims=True), 1e-20)
        bits = np.isfinite(traces[part]).astype(np.float32) @ flat
        # One bit is no barcode: any stray spot would match it.
        cosine = unit @ flat * (bits > 1) / np.sqrt(np.maximum(bits, 1))
        best = cosine.max(1)
        tied = (cosine >= best[:, None] - 1e-6).sum(1) > 1
        word[part] = cosine.argmax(1)
        distance[part] = np.where(tied, np.inf, np.sqrt(np.maximum(2 - 2 * best, 0)))
    return word, distance


def _decode_window(
    tile: Tile, window: Window, reader: Reader, max_distance: float, min_intensity: float
) -> Arrays:
    from skimage.measure import label

    stack = reader.read(tile, window)
    size, traces = stack.shape[2:], stack.reshape(len(reader.images), -1)
    weight = reader.codes.sum((1, 2)).mean()
    amplitude = np.sqrt(sum(np.fmax(one, 0) ** 2 for one in traces) / weight)
    voxels = np.flatnonzero(amplitude > min_intensity)
    word, distance = nearest_words(traces[:, voxels].T, reader.codes)
    near = distance <= max_distance
    voxels, word, distance = voxels[near], word[near], distance[near]
    decoded = np.zeros(size, np.int32)
    decoded.flat[voxels] = word + 1
    molecule = label(decoded).flat[voxels] - 1

    area, intensity = np.bincount(molecule), np.bincount(molecule, amplitude[voxels])
    words, nearest = np.zeros(len(area), np.int32), np.full(len(area), np.inf, np.float32)
    words[molecule] = word
    np.minimum.at(nearest, molecule, distance)
    sums = (np.bincount(molecule, at * amplitude[voxels]) for at in np.unravel_index(voxels, size))
    z, y, x = (total / intensity for total in sums)
    known = reader.calibration
    size_in_spots = area / known.sigma**2 / max(2 * known.sigma_z, 1)
    # MERlin's three features: area, least distance and mean intensity.
    return {
        "z": z,
        "y": y,
        "x": x,
        "word": words,
        "reason": np.zeros(len(area), np.int8),
        "score": 1 + 2 * np.log(size_in_spots, dtype=np.float32),
        "margin": 20 * (0.6 - nearest),
        "amplitude": (intensity / area).astype(np.float32),
        "weakest": 1 - nearest,
        "surplus": nearest,
        "offset": np.ones(len(area), np.float32),
    }
