"""From the network's two maps to a list of spots, each with its probability."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from napari_stx.methods.decode.pixels import local_maxima, values_at
from napari_stx.methods.decode.smfish.learned.inputs import ANY, DENSITY, NEAR, around, prepare
from napari_stx.numerics.networks.runtime import Network

LEAST_PROBABILITY = 0.1
"""Less likely peaks are not reported, even as rejected calls."""
_SIDE, _HALO = 640, 8
_AROUND = np.indices((3, 3, 3)).reshape(3, -1).T - 1
_FURTHER = np.indices((3, 5, 5)).reshape(3, -1).T - (1, 2, 2)


class Peaks(NamedTuple):
    """The spots that the network sees in one stack."""

    positions: np.ndarray
    """Rows of z, y, x."""
    probability: np.ndarray
    """Of being a molecule."""
    of_any: np.ndarray
    """The probability of being a point of light, however faint."""
    share: np.ndarray
    """The chance of being a spot of its own and not part of a neighbour, which both include."""
    expected: np.ndarray
    """How many molecules it expects of each."""
    density: np.ndarray
    """The molecules that it expects in each voxel of the shrunk stack."""


@dataclass(frozen=True)
class SpotNetwork:
    """The network, with the size and height of one image's molecules."""

    network: Network
    height: float
    binning: tuple[int, int] = (1, 1)
    """How many planes, and how many pixels along each side, are averaged first."""
    prior: float = 0.0
    """What is added to the log odds of a molecule."""

    @property
    def steps(self) -> np.ndarray:
        """The size of a shrunk voxel along z, y and x."""
        return np.array([self.binning[0], self.binning[1], self.binning[1]])

    def __call__(self, stack: np.ndarray, seen: np.ndarray | None = None) -> Peaks:
        """The peaks of a finite (z, y, x) stack, in the voxels that were `seen`."""
        given = prepare(binned(stack, self.binning), self.height)
        planes = len(given)
        near, point, density = np.empty((3, *given.shape), np.float32)
        for z in range(planes):
            answer = self.network(given, around(z, planes), _SIDE, _HALO)
            near[z], point[z], density[z] = answer[NEAR], answer[ANY], _sigmoid(answer[DENSITY])
        voxels = local_maxima(density, point > np.log(LEAST_PROBABILITY))
        mass = _gather(density, voxels, _AROUND)
        centres = voxels + mass @ _AROUND / mass.sum(1, keepdims=True).clip(1e-30)
        probability, of_any = (_sigmoid(one[tuple(voxels.T)]) for one in (near, point))
        of_any = np.maximum(of_any, probability)
        expected, share = _shares(density, voxels, probability)
        probability = np.minimum(_sigmoid(near[tuple(voxels.T)] + self.prior), of_any)
        positions = np.minimum((centres + 0.5) * self.steps - 0.5, np.subtract(stack.shape, 0.51))
        likely = of_any * share > LEAST_PROBABILITY
        likely &= True if seen is None else values_at(seen, positions)
        found = positions, probability * share, of_any * share, share, expected
        return Peaks._make([*(column[likely] for column in found), density])


def _gather(density: np.ndarray, voxels: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    beside = voxels[:, None] + offsets
    within = ((beside >= 0) & (beside < density.shape)).all(2)
    return density[tuple((beside * within[..., None]).T)].T * within


def _shares(
    density: np.ndarray, voxels: np.ndarray, probability: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The density that is nearest to each peak, and the chance that the peak is a spot of its own.

    A wide spot may have several peaks. It holds one molecule, which goes to the heaviest.
    """
    from scipy.spatial import KDTree

    mass, unit = _gather(density, voxels, _FURTHER), np.array([1.3, 1, 1])
    i, j = KDTree(voxels * unit).query_pairs(4.6, output_type="ndarray").T
    for own, other in ((i, j), (j, i)):
        step = (voxels[other] - voxels[own]) * unit
        side = np.sign(2 * step @ (_FURTHER * unit).T - (step**2).sum(1, keepdims=True))
        np.multiply.at(mass, own, ((1 - side) / 2).astype(np.float32))
    mass, share = mass.sum(1), np.ones(len(voxels))
    lesser, heavier = np.where(mass[i] < mass[j], (i, j), (j, i))
    owed = np.maximum(probability[heavier] - mass[heavier], 0)
    np.minimum.at(
        share, lesser, ((mass[lesser] - owed) / probability[lesser].clip(1e-6)).clip(0, 1)
    )
    return mass, share


def binned(stack: np.ndarray, binning: tuple[int, int]) -> np.ndarray:
    """The means of so many planes, and of squares of so many pixels."""
    for axis, step in enumerate((binning[0], binning[1], binning[1])):
        if step > 1:
            starts = np.arange(0, stack.shape[axis], step)
            counts = np.diff(starts, append=stack.shape[axis]).astype(np.float32)
            stack = np.add.reduceat(stack, starts, axis) / counts.reshape(-1, *[1] * (2 - axis))
    return stack


def _sigmoid(logit: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(0.5 * logit)
