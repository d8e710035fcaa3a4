"""Write a simulated tissue section, imaged through diffraction optics, with known answers.

    section.py SCENARIO FOLDER [--seed N] [--size 2048] [--set NAME=VALUE ...]

Where phantom.py draws flat cells and Gaussian spots, this cuts a slab from cells packed in three
dimensions and images it with out-of-focus light, lipofuscin, fibres and probes of unequal strength.
FOLDER/raw and FOLDER/truth are laid out as phantom.py's, and score.py reads them. FOLDER/table
holds the true molecules without their cells, and the true nuclei, to try assignment alone.
Needs numpy, scipy, pandas and tifffile.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import tifffile
from phantom import make_codebook, misalignment, smooth_noise
from scipy import fft, special
from scipy import ndimage as ndi

N_TYPES = 8
VOXEL = 0.5  # um, of the tissue's labels
SLAB = 0.25  # um, of the emitters' depth
PAD = 48  # pixels simulated around the field


@dataclass(frozen=True)
class Section:
    """An experiment's design and its imperfections. Lengths are pixels unless named _um."""

    code: str
    rounds: int
    wavelengths_um: tuple[float, ...]
    pixel_um: float
    aperture: float
    immersion: float  # refractive index
    planes: int
    plane_um: float
    projected: bool  # only the maximum over planes is saved, and nuclei are stained in every round
    molecules_per_cell: float
    peak_photons: float
    brightness_spread: float  # the sigma of a logarithm, as are the other spreads
    probe_spread: float  # between the rounds of one gene
    amplicon_um: float  # 0 for single molecules
    crosstalk: float
    carry_over: float
    size: int = 1024
    thickness_um: float = 10.0
    spacing_um: float = 12.5  # between cell centres
    abundance_spread: float = 1.5
    neuropil: float = 0.15  # density of molecules between cell bodies, against that inside
    background_photons: float = 150.0
    dropout: float = 0.05
    jitter_um: float = 0.04  # of each molecule between rounds
    lipofuscin: float = 0.15  # share of cells that hold a clump
    fibres_per_mm2: float = 0.0
    strays: float = 0.15  # spots in one image only, for each molecule
    drift: float = 14.0
    rotation_deg: float = 0.15
    warp: float = 1.0
    focus_drift_um: float = 0.25
    full_well: int = 65535

    @property
    def channels(self) -> int:
        return len(self.wavelengths_um)


SECTIONS = {
    "brain": Section(
        "mhd4",
        8,
        (0.67, 0.78),
        0.108,
        1.3,
        1.518,
        7,
        1.5,
        False,
        350,
        260.0,
        0.35,
        0.2,
        0.0,
        0.05,
        0.02,
    ),
    "amplicons": Section(
        "one-hot",
        5,
        (0.52, 0.57, 0.67, 0.78),
        0.325,
        0.8,
        1.0,
        7,
        1.5,
        True,
        45,
        450.0,
        0.7,
        0.45,
        0.22,
        0.2,
        0.08,
        fibres_per_mm2=250,
        full_well=4095,
    ),
    "stack": Section(
        "sequential",
        1,
        (0.57, 0.67),
        0.13,
        1.4,
        1.518,
        25,
        0.35,
        False,
        160,
        200.0,
        0.3,
        0.0,
        0.0,
        0.02,
        0.0,
        size=512,
        abundance_spread=0.3,
        neuropil=0.0,
        dropout=0.0,
        strays=0.0,
    ),
}


