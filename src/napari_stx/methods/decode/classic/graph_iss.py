"""Graph-ISS: spots found in each round, and linked across rounds by minimum-cost flow."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, PositiveFloat

from napari_stx.methods.decode.classic.base_calling import call_bases, find_peaks
from napari_stx.methods.decode.classic.common import Filter, Reader, barcodes, decode
from napari_stx.methods.decode.error_rate import ErrorRate
from napari_stx.methods.decode.pixels import values_at
from napari_stx.methods.decode.smfish.detection import read_filled
from napari_stx.methods.decode.smfish.learned import spot_network
from napari_stx.methods.decode.smfish.learned.inputs import DEEPEST, WIDEST
from napari_stx.methods.decode.smfish.learned.peaks import Peaks, SpotNetwork
from napari_stx.methods.registry import method
from napari_stx.model.codebook import Codebook
from napari_stx.model.errors import InputError
from napari_stx.model.experiment import Experiment, Tile
from napari_stx.model.molecule_table import MoleculeTable, in_parts
from napari_stx.model.parameters import Advanced
from napari_stx.model.raster import Array
from napari_stx.model.tasks import Arrays
from napari_stx.numerics.networks.runtime import Network
from napari_stx.numerics.windows import Window

_STEP_COST = 1.0  # k in the affinity 1 / (1 + k d), with d in spot sigmas
_HALF_SURE = 0.35  # the height, as a share of the typical molecule, of a spot as likely as not
_UNIT = 1.25  # the network's unit, the 0.7 quantile of heights, over the typical molecule


@method(version=3)
@in_parts
def link_spots(
    images: Experiment | Array,
    codebook: Codebook,
    *,
    error_rate: ErrorRate = 0.05,
    filter: Filter = "band_pass",
    probability: Literal["height", "network"] = "height",
    max_step_sigmas: Advanced[Annotated[float, Field(gt=0, le=6)]] = 2.0,
    min_intensity: Advanced[PositiveFloat] = 0.2,
) -> MoleculeTable:
    """Graph-ISS: find spots in each round, and link them across rounds by minimum-cost flow.

    It needs no anchor, and bears spots that move a little between rounds.

    Parameters
    ----------
    images
        Aligned images: an experiment, or (round, channel, [z,] y, x) pixels.
    codebook
        Codes that light one channel in every round.
    error_rate
        The highest misidentification rate to accept: calls per blank codeword over calls per gene
        codeword.
    filter
        How the background is removed.
    probability
        What gives each spot its chance of being real: its height, or the network of
        `predict_spots`, which also finds the spots, parts more of the close ones, and is slower.
    max_step_sigmas
        How far a spot may move from one round to the next, in sigmas of a spot.
    min_intensity
        The faintest spot to link, as a share of the typical molecule.

    Returns
    -------
    DataFrame
        A row for each call, with its ``gene``, ``quality`` and ``intensity``, and why it is
        ``rejected``, if it is.

    References
    ----------
    Partel et al. (2020). Automated identification of the mouse brain's spatial compartments from in
    situ sequencing data. BMC Biology 18, 144.

    Examples
    --------
    >>> import napari_stx as stx
    >>> sample = stx.simulate.experiment(96)
    >>> sample.score(stx.link_spots(sample.aligned, sample.codebook)).precision > 0.9
    True
    """
    lit = barcodes(codebook).sum(2)
    if (lit[np.ix_(lit.any(1), lit.any(0))] != 1).any():
        raise InputError(
            "link_spots needs codes with one channel lit in every round, which this codebook "
            "lacks: use matching_pursuit or decode_pixels."
        )
    network = spot_network() if probability == "network" else None
    settings = max_step_sigmas, min_intensity, network
    return decode(images, codebook, filter, error_rate, _link_window, *settings)


def min_cost_paths(
    positions: Sequence[np.ndarray], costs: Sequence[np.ndarray], reach: float
) -> np.ndarray:
    """As many paths through all rounds as share no spot, and of those the cheapest: (path, round).

    Each round has (spots, 3) `positions` and (spots,) `costs`.
    A path pays each spot's cost, and the negative log of the affinity of each step within `reach`.
    With a capacity of one everywhere, this flow is an assignment: each spot picks its successor, or
    itself if it is unused, and a first spot may instead stay out at a prohibitive price.
    """
    from scipy import sparse
    from scipy.sparse.csgraph import min_weight_full_bipartite_matching
    from scipy.spatial import KDTree

    starts = np.cumsum([0, *map(len, positions)])
    if len(positions) < 2 or not all(map(len, positions)):
        return np.zeros((0, len(positions)), int)
    cost, choosing = np.concatenate(costs), np.arange(starts[-2])
    rows, columns, prices = [choosing], [choosing], []
    for index, (one, following) in enumerate(pairwise(map(KDTree, positions))):
        steps = one.sparse_distance_matrix(following, reach, output_type="ndarray")
        rows.append(steps["i"] + starts[index])
        columns.append(steps["j"] + starts[index + 1])
        own = cost[rows[-1]] * (index == 0)
        prices.append(np.log1p(_STEP_COST * steps["v"]) + cost[columns[-1]] + own)
    price = np.concatenate(prices)
    staying = np.where(choosing < starts[1], 10 * len(positions) * (price.max(initial=0) + 1), 0)
    # Whole numbers above zero: the solver reads zero as no link, and can cycle on rounding errors.
    weights = np.rint(np.r_[staying, price] * 1000) + 1
    links = np.concatenate(rows).astype(np.int32), np.concatenate(columns).astype(np.int32)
    graph = sparse.csr_array((weights, links), (starts[-2], starts[-1]))
    successor = min_weight_full_bipartite_matching(graph)[1]
    path = [np.flatnonzero(successor[: starts[1]] >= starts[1])]
    for _ in positions[1:]:
        path.append(successor[path[-1]])
    return np.column_stack(path) - starts[:-1]


def _link_window(
    tile: Tile,
    window: Window,
    reader: Reader,
    reach: float,
    min_intensity: float,
    network: Network | None,
) -> Arrays:
    stack, known = reader.read(tile, window), reader.calibration
    widths = np.array([known.sigma_z or 1, known.sigma, known.sigma])
    rounds = np.flatnonzero(np.isfinite(stack).any((1, 2, 3, 4)))
    positions, intensity, costs = [], [], []
    learned = (
        _network_peaks(tile, window, reader, network, rounds) if network else [[]] * len(rounds)
    )
    for step, channels in enumerate(stack[rounds]):
        spots, readings, cost = _candidates(channels, min_intensity, learned[step])
        positions.append(spots / widths)
        intensity.append(readings)
        costs.append(cost)
    paths = min_cost_paths(positions, costs, reach)
    readings = np.full((len(paths), *stack.shape[:2]), np.nan, np.float32)
    track = np.zeros((len(paths), max(len(rounds), 1), 3))
    for step, chosen in enumerate(paths.T):
        readings[:, rounds[step]], track[:, step] = intensity[step][chosen], positions[step][chosen]
    centre = track.mean(1)
    drift = np.linalg.norm(track - centre[:, None], axis=2).max(1)
    calls = call_bases(readings, reader.codes) | {"offset": (drift**2).astype(np.float32)}
    return dict(zip("zyx", (centre * widths).T, strict=True)) | calls


def _network_peaks(
    tile: Tile, window: Window, reader: Reader, network: Network, rounds: np.ndarray
) -> list[list[Peaks]]:
    """The network's peaks in each channel of `rounds`, from unmixed but unfiltered pixels."""
    known = reader.calibration
    stack, seen = read_filled(tile, reader.images, window)
    known.unmix(stack)
    binning = max(1, int(np.ceil(known.sigma_z / DEEPEST))), int(np.ceil(known.sigma / WIDEST))
    finder = SpotNetwork(network, _UNIT, binning)
    images = np.arange(len(stack)).reshape(reader.codes.shape[1:])[rounds]
    return [[finder(stack[image], seen[image]) for image in channels] for channels in images]


def _candidates(channels: np.ndarray, least: float, learned: list[Peaks]) -> tuple[np.ndarray, ...]:
    """A round's peaks that are brightest in their own channel, every channel's light there, and
    the negative log of their probabilities. They are the network's, if it was run."""
    found = []
    for channel, volume in enumerate(channels):
        if learned:
            bright = values_at(volume, learned[channel].positions) > least
            exact = learned[channel].positions[bright]
            voxels = np.rint(exact).astype(int).clip(0)
            cost = -np.log(learned[channel].probability[bright].clip(0.01))
        else:
            voxels, exact = find_peaks(volume, least)
            cost = np.log1p((_HALF_SURE / volume[*voxels.T]) ** 4)
        intensity = channels[:, *voxels.T].T
        own = np.nan_to_num(intensity).argmax(1) == channel
        found.append((exact[own], intensity[own], cost[own]))
    return tuple(map(np.concatenate, zip(*found, strict=True)))
