"""Write a simulated multi-round experiment with known answers.

    phantom.py SCENARIO FOLDER [--seed N] [--tiles 3x3] [--size 2048] [--aligned]

FOLDER/raw holds what a microscope and a lab would hand over: one TIFF per tile, round and
channel, codebook.csv and, for several tiles, positions.csv. FOLDER/truth holds the answers,
which only score.py may read. Needs numpy, scipy, pandas and tifffile.
"""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import tifffile
from scipy import ndimage as ndi

Displacement = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
N_TYPES = 8
N_DOMAINS = 4
MARGIN = 48  # tissue simulated beyond the imaged area, in pixels


@dataclass(frozen=True)
class Scenario:
    """An experiment's design and its imperfections. Lengths are pixels unless named _um."""

    code: str  # "one-hot", "mhd4" or "sequential"
    rounds: int
    channels: int
    molecules_per_cell: float
    size: int = 1024
    tiles: tuple[int, int] = (1, 1)
    planes: int = 1
    pixel_um: float = 0.2
    plane_um: float = 0.7
    nucleus_um: float = 3.8
    spot_sigma: float = 1.35
    spot_halo: float = 0.1  # share of a spot's peak in a three times wider halo
    peak_photons: float = 110.0
    background_photons: float = 120.0
    dropout: float = 0.03  # chance that a molecule is dark in an image where it should shine
    crosstalk: float = 0.18
    carry_over: float = 0.06
    drift: float = 14.0
    rotation_deg: float = 0.25
    chromatic: float = 1.0
    warp: float = 0.0
    granules_per_cell: float = 1.0  # autofluorescent dots that shine in every image
    strays_per_cell: float = 2.0  # stuck probes that shine in one image


SCENARIOS = {
    "iss": Scenario("one-hot", 5, 4, 30),
    "merfish": Scenario("mhd4", 8, 2, 35, crosstalk=0.05, carry_over=0.02),
    "crowded": Scenario("mhd4", 8, 2, 150, crosstalk=0.05, carry_over=0.02),
    "warped": Scenario("one-hot", 5, 4, 30, warp=2.5),
    "tiled": Scenario("one-hot", 5, 4, 30, size=640, tiles=(2, 3)),
    "volume": Scenario("mhd4", 8, 2, 120, size=512, planes=9, crosstalk=0.05, carry_over=0.02),
    "smfish": Scenario(
        "sequential", 3, 3, 60, crosstalk=0.03, carry_over=0.0, dropout=0.0, strays_per_cell=0.0
    ),
}


