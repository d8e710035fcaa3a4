"""Each gene's density at each voxel, from the distance to its nearest molecules."""

from __future__ import annotations

import numpy as np

from napari_stx.model.jit import kernel

NEAREST = 5
SOFTENING = 0.08  # of the squared radius, added to squared distances to keep densities finite


def gene_densities(
    zyx: np.ndarray, gene: np.ndarray, genes: int, wanted: np.ndarray, aspect: float, radius: float
) -> np.ndarray:
    """Each gene's density at the `wanted` (z, y, x) voxels: (voxels, genes).

    Each of the gene's five nearest molecules within `radius` adds the inverse volume (on one plane,
    area) of the ball that reaches it, in units of the whole ball's and less its value at `radius`.
    `zyx` (molecules, 3) and `radius` are in voxels, and `aspect` is a voxel's depth over its width.
    """
    order = np.argsort(gene, kind="stable")
    starts = np.searchsorted(gene[order], np.arange(genes + 1))
    row = np.full(wanted.shape, -1, np.int32)
    row[wanted] = np.arange(count := np.count_nonzero(wanted))
    out = np.zeros((genes, count), np.float32)
    _fill(out, np.ascontiguousarray(zyx[order], float), starts, row, float(aspect), float(radius))
    return out.T


@kernel
def _fill(
    out: np.ndarray,
    zyx: np.ndarray,
    starts: np.ndarray,
    row: np.ndarray,
    aspect: float,
    radius: float,
) -> None:
    """Each molecule enters the sorted squared distances of the voxels within `radius`."""
    planes, height, width = row.shape
    limit = np.float32(radius * radius)
    nearest = np.empty((out.shape[1], NEAREST), np.float32)
    rim = (1 + SOFTENING) ** (-1.5 if planes > 1 else -1.0)
    for gene in range(len(out)):
        nearest[:] = limit
        for molecule in range(starts[gene], starts[gene + 1]):
            mz, my, mx = zyx[molecule, 0], zyx[molecule, 1], zyx[molecule, 2]
            for z in range(planes):
                for y in range(max(int(my - radius), 0), min(int(my + radius) + 1, height)):
                    across = ((z - mz) * aspect) ** 2 + (y - my) ** 2
                    if across >= limit:
                        continue
                    half = np.sqrt(limit - across)
                    for x in range(max(int(mx - half), 0), min(int(mx + half) + 1, width)):
                        voxel, squared, rank = row[z, y, x], across + (x - mx) ** 2, NEAREST - 1
                        if voxel < 0 or squared >= nearest[voxel, rank]:
                            continue
                        while rank and nearest[voxel, rank - 1] > squared:
                            nearest[voxel, rank] = nearest[voxel, rank - 1]
                            rank -= 1
                        nearest[voxel, rank] = squared
        for voxel in range(len(nearest)):
            for rank in range(NEAREST):
                if nearest[voxel, rank] >= limit:
                    break
                inverse = 1 / (nearest[voxel, rank] / limit + SOFTENING)
                out[gene, voxel] += inverse * (np.sqrt(inverse) if planes > 1 else 1.0) - rim
