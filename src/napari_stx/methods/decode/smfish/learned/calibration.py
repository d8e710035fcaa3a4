"""The size and height of each image's molecules, measured on those that the network finds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from napari_stx.methods.decode.pixels import local_maxima, values_at
from napari_stx.methods.decode.smfish.calibration import ENOUGH, calibrate, sample_windows
from napari_stx.methods.decode.smfish.detection import grey_step_of, read_filled, unmixed
from napari_stx.methods.decode.smfish.laplacian import LoGFilter
from napari_stx.methods.decode.smfish.learned.inputs import DEEPEST, WIDEST
from napari_stx.methods.decode.smfish.learned.peaks import Peaks, SpotNetwork
from napari_stx.methods.decode.smfish.learned.photometry import fit_peaks, shapes, summed_light
from napari_stx.methods.decode.smfish.thresholds import single_and_cluster
from napari_stx.model.experiment import Experiment, Image, Tile
from napari_stx.model.tasks import Arrays, run_tasks
from napari_stx.numerics.networks.runtime import Network
from napari_stx.numerics.windows import Window, even_windows

_PATCH_VOXELS = 400_000  # of each image, on which the network is tried
_CLEAR = 5  # times the noise: a peak that may be a molecule
_NOT_NOISE = 3  # times the noise: a candidate that is a molecule or clutter
_TRAINED_SHARE = 0.65  # of those, the molecules
_SHIFTS = -1.5, 2.0
LOG = []
FIX = [0, 0]
USUAL = 0.7
"""The network's unit is this quantile of the molecules' heights, which faint clutter barely moves."""


@dataclass(frozen=True)
class Molecule:
    """What one molecule looks like in one image."""

    sigma: float
    sigma_z: float
    unit: float
    """The height by which the network's input is divided."""
    single: float = 0.0
    """Its median height; 0 if too few were seen."""
    cluster: float = np.inf
    """The height that one does not reach."""
    light: float = 0.0
    """Its mean `summed_light`."""
    power: float = 0.0
    """The mean square of its height."""
    longest: float = np.inf
    """The `length` of a fit that one does not reach."""
    prior: float = 0.0
    clean: float = 0.0

    def posterior(self, peaks: Peaks) -> np.ndarray:
        from scipy.special import expit, logit

        p = expit(logit(peaks.probability.clip(1e-6, 1 - 1e-6)) + self.prior)
        return p + self.clean * (peaks.of_any - p).clip(0)

    @property
    def filter(self) -> LoGFilter:
        return LoGFilter(self.sigma, self.sigma_z)

    def finder(self, network: Network) -> SpotNetwork:
        binning = int(np.ceil(self.sigma_z / DEEPEST)), int(np.ceil(self.sigma / WIDEST))
        return SpotNetwork(network, self.unit, binning)


def measure_molecules(
    experiment: Experiment,
    network: Network,
    widths: tuple[float | None, float | None],
    unmix: bool,
) -> tuple[list[Molecule], np.ndarray]:
    """Each image's molecule, and the crosstalk. `widths` that are given are used as they are."""
    first = calibrate(experiment, *widths, unmix)
    windows, task_bytes = sample_windows(experiment)
    widest = max(one.sigma for one in first.filters)
    side = int(np.clip(90 * widest, 128, 512) if experiment.planes > 1 else max(176, 110 * widest))
    jobs = [(*place, first.images, first.filters, first.crosstalk, side) for place in windows]
    scores = run_tasks(_score_patches, jobs, "Looking for spots", task_bytes=task_bytes)
    merit = np.concatenate([part["merit"] for part in scores])
    patches = [(tile, part) for tile, window in windows for part in _patches(window, side)]
    count = max(2, int(_PATCH_VOXELS * max(widest / 1.6, 1) ** 2 / side**2 / experiment.planes))
    trials = []
    for index, log_filter in enumerate(first.filters):
        best = [patches[at] for at in np.argsort(-merit[:, index], kind="stable")[:count]]
        mixed = np.r_[index, np.setdiff1d(np.flatnonzero(first.crosstalk[:, index]), index)]
        sources = [first.images[at] for at in mixed], first.crosstalk[np.ix_(mixed, mixed)]
        trials.append((best, *sources, network, log_filter, widths))
    found = run_tasks(_try_network, trials, "Measuring molecules", task_bytes=task_bytes)
    return [Molecule(*one["molecule"].tolist()) for one in found], first.crosstalk