def smooth_noise(rng: np.random.Generator, shape: tuple[int, int], scale: float) -> np.ndarray:
    """Unit-variance noise whose features are about `scale` pixels wide."""
    step = max(1, int(scale / 3))
    coarse = rng.normal(size=(shape[0] // step + 2, shape[1] // step + 2)).astype("f4")
    coarse = ndi.gaussian_filter(coarse, scale / step)
    return ndi.zoom(coarse / coarse.std(), step, order=1)[: shape[0], : shape[1]]


def make_codebook(s: Scenario, rng: np.random.Generator) -> tuple[list[str], np.ndarray]:
    """Names, and codes of shape (name, round, channel). Blanks come last."""
    if s.code == "sequential":
        bits, blanks = np.eye(s.rounds * s.channels), 0
    elif s.code == "mhd4":
        # Four-subsets of GF(2)^4 that sum to zero: 140 words, pairwise Hamming distance >= 4.
        words = [w for w in itertools.combinations(range(16), 4) if w[0] ^ w[1] ^ w[2] == w[3]]
        bits, blanks = np.eye(16)[np.array(words)].sum(1)[rng.permutation(140)], 20
    else:
        # The last round is a check digit, so any two words differ in two rounds or more.
        heads = np.array(list(itertools.product(range(s.channels), repeat=s.rounds - 1)))
        words = np.c_[heads, heads.sum(1) % s.channels]
        words = rng.permutation(words[np.ptp(words, axis=1) > 0])[:120]
        bits, blanks = np.eye(s.channels)[words], 20
    names = [f"Gene{i + 1:03d}" for i in range(len(bits) - blanks)]
    names += [f"Blank-{i + 1:02d}" for i in range(blanks)]
    return names, bits.reshape(len(names), s.rounds, s.channels)


def grow_tissue(
    s: Scenario, shape: tuple[int, int], rng: np.random.Generator
) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """Cell table, cell labels and nucleus labels. Cells are neither round nor Voronoi."""
    radius = s.nucleus_um / s.pixel_um
    grid = np.mgrid[0 : shape[0] : 3.4 * radius, 0 : shape[1] : 3.4 * radius].reshape(2, -1).T
    centres = grid + rng.uniform(-0.95, 0.95, grid.shape) * radius
    centres = centres[(rng.random(len(grid)) < 0.9) & ((centres > 0) & (centres < shape)).all(1)]
    depth = centres[:, 0] / shape[0] + 0.07 * np.sin(centres[:, 1] / shape[1] * 7)
    domain = np.clip((depth * N_DOMAINS).astype(int), 0, N_DOMAINS - 1)
    mix = 0.05 + 0.3 * np.repeat(np.eye(N_DOMAINS), N_TYPES // N_DOMAINS, axis=1)
    kind = np.array([rng.choice(N_TYPES, p=mix[d]) for d in domain])
    reach = rng.permutation(np.linspace(1.4, 2.7, N_TYPES))[kind] * radius
    bend = [smooth_noise(rng, shape, radius * 0.7) * radius * 0.22 for _ in "yx"]

    def distance(window: tuple[slice, slice], i: int, wobble: float, stretch: float) -> np.ndarray:
        y, x = np.mgrid[window]
        y = y + wobble * bend[0][window] - centres[i, 0]
        x = x + wobble * bend[1][window] - centres[i, 1]
        cos, sin = np.cos(angles[i]), np.sin(angles[i])
        return np.hypot((y * cos + x * sin) / stretch, (x * cos - y * sin) * stretch)

    angles = rng.uniform(0, np.pi, len(centres))
    cells, nuclei = np.zeros(shape, "i4"), np.zeros(shape, "i4")
    cell_cost, nucleus_cost = np.ones(shape, "f4"), np.ones(shape, "f4")
    for i, (cy, cx) in enumerate(centres.astype(int)):
        half = int(reach[i] * 1.7)
        window = np.s_[
            max(cy - half, 0) : min(cy + half, shape[0]),
            max(cx - half, 0) : min(cx + half, shape[1]),
        ]
        body = distance(window, i, 1.0, rng.uniform(1, 1.45)) / reach[i]
        core = distance(window, i, 0.3, rng.uniform(1, 1.25)) / (radius * rng.uniform(0.8, 1.15))
        for labels, best, cost in ((cells, cell_cost, body), (nuclei, nucleus_cost, core)):
            wins = cost < best[window]
            labels[window][wins], best[window][wins] = i + 1, cost[wins]
    table = pd.DataFrame(
        {
            "cell_id": np.arange(len(centres)) + 1,
            "y": centres[:, 0],
            "x": centres[:, 1],
            "cell_type": kind,
            "domain": domain,
        }
    )
    return table, np.where(nuclei > 0, nuclei, cells), nuclei


def scatter_molecules(
    s: Scenario, kinds: np.ndarray, cells: np.ndarray, n_genes: int, rng: np.random.Generator
) -> pd.DataFrame:
    """Molecules inside cells by cell type, and a few percent between cells."""
    markers = rng.integers(N_TYPES, size=n_genes) == np.arange(N_TYPES)[:, None]
    profile = rng.lognormal(0, 0.9, n_genes) * np.where(markers, 14, 1)
    profile /= profile.sum(1, keepdims=True)
    density = s.molecules_per_cell * len(kinds) / np.count_nonzero(cells)
    activity = np.r_[0.1, np.minimum(rng.gamma(8, 1 / 8, len(kinds)), 2)]
    yx = rng.uniform(0, 1, (int(2 * density * cells.size), 2)) * (np.array(cells.shape) - 1)
    cell = cells[tuple(np.rint(yx).astype(int).T)]
    kept = rng.random(len(yx)) < activity[cell] / 2
    yx, cell = yx[kept], cell[kept]
    kind = np.where(cell > 0, kinds[cell - 1], rng.integers(N_TYPES, size=len(cell)))
    gene = np.empty(len(cell), int)
    for k in range(N_TYPES):
        gene[kind == k] = rng.choice(n_genes, np.count_nonzero(kind == k), p=profile[k])
    z = rng.uniform(1, s.planes - 2, len(cell)) if s.planes > 1 else np.zeros(len(cell))
    return pd.DataFrame({"z": z, "y": yx[:, 0], "x": yx[:, 1], "gene": gene, "cell_id": cell})


def draw_spots(s: Scenario, zyx: np.ndarray, peak: np.ndarray, sigma: np.ndarray) -> np.ndarray:
    """Sum of sub-pixel Gaussian spots, each with a faint halo."""
    image = np.zeros((s.planes, s.size * s.size), "f4")
    seen = ((zyx[:, 1:] > -6) & (zyx[:, 1:] < s.size + 6)).all(1) & (peak > 0)
    zyx, peak, sigma = zyx[seen], peak[seen], sigma[seen, None, None]
    pixel = np.rint(zyx[:, 1:, None]).astype(int) + np.arange(-11, 12)
    y, x = pixel[:, 0, :, None], pixel[:, 1, None, :]
    r2 = ((y - zyx[:, 1, None, None]) ** 2 + (x - zyx[:, 2, None, None]) ** 2) / sigma**2
    stamp = (1 - s.spot_halo) * np.exp(-r2 / 2) + s.spot_halo * np.exp(-r2 / 18)
    stamp *= (y >= 0) & (y < s.size) & (x >= 0) & (x < s.size)
    index = (np.clip(y, 0, s.size - 1) * s.size + np.clip(x, 0, s.size - 1)).ravel()
    for z in range(s.planes):
        focus = peak * np.exp(-((z - zyx[:, 0]) ** 2) / (2 * 0.9**2))
        image[z] = np.bincount(index, (stamp * focus[:, None, None]).ravel(), s.size**2)
    return image.reshape(s.planes, s.size, s.size)


def misalignment(
    s: Scenario, shift: np.ndarray, turn: float, zoom: float, waves: np.ndarray
) -> Displacement:
    """Where on the tissue, relative to its nominal place, an image position looks."""

    def at(y: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        v, u = y - s.size / 2, x - s.size / 2
        ripple = [sum(a * np.sin(ky * v + kx * u + p) for a, ky, kx, p in axis) for axis in waves]
        return (
            shift[0] + zoom * v + turn * u + ripple[0],
            shift[1] + zoom * u - turn * v + ripple[1],
        )

    return at


def write_phantom(s: Scenario, folder: Path, seed: int = 0, aligned: bool = False) -> None:
    """Simulate and save. `aligned` gives the same tissue with no misalignment at all."""
    rng = np.random.default_rng(seed)
    raw, truth = folder / "raw", folder / "truth"
    raw.mkdir(parents=True, exist_ok=True)
    truth.mkdir(exist_ok=True)
    pitch = int(s.size * 0.88)
    extent = (np.array(s.tiles) - 1) * pitch + s.size
    shape = (int(extent[0]) + 2 * MARGIN, int(extent[1]) + 2 * MARGIN)
    names, codes = make_codebook(s, rng)
    table, cells, nuclei = grow_tissue(s, shape, rng)
    n_genes = sum(name.startswith("Gene") for name in names)
    molecules = scatter_molecules(s, table.cell_type.to_numpy(), cells, n_genes, rng)

    light = codes[molecules.gene] * rng.lognormal(0, 0.35, (len(molecules), 1, 1))
    light *= rng.lognormal(0, 0.25, light.shape) * (rng.random(light.shape) > s.dropout)
    light[:, 1:] += s.carry_over * light[:, :-1]
    n_granules, n_strays = (
        int(s.granules_per_cell * len(table)),
        int(s.strays_per_cell * len(table)),
    )
    granules = rng.lognormal(0, 0.5, (n_granules, 1, 1)) * np.ones(codes.shape[1:])
    strays = np.eye(codes[0].size)[rng.integers(codes[0].size, size=n_strays)]
    light = np.concatenate([light, granules, strays.reshape(-1, *codes.shape[1:])])
    clutter = rng.uniform(0, 1, (n_granules + n_strays, 3)) * (s.planes - 1, *shape)
    places = np.r_[molecules[["z", "y", "x"]].to_numpy(), clutter]
    sigma = s.spot_sigma * rng.lognormal(0, 0.1, len(places))
    sigma[len(molecules) : len(molecules) + n_granules] *= 1.4
    leak = np.eye(s.channels, k=1) + 0.4 * np.eye(s.channels, k=-1)
    light = light @ (np.eye(s.channels) + s.crosstalk * leak)
    gain = rng.uniform(0.65, 1.5, s.channels) * rng.uniform(0.85, 1.15, codes.shape[1:])
    light *= s.peak_photons * gain * 0.95 ** np.arange(s.rounds)[:, None]

    stain = np.r_[0, rng.lognormal(0, 0.25, len(table))].astype("f4")[nuclei] * 900
    stain = ndi.gaussian_filter(stain * np.exp(0.18 * smooth_noise(rng, shape, 2.5)), 1.6)
    haze = ndi.gaussian_filter((cells > 0).astype("f4"), 5) * 0.5
    haze += np.exp(0.25 * smooth_noise(rng, shape, 60)) * 0.7
    y, x = np.mgrid[: s.size, : s.size].astype("f4")
    vignette = 1 - 0.7 * ((y / s.size - 0.5) ** 2 + (x / s.size - 0.5) ** 2)
    hot_pixels = (rng.random(y.shape) < 4e-5) * 2500
    strength = 0.0 if aligned else 1.0
    # Channel 0 is DAPI; the first signal channel of the first round defines the true frame.
    lens = rng.normal(0, s.chromatic, (s.channels + 1, 3)) * (0.8, 0.8, 1.2 / s.size) * strength
    lens[1] = 0
    turns = np.radians(rng.uniform(-1, 1, s.rounds) * s.rotation_deg) * strength
    drifts = rng.uniform(-1, 1, (s.rounds, 3)) * (0.8 * (s.planes > 1), s.drift, s.drift) * strength
    turns[0], drifts[0] = 0, 0

    stage = []
    for tile, spot in enumerate(itertools.product(*map(range, s.tiles))):
        nominal = np.array(spot) * pitch
        stage.append((tile + 1, nominal[1] * s.pixel_um, nominal[0] * s.pixel_um))
        origin = MARGIN + nominal + rng.uniform(-5, 5, 2) * strength * (tile > 0)
        near = ((places[:, 1:] > origin - MARGIN) & (places[:, 1:] < origin + s.size + MARGIN)).all(
            1
        )
        for r in range(s.rounds):
            moved = strength * (r > 0)
            shift = drifts[r, 1:] + rng.uniform(-2, 2, 2) * moved
            waves = rng.uniform(-1, 1, (2, 3, 4)) * (s.warp * moved, 0.012, 0.012, np.pi)
            for c in range(s.channels + 1):
                offset = misalignment(s, shift + lens[c, :2], turns[r], lens[c, 2], waves)
                dy, dx = offset(y, x)
                view = ndi.map_coordinates(
                    haze if c else stain,
                    [y + dy + origin[0], x + dx + origin[1]],
                    order=1,
                    mode="nearest",
                )
                if c:
                    wanted = places[near, 1:] - origin
                    found = wanted
                    for _ in range(4):
                        found = wanted - np.stack(offset(*found.T), 1)
                    found = np.c_[places[near, 0] - drifts[r, 0], found]
                    photons = draw_spots(
                        s, found, light[near, r, c - 1], sigma[near] * (0.96 + 0.04 * c)
                    )
                    photons += view * s.background_photons * gain[r, c - 1]
                else:
                    depth = (np.arange(s.planes) + drifts[r, 0] - (s.planes - 1) / 2) / s.planes
                    photons = view * np.exp(-4 * depth**2)[:, None, None] * 0.93**r + 40
                counts = 2.2 * rng.poisson(photons * vignette) + rng.normal(100, 3.5, photons.shape)
                name = (
                    f"tile{tile + 1}_" * (s.tiles != (1, 1))
                    + f"round{r + 1}_"
                    + (f"ch{c}" if c else "DAPI")
                )
                tifffile.imwrite(
                    raw / f"{name}.tif",
                    np.clip(counts + hot_pixels, 0, 65535).astype("u2").squeeze(),
                    imagej=True,
                    resolution=(1 / s.pixel_um,) * 2,
                    metadata={
                        "unit": "um",
                        "spacing": s.plane_um,
                        "axes": "ZYX" if s.planes > 1 else "YX",
                    },
                )

    columns = [f"round{r + 1}_ch{c + 1}" for r in range(s.rounds) for c in range(s.channels)]
    bits = pd.DataFrame(
        codes.reshape(len(names), -1).astype(int), pd.Index(names, name="gene"), columns
    )
    bits.to_csv(raw / "codebook.csv")
    if len(stage) > 1:
        pd.DataFrame(stage, columns=["tile", "x_um", "y_um"]).to_csv(
            raw / "positions.csv", index=False
        )
    molecules["gene"] = np.array(names)[molecules.gene]
    molecules["z"] *= s.plane_um
    for frame, name in ((molecules, "molecules"), (table, "cells")):
        frame[["y", "x"]] = (frame[["y", "x"]] - MARGIN) * s.pixel_um
        frame.to_csv(truth / f"{name}.csv", index=False)
    imaged = np.s_[MARGIN:-MARGIN, MARGIN:-MARGIN]
    np.savez_compressed(
        truth / "masks.npz", cells=cells[imaged], nuclei=nuclei[imaged], pixel_um=s.pixel_um
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("scenario", choices=SCENARIOS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tiles", help="rows x columns, such as 3x3")
    parser.add_argument("--size", type=int, help="a tile's side in pixels")
    parser.add_argument("--aligned", action="store_true", help="leave out every misalignment")
    args = parser.parse_args()
    s = SCENARIOS[args.scenario]
    if args.tiles:
        rows, columns = map(int, args.tiles.split("x"))
        s = replace(s, tiles=(rows, columns))
    write_phantom(replace(s, size=args.size or s.size), args.folder, args.seed, args.aligned)


if __name__ == "__main__":
    main()