def pack_cells(s: Section, rng: np.random.Generator) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """Cell table, and cell and nucleus labels in voxels. Many cells are cut by the knife."""
    side = (s.size + 2 * PAD) * s.pixel_um
    shape = np.ceil(np.array([s.thickness_um, side, side]) / VOXEL).astype(int)
    step = s.spacing_um
    grid = np.mgrid[-step : s.thickness_um + step : step, 0:side:step, 0:side:step].reshape(3, -1).T
    centres = grid + rng.uniform(-0.3, 0.3, grid.shape) * step
    centres[:, 0] += (rng.random(len(grid) // len(np.unique(grid[:, 0]))) * step)[
        np.unique(grid[:, 1:], axis=0, return_inverse=True)[1].ravel()
    ]
    centres = centres[rng.random(len(grid)) < 0.85]
    kind = rng.integers(N_TYPES, size=len(centres))
    body_um = rng.permutation(np.linspace(4.8, 8.0, N_TYPES))[kind] * rng.lognormal(
        0, 0.08, len(kind)
    )
    bend = ndi.gaussian_filter(rng.normal(size=(3, *shape)).astype("f4"), (0, 4, 4, 4))
    bend *= 0.9 / bend.std()
    cells, nuclei = np.zeros(shape, "i4"), np.zeros(shape, "i4")
    cell_cost, nucleus_cost = np.ones(shape, "f4"), np.ones(shape, "f4")
    for i, centre in enumerate(centres):
        low = np.clip((centre - 1.7 * body_um[i]) / VOXEL, 0, shape).astype(int)
        high = np.clip((centre + 1.7 * body_um[i]) / VOXEL, 0, shape).astype(int)
        turn, stretch = np.linalg.qr(rng.normal(size=(3, 3)))[0], rng.uniform(1, 1.5)
        aside = rng.normal(0, 0.12 * body_um[i], 3)
        if (high <= low).any():
            continue
        window = tuple(map(slice, low, high))
        offset = np.moveaxis(np.mgrid[window], 0, -1) * VOXEL - centre
        wobble = np.moveaxis(bend[(slice(None), *window)], 0, -1)
        axes = np.array([stretch, stretch**-0.5, stretch**-0.5])
        body = np.linalg.norm((offset + wobble) @ turn / axes, axis=-1) / body_um[i]
        core = np.linalg.norm((offset - aside + 0.25 * wobble) @ turn / axes**0.5, axis=-1)
        for labels, best, cost in (
            (cells, cell_cost, body),
            (nuclei, nucleus_cost, core / (1.4 + 0.38 * body_um[i])),
        ):
            wins = cost < best[window]
            labels[window][wins], best[window][wins] = i + 1, cost[wins]
    table = pd.DataFrame(centres, columns=["z", "y", "x"]).assign(
        cell_id=np.arange(len(kind)) + 1, cell_type=kind, radius_um=body_um
    )
    return table, np.where(nuclei > 0, nuclei, cells), nuclei


def scatter_molecules(
    s: Section,
    table: pd.DataFrame,
    cells: np.ndarray,
    nuclei: np.ndarray,
    n_genes: int,
    rng: np.random.Generator,
) -> pd.DataFrame:
    """Each gene prefers the nucleus or the cytoplasm, and some also fill the neuropil."""
    markers = rng.integers(N_TYPES, size=n_genes) == np.arange(N_TYPES)[:, None]
    profile = rng.lognormal(0, s.abundance_spread, n_genes) * np.where(markers, 14, 1)
    profile = np.r_[profile, [profile.mean(0) * rng.lognormal(0, 1, n_genes)]]
    nuclear = rng.lognormal(-0.2, 0.7, n_genes)
    density = s.molecules_per_cell / (4 / 3 * np.pi * (table.radius_um**3).mean()) * VOXEL**3
    activity = np.r_[s.neuropil, np.minimum(rng.gamma(6, 1 / 6, len(table)), 2)]
    zyx = rng.random((int(2 * density * cells.size), 3)) * (np.array(cells.shape) - 1)
    zyx = zyx[rng.random(len(zyx)) < activity[cells[tuple(np.rint(zyx).astype(int).T)]] / 2]
    voxel = tuple(np.rint(zyx).astype(int).T)
    cell, inside = cells[voxel], nuclei[voxel] > 0
    kind = np.where(cell > 0, table.cell_type.to_numpy()[cell - 1], N_TYPES)
    gene = np.empty(len(cell), int)
    for k in range(N_TYPES + 1):
        for where, weight in ((inside, profile[k] * nuclear), (~inside, profile[k])):
            chosen = (kind == k) & where
            gene[chosen] = rng.choice(n_genes, chosen.sum(), p=weight / weight.sum())
    return pd.DataFrame(zyx * VOXEL, columns=["z", "y", "x"]).assign(
        gene=gene, cell_id=cell, nuclear=inside
    )


def autofluorescence(
    s: Section, table: pd.DataFrame, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Places, and light by round and channel, of lipofuscin clumps and fibres."""
    side = (s.size + 2 * PAD) * s.pixel_um
    places, light = [np.zeros((0, 3))], [np.zeros((0, s.rounds, s.channels))]

    def add(points: np.ndarray, level: np.ndarray, reddening: float) -> None:
        colour = np.exp(
            reddening * (np.array(s.wavelengths_um) - 0.6) + rng.normal(0, 0.25, s.channels)
        )
        fading = rng.uniform(0.85, 1) ** np.arange(s.rounds)
        places.append(points)
        light.append(level[:, None, None] * fading[:, None] * colour)

    for cell in table[rng.random(len(table)) < s.lipofuscin].itertuples():
        middle = np.array([cell.z, cell.y, cell.x]) + rng.normal(0, 0.4 * cell.radius_um, 3)
        grains = np.repeat(middle + rng.normal(0, 1.0, (rng.integers(5, 30), 3)), 8, axis=0)
        add(grains + rng.normal(0, 0.2, grains.shape), rng.lognormal(-0.7, 0.5, len(grains)), -2)
    for _ in range(rng.poisson(s.fibres_per_mm2 * side**2 / 1e6)):
        heading = rng.uniform(0, 2 * np.pi) + np.cumsum(rng.normal(0, 0.04, rng.integers(100, 600)))
        path = np.cumsum(0.15 * np.c_[0 * heading, np.sin(heading), np.cos(heading)], axis=0)
        beading = np.exp(ndi.gaussian_filter1d(rng.normal(0, 2, len(path)), 5))
        add(path + rng.random(3) * (s.thickness_um, side, side), 0.25 * beading, -6)
    return np.concatenate(places), np.concatenate(light)


class Objective:
    """Scalar diffraction with spherical aberration, as a transfer function for each defocus."""

    def __init__(self, s: Section, wavelength_um: float) -> None:
        self.s, self.side = s, fft.next_fast_len(s.size + 2 * PAD, real=True)
        self.reach = int(np.ceil((s.thickness_um + 2) / SLAB))
        rho, wave = (np.arange(400) + 0.5) / 400, 2 * np.pi / wavelength_um
        radii = np.arange(0, 16, 0.02)
        defocus = np.arange(-self.reach, self.reach + 1) * SLAB
        phase = wave * defocus[:, None] * np.sqrt(s.immersion**2 - (s.aperture * rho) ** 2)
        pupil = np.exp(1j * (phase + 0.5 * (6 * rho**4 - 6 * rho**2))) * rho
        spread = np.abs(pupil @ special.j0(wave * s.aperture * np.outer(rho, radii))) ** 2
        frequency = np.linspace(0, 0.75 / s.pixel_um, 600)
        transfer = (spread * radii) @ special.j0(2 * np.pi * np.outer(radii, frequency))
        fy, fx = fft.fftfreq(self.side)[:, None], fft.rfftfreq(self.side)
        self.ring = np.rint(np.hypot(fy, fx) / 0.75 * 599).astype("i2")
        self.pixel = (np.sinc(fy) * np.sinc(fx)).astype("f4")
        peaks = np.array(
            [(row[self.ring[::4, ::4]] * self.pixel[::4, ::4]).mean() for row in transfer]
        )
        self.transfer, self.sharpness = (transfer / peaks.max()).astype("f4"), peaks / peaks.max()

    def step(self, defocus_um: np.ndarray) -> np.ndarray:
        return np.clip(np.rint(defocus_um / SLAB).astype(int) + self.reach, 0, 2 * self.reach)

    def image(self, slabs: Iterable[tuple[float, np.ndarray]], focus_um: np.ndarray) -> np.ndarray:
        """The planes at `focus_um`, from pairs of a depth and the light emitted there."""
        total = np.zeros((len(focus_um), *self.ring.shape), "c8")
        for depth, emitted in slabs:
            spectrum = fft.rfft2(emitted, (self.side, self.side))
            for plane, step in zip(total, self.step(depth - focus_um), strict=True):
                plane += spectrum * self.transfer[step][self.ring]
        planes = fft.irfft2(total * self.pixel, (self.side, self.side))
        return np.maximum(planes[:, PAD : PAD + self.s.size, PAD : PAD + self.s.size], 0)

    def points(
        self, z_um: np.ndarray, yx: np.ndarray, light: np.ndarray, focus_um: np.ndarray
    ) -> np.ndarray:
        side = self.side
        seen = (light > 0) & ((yx > -PAD) & (yx < side - PAD - 1)).all(1)
        slab, yx, light = np.rint(z_um[seen] / SLAB), yx[seen] + PAD, light[seen]
        corner, (v, u) = yx.astype(int) @ (side, 1), (yx % 1).T
        index = corner + np.array([[0], [1], [side], [side + 1]])
        share = light * np.array([(1 - v) * (1 - u), (1 - v) * u, v * (1 - u), v * u])

        def emitted(here: np.ndarray) -> np.ndarray:
            flat = np.bincount(index[:, here].ravel(), share[:, here].ravel(), side**2)
            return flat.reshape(side, side).astype("f4")

        return self.image(((k * SLAB, emitted(slab == k)) for k in np.unique(slab)), focus_um)


def enlarged(s: Section, voxels: np.ndarray, order: int = 1) -> np.ndarray:
    """One plane of voxels on the pixels of the padded field."""
    scale = [s.pixel_um / VOXEL] * 2
    return ndi.affine_transform(
        voxels, scale, output_shape=(s.size + 2 * PAD,) * 2, order=order, mode="nearest"
    )


def nuclear_stain(
    s: Section, nuclei: np.ndarray, focus_um: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Nuclei of unequal brightness, with the bright clumps of chromatin that mouse cells have."""
    level = np.r_[0, rng.lognormal(0, 0.35, nuclei.max())].astype("f4")[nuclei]
    clumps = ndi.gaussian_filter((rng.random(nuclei.shape) < 0.003).astype("f4"), 0.9) * 40
    slabs = ((k * VOXEL, enlarged(s, plane)) for k, plane in enumerate(level * (1 + clumps)))
    stain = Objective(s, 0.46).image(slabs, focus_um)
    return stain * 1500 / np.percentile(stain, 99)


def save(s: Section, path: Path, photons: np.ndarray, rng: np.random.Generator) -> None:
    y, x = np.ogrid[: s.size, : s.size]
    vignette = 1 - 0.7 * ((y / s.size - 0.5) ** 2 + (x / s.size - 0.5) ** 2)
    counts = 2.2 * rng.poisson(photons * vignette) + rng.normal(100, 3.5, photons.shape)
    counts = np.clip(counts, 0, s.full_well).astype("u2")
    tifffile.imwrite(
        path,
        counts.max(0) if s.projected else counts,
        imagej=True,
        resolution=(1 / s.pixel_um,) * 2,
        metadata={"unit": "um", "spacing": s.plane_um, "axes": "YX" if s.projected else "ZYX"},
    )


def write_section(s: Section, folder: Path, seed: int = 0, images: bool = True) -> None:
    """Simulate and save. Without `images`, only the table and the answers are written."""
    rng = np.random.default_rng(seed)
    for name in ("raw", "truth", "table"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    names, codes = make_codebook(s, rng)
    table, cells, nuclei = pack_cells(s, rng)
    molecules = scatter_molecules(
        s, table, cells, nuclei, sum(n.startswith("Gene") for n in names), rng
    )
    focus = (s.thickness_um - (s.planes - 1) * s.plane_um) / 2 + np.arange(s.planes) * s.plane_um
    lenses = [Objective(s, wavelength) for wavelength in s.wavelengths_um]
    columns = [f"round{r + 1}_ch{c + 1}" for r in range(s.rounds) for c in range(s.channels)]
    bits = pd.DataFrame(
        codes.reshape(len(names), -1).astype(int), pd.Index(names, name="gene"), columns
    )
    bits.to_csv(folder / "raw/codebook.csv")

    sharpest = lenses[0].sharpness[lenses[0].step(molecules.z.to_numpy()[:, None] - focus)].max(1)
    truth = molecules.assign(
        gene=np.array(names)[molecules.gene],
        faint=sharpest < 0.4,
        z=(molecules.z - focus[0]) * (not s.projected),
    )
    for frame, name in ((truth, "molecules"), (table.copy(), "cells")):
        frame[["y", "x"]] -= PAD * s.pixel_um
        frame.to_csv(folder / f"truth/{name}.csv", index=False)
    imaged = np.s_[PAD:-PAD, PAD:-PAD]
    seen = np.stack(
        [enlarged(s, nuclei[min(round(z / VOXEL), len(nuclei) - 1)], 0)[imaged] for z in focus]
    )
    np.savez_compressed(
        folder / "truth/masks.npz",
        cells=enlarged(s, cells[len(cells) // 2], 0)[imaged],
        nuclei=seen,
        pixel_um=s.pixel_um,
        z_tolerance_um=max(s.plane_um, 0.8),
    )
    within = truth[
        truth[["y", "x"]].apply(lambda v: v.between(0, (s.size - 1) * s.pixel_um)).all(axis=1)
    ]
    within[["x", "y", "z", "gene"]].add_suffix("_um").rename(columns={"gene_um": "gene"}).to_csv(
        folder / "table/molecules.csv", index=False
    )
    widest = np.take_along_axis(
        np.stack([np.bincount(p.ravel(), minlength=len(table) + 1) for p in seen]),
        seen.reshape(len(seen), -1),
        1,
    ).reshape(seen.shape) * (seen > 0)
    from_above = np.take_along_axis(seen, widest.argmax(0)[None], 0)[0]
    tifffile.imwrite(
        folder / "table/nuclei_mask.tif",
        (from_above if s.projected else seen).astype("u2"),
        imagej=True,
        resolution=(1 / s.pixel_um,) * 2,
        metadata={"unit": "um", "spacing": s.plane_um, "axes": "YX" if s.projected else "ZYX"},
    )
    if not images:
        return

    probes = rng.lognormal(0, s.probe_spread, (len(names), s.rounds, 1))
    light = (codes * probes)[molecules.gene] * rng.lognormal(
        0, s.brightness_spread, (len(molecules), 1, 1)
    )
    light *= rng.lognormal(0, 0.25, light.shape) * (rng.random(light.shape) > s.dropout)
    light[:, 1:] += s.carry_over * light[:, :-1]
    n_strays = int(s.strays * len(molecules))
    strays = np.eye(codes[0].size)[rng.integers(codes[0].size, size=n_strays)].reshape(
        -1, *codes.shape[1:]
    )
    places = molecules[["z", "y", "x"]].to_numpy()
    places = np.r_[places, rng.random((n_strays, 3)) * places.max(0)]
    light = np.r_[light, strays * rng.lognormal(-0.3, 0.5, (n_strays, 1, 1))]
    light = light @ (
        np.eye(s.channels)
        + s.crosstalk * (np.eye(s.channels, k=1) + 0.4 * np.eye(s.channels, k=-1))
    )
    parts = (
        24 if s.amplicon_um else 1
    )  # an amplicon is a small irregular cloud, the same in every round
    cloud = (
        rng.normal(size=(len(places), parts, 3))
        * s.amplicon_um
        * rng.lognormal(0, 0.35, (len(places), 1, 1))
    )
    cloud -= cloud.mean(1, keepdims=True)
    glow_places, glow = autofluorescence(s, table, rng)
    glow_inside = (glow_places[:, 0] > 0) & (glow_places[:, 0] < s.thickness_um)
    light = np.r_[
        np.repeat(light, parts, axis=0) * (2.5 / parts if parts > 1 else 1), glow[glow_inside]
    ]
    gain = rng.uniform(0.65, 1.5, s.channels) * rng.uniform(0.85, 1.15, codes.shape[1:])
    light *= s.peak_photons * gain * 0.95 ** np.arange(s.rounds)[:, None]

    haze = enlarged(s, ndi.gaussian_filter((cells > 0).mean(0), 2)) * 0.6
    haze += 0.6 * np.exp(0.2 * smooth_noise(rng, haze.shape, 1.2 / s.pixel_um))
    stain = nuclear_stain(s, nuclei, focus, rng)
    beads = rng.uniform(-PAD, s.size + PAD, (s.size**2 // 8000, 2))
    shifts = rng.normal(0, 1, (s.channels, 3)) * (0.8, 0.8, 1.2 / s.size)
    depths = rng.normal(0, 0.12, s.channels)
    shifts[0], depths[0] = 0, 0
    y, x = np.mgrid[: s.size, : s.size].astype("f4")
    for r in range(s.rounds):
        moved = r > 0
        drift, turn = (
            rng.uniform(-1, 1, 2) * s.drift * moved,
            rng.uniform(-1, 1) * np.radians(s.rotation_deg) * moved,
        )
        waves = rng.uniform(-1, 1, (2, 3, 4)) * (s.warp * moved, 0.008, 0.008, np.pi)
        sunk = rng.uniform(-1, 1) * s.focus_drift_um * moved
        shaken = places + rng.normal(0, s.jitter_um, places.shape)
        emitters = np.r_[(shaken[:, None] + cloud).reshape(-1, 3), glow_places[glow_inside]]
        wanted = emitters[:, 1:] / s.pixel_um - PAD
        for c, lens in enumerate(lenses):
            offset = misalignment(s, drift + shifts[c, :2], turn, shifts[c, 2], waves)
            found = wanted
            for _ in range(4):
                found = wanted - np.stack(offset(*found.T), 1)
            dy, dx = offset(y, x)
            photons = lens.points(emitters[:, 0], found, light[:, r, c], focus + sunk + depths[c])
            photons += (
                ndi.map_coordinates(haze, [y + dy + PAD, x + dx + PAD], order=1)
                * s.background_photons
                * gain[r, c]
            )
            save(s, folder / f"raw/round{r + 1}_ch{c + 1}.tif", photons, rng)
        if s.projected or not moved:
            dy, dx = misalignment(s, drift, turn, 0, waves)(y, x)
            view = np.stack(
                [ndi.map_coordinates(p, [y + dy, x + dx], order=1, mode="mirror") for p in stain]
            )
            save(s, folder / f"raw/round{r + 1}_DAPI.tif", view + 40, rng)
        # Beads lie on the glass, so they move with the stage but not with the tissue.
        if s.rounds > 1 and not s.projected:
            found = beads - np.stack(misalignment(s, drift, turn, 0, 0 * waves)(*beads.T), 1)
            photons = lenses[0].points(
                np.full(len(beads), focus[0]), found, np.full(len(beads), 3000.0), focus + sunk
            )
            save(s, folder / f"raw/round{r + 1}_beads.tif", photons + 30, rng)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("scenario", choices=SECTIONS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--size", type=int, help="the field's side in pixels")
    parser.add_argument(
        "--no-images", action="store_true", help="write only the table and the answers"
    )
    parser.add_argument(
        "--set", nargs="*", default=[], metavar="NAME=VALUE", help="change a number of Section"
    )
    args = parser.parse_args()
    s = SECTIONS[args.scenario]
    changes = {
        name: type(getattr(s, name))(value)
        for name, value in (pair.split("=") for pair in args.set)
    }
    write_section(
        replace(s, size=args.size or s.size, **changes), args.folder, args.seed, not args.no_images
    )


if __name__ == "__main__":
    main()