def _patches(window: Window, side: int) -> list[Window]:
    y, x = window
    parts = even_windows((y.stop - y.start, x.stop - x.start), side)
    return [
        np.s_[y.start + v.start : y.start + v.stop, x.start + u.start : x.start + u.stop]
        for v, u in parts
    ]


def _clear_peaks(
    volume: np.ndarray, seen: np.ndarray, log_filter: LoGFilter
) -> tuple[np.ndarray, np.ndarray, float]:
    """The places and heights of the filter's peaks that stand out of its noise, and that noise."""
    response = log_filter.apply(volume)
    some = np.abs(response[:, ::3, ::3][seen[:, ::3, ::3]])
    some = some[some > 1e-5 * np.abs(volume).max()]  # not where pixels are clipped or masked
    noise = 1.48 * float(np.median(some)) if len(some) else np.inf
    peaks = local_maxima(response, seen & (response > 2 * noise))
    return peaks, values_at(response, peaks), noise


def _score_patches(
    tile: Tile,
    window: Window,
    images: Sequence[Image],
    filters: Sequence[LoGFilter],
    crosstalk: np.ndarray,
    side: int,
) -> Arrays:
    """How many spots each patch of a window has in each image, where the bright count for more."""
    stack, seen = read_filled(tile, images, window)
    parts = even_windows(stack.shape, side)
    merit = np.zeros((len(parts), len(images)))
    for index, volume in enumerate(unmixed(stack, crosstalk)):
        peaks, heights, noise = _clear_peaks(volume, seen[index], filters[index])
        weights = np.zeros(volume.shape[1:], np.float32)
        weights[peaks[:, 1], peaks[:, 2]] = np.sqrt(heights) * np.where(
            heights > _CLEAR * noise, 1, 0.02
        )
        merit[:, index] = [weights[part].sum() for part in parts]
    return {"merit": merit}


def _try_network(
    patches: Sequence[tuple[Tile, Window]],
    images: Sequence[Image],
    crosstalk: np.ndarray,
    network: Network,
    log_filter: LoGFilter,
    widths: tuple[float | None, float | None],
) -> Arrays:
    """The `Molecule` of the first of some images."""
    read = [read_filled(tile, images, window) for tile, window in patches]
    volumes = [(unmixed(stack, crosstalk)[0], seen[0]) for stack, seen in read]
    grey_step = grey_step_of(patches[0][0], images[0])
    molecule = molecule_in(volumes, network, log_filter, widths, grey_step)
    return {"molecule": np.array(list(vars(molecule).values()))}


def molecule_in(
    volumes: Sequence[tuple[np.ndarray, np.ndarray]],
    network: Network,
    log_filter: LoGFilter,
    widths: tuple[float | None, float | None] = (None, None),
    grey_step: float = 0.0,
) -> Molecule:
    """Find spots in (pixels, seen) patches, measure them, and find them again with that measure.

    The first try is set low, so that it finds faint spots as well as bright ones. Molecules are
    taken to be those that hold most of the light.
    """
    _, heights, noises = zip(*(_clear_peaks(*one, log_filter) for one in volumes), strict=True)
    noise, peaks = float(np.median(noises)), np.concatenate(heights)
    if not np.isfinite(noise):
        noise = min(*noises, max(grey_step, *(np.ptp(one) for one, _ in volumes), 1e-20))
    clear, least = peaks[peaks > _CLEAR * noise], max(_CLEAR * noise, 2 * grey_step)
    unit = max(float(np.median(clear)) if len(clear) else 0, 1.4 * least)
    molecule = Molecule(log_filter.sigma, log_filter.sigma_z, unit)
    for attempt in range(4):
        every = np.concatenate([_measure(*one, network, molecule, grey_step) for one in volumes])
        found = every[every[:, 6] > 0.5, :6]
        if len(found) < 3:
            break
        height = found[:, 0]
        if attempt:
            unit = float(np.quantile(height, USUAL))
        else:
            light = np.minimum(height, np.quantile(height, 0.98))
            unit = 1.1 * float(np.quantile(height, 0.5, weights=light, method="inverted_cdf"))
        last, molecule = molecule, _summary(found, max(unit, least), molecule, widths)
        changes = np.log([molecule.unit / last.unit, (molecule.sigma / last.sigma) ** 1.5])
        if attempt and (np.abs(changes) < 0.1).all():
            break
    LOG.append(every[:, 6:])
    return replace(molecule, prior=FIX[0], clean=FIX[1])


def _prior_shift(probability: np.ndarray) -> float:
    """The change in log odds that fits a classifier to an image with more or less clutter, by EM.

    Saerens, Latinne and Decaestecker (2002). Adjusting the outputs of a classifier to new a priori
    probabilities: a simple procedure.
    """
    from scipy.special import expit, logit

    odds, shift = logit(probability.clip(1e-4, 1 - 1e-4)), 0.0
    for _ in range(100):
        share = (expit(odds + shift).sum() + ENOUGH * _TRAINED_SHARE) / (len(odds) + ENOUGH)
        shift = float(logit(share) - logit(_TRAINED_SHARE))
    return float(np.clip(shift, *_SHIFTS))


def _measure(
    volume: np.ndarray, seen: np.ndarray, network: Network, molecule: Molecule, grey_step: float
) -> np.ndarray:
    """A row of height, light, both sigmas, gap to a neighbour, probability and SNR for each spot."""
    from scipy.spatial import KDTree

    peaks = molecule.finder(network)(volume)
    imaged = values_at(seen, peaks.positions)
    places, probability = peaks.positions[imaged], peaks.probability[imaged]
    fits = fit_peaks(volume, seen, places, molecule.filter, grey_step)
    scaled = places / (molecule.sigma_z, molecule.sigma, molecule.sigma)
    apart = KDTree(scaled[probability > 0.5]).query(scaled, [2])[0][:, 0]
    light = summed_light(fits, np.arange(len(places)), molecule.sigma)
    widths = shapes(volume, places, molecule.sigma)
    return np.c_[
        fits.height,
        light,
        *widths,
        apart,
        fits.length,
        probability,
        peaks.of_any[imaged],
        fits.snr,
        fits.height / molecule.unit,
    ][fits.height > 0]


def _summary(
    found: np.ndarray, unit: float, last: Molecule, widths: tuple[float | None, float | None]
) -> Molecule:
    alone = found[:, 4] > 4
    height, light, width, depth, _, length = (found[alone] if alone.sum() >= ENOUGH else found).T
    bright = height > 0.5 * min(unit, height.max())
    depths = depth[bright & np.isfinite(depth)]
    sigma = widths[0] or (float(np.median(width[bright])) if bright.sum() >= 5 else last.sigma)
    sigma_z = widths[1] or (float(np.median(depths)) if len(depths) >= 5 else last.sigma_z)
    if len(height) < ENOUGH:
        return Molecule(sigma, sigma_z, unit)
    single, cluster = single_and_cluster(height)
    usual = height < cluster
    light = height[usual].mean() * np.median(light[usual] / height[usual])
    return Molecule(
        sigma,
        sigma_z,
        unit,
        single,
        cluster,
        light,
        np.mean(height[usual] ** 2),
        max(0.5, 1.7 * np.median(length)),
    )
