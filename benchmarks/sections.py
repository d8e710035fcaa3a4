"""Accuracy, refusals and speed of align_sections and align_image. Lengths are micrometres.

python benchmarks/sections.py serial|slant|landmarks|damage|spots|unrelated|images|speed [--seeds 3]
"""

import argparse
import json
import sys
import tempfile
from itertools import combinations, product
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import tifffile
from common import measure, public_data
from PIL import Image

import napari_stx as stx
from napari_stx.io.later_image import read_image
from napari_stx.methods.analyse.sections.transforms import Transform, to_common_frame

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import section_tissues as tissues
from section_tissues import BRAINS, BREASTS, as_sections, errors, from_density, planted


def run(method, *inputs, **options):
    """The result, or None if it stopped."""
    with stx.Work().active():
        try:
            return method(*inputs, **options)
        except stx.InputError:
            return None


def outcome(found, truth):
    """Each moved section's error, with ? where its side is marked as not known."""
    if found is None:
        return "stops"
    known = found.extras["sections"].table.set_index("sample")["side_known"].fillna(True)
    misses = errors(found, truth).iloc[1:]
    return " ".join(f"{miss:.0f}{'?' * (not known[name])}" for name, miss in misses.items())


def serial(seeds):
    typed = tissues.hypothalamus(public_data())
    indicators = pd.get_dummies(typed.obs["cell_type"]).to_numpy(np.float32)
    forms = {
        "types": typed,
        "types as X": anndata.AnnData(indicators, typed.obs[["sample"]], obsm=typed.obsm),
        "places only": anndata.AnnData(obs=typed.obs[["sample"]], obsm=typed.obsm),
    }
    for seed in seeds:
        for name, cells in forms.items():
            print(f"{name}: {outcome(run(stx.align_sections, planted(cells, seed)), cells)}")
        upright = planted(typed, seed, [False] * 11)
        print(f"types, turns only: {outcome(run(stx.align_sections, upright), typed)}")


def slant(seeds):
    for depth in (0, 0.5, 1, 2):
        for seed in seeds:
            truth = tissues.slanted(seed, depth)
            print(f"{depth}: {outcome(run(stx.align_sections, planted(truth, seed)), truth)}")


def landmarks(seeds):
    for names in (BRAINS, BREASTS):
        for count, transform in ((8000, "rigid"), *product([50_000], ("rigid", "affine", "bent"))):
            misses = []
            for seed in seeds:
                rng = np.random.default_rng(seed)
                (a, targets), (b, marks) = (
                    from_density(public_data(), n, count, rng) for n in names
                )
                found = run(stx.align_sections, as_sections({"a": a, "b": b}), transform=transform)
                moved = to_common_frame(found.extras["transforms"], "b", marks)
                misses.append(round(np.linalg.norm(moved - targets, axis=1).mean()))
            print(names[0], count, transform, misses)


def damage(seeds):
    """Two draws of cells from one density map, so that the truth is known."""
    for seed in seeds:
        rng = np.random.default_rng(seed)
        for name in (BRAINS[1], BREASTS[0]):
            a, b = (from_density(public_data(), name, 60_000, rng)[0] for _ in range(2))
            middle = np.median(a, axis=0)

            def window(places, shift, half=1500, middle=middle):
                return places[np.abs(places - middle - shift).max(axis=1) < half]

            corner = (b > middle + 300).all(axis=1)
            cases = {
                "a corner lost": (a, b[~corner]),
                "a small crop": (a, window(b, 700, 1200)),
                **{f"frames {d} apart": (window(a, 0), window(b, (d, 0))) for d in (60, 200, 800)},
            }
            for case, pair in cases.items():
                truth = as_sections(dict(zip("ab", pair, strict=True)))
                print(name, case, outcome(run(stx.align_sections, planted(truth, seed)), truth))
            cells = as_sections({"a": a, "b": b + 500 * corner[:, None]})
            found = run(stx.align_sections, planted(cells, seed))
            kept = np.r_[np.ones(len(a), bool), ~corner]
            misses = np.linalg.norm(found.table[["x", "y"]] - cells.obsm["spatial"], axis=1)
            print(name, f"a corner torn off, the rest {misses[kept][len(a) :].mean():.0f}")


def bulbs():
    """The cells of mob-he-4sections, at 8.3 µm to a pixel of their pictures."""
    folder, places, counts = public_data() / "tables/mob-he-4sections", {}, []
    for name in ("MOB1", "MOB2", "MOB3", "MOB4"):
        table = pd.read_csv(folder / f"{name}_counts.tsv.gz", sep="\t", index_col=0)
        spots = pd.read_csv(folder / f"{name}_spots.tsv", sep="\t").query("selected == 1")
        spots = spots.set_axis(spots["x"].astype(str) + "x" + spots["y"].astype(str))
        spots = spots[spots.index.isin(table.index)]
        places[name] = 8.3 * spots[["pixel_x", "pixel_y"]].to_numpy()
        counts.append(table.loc[spots.index])
    return as_sections(places, pd.concat(counts).to_numpy(np.float32))


def spots(seeds):
    """No truth is known, so the answer without planted moves stands in for it."""
    tables = public_data() / "tables"
    stems = [tables / f"breast-serial-4/slice{number}" for number in (1, 2, 3, 4)]
    counts = pd.concat([pd.read_csv(f"{stem}.csv.gz", index_col=0) for stem in stems])
    places = {stem.name: 200 * np.loadtxt(f"{stem}_coor.csv", delimiter=",") for stem in stems}
    sets = {"breast": as_sections(places, counts.to_numpy(np.float32)), "bulb": bulbs()}
    for pair in (("C2", "D2"), ("E1", "E2")):
        files = {n: tables / f"sections-landmarks/heart_CN73_{n}_cells.csv.gz" for n in pair}
        places = {name: pd.read_csv(file)[["x", "y"]].to_numpy() for name, file in files.items()}
        sets[f"heart {pair[0]}"] = as_sections(places)
    for name, cells in sets.items():
        truth = cells.copy()
        truth.obsm["spatial"] = run(stx.align_sections, cells).table[["x", "y"]].to_numpy()
        print(name, [outcome(run(stx.align_sections, planted(cells, s)), truth) for s in seeds])
        for by in ("outline", "expression")[: 1 + bool(cells.n_vars)]:
            print(f"  by {by}:", outcome(run(stx.align_sections, cells, by=by), truth))


def unrelated(seeds):
    """Crops of different tissues in equal frames, and simulated organs, none of which match."""
    placed = []
    for seed in seeds:
        rng, crops = np.random.default_rng(seed), []
        for name in (BRAINS[1], BREASTS[0]):
            places = from_density(public_data(), name, 80_000, rng)[0]
            for corner in ((-1500, -1200), (1500, 1200)):
                middle = np.median(places, axis=0) + corner + rng.uniform(-300, 300, 2)
                crops.append(places[np.abs(places - middle).max(axis=1) < 1100])
        organs = [tissues.cut(rng, 3000, organ=10 * seed + organ)[0] for organ in range(5)]
        for a, b in (*combinations(crops, 2), *combinations(organs, 2)):
            placed.append(run(stx.align_sections, as_sections({"a": a, "b": b})) is not None)
    print(f"{sum(placed)} of {len(placed)} unrelated pairs are placed")


def pictures():
    """Each name, its cells, its image, and the cells' true pixels."""
    tables, cells = public_data() / "tables", bulbs()
    for name in cells.obs["sample"].unique():
        own = cells[cells.obs["sample"] == name].copy()
        image = np.array(Image.open(tables / f"mob-he-4sections/{name}.jpg"))
        yield name, own, image, own.obsm["spatial"] / 8.3
    folder = tables / "dlpfc-151510-counts"
    cells = anndata.read_h5ad(folder / "dlpfc151510.h5ad")
    listed = pd.read_csv(folder / "spatial/tissue_positions_list.txt", header=None, index_col=0)
    full = listed.loc[cells.obs_names, [5, 4]].to_numpy()
    factor = json.loads((folder / "spatial/scalefactors_json.json").read_text())
    cells.obsm["spatial"] = 0.73 * full
    image = np.array(Image.open(folder / "spatial/tissue_lowres_image.png"))[..., :3]
    yield "DLPFC", cells, image, full * factor["tissue_lowres_scalef"]
    folder = tables / "merscope-brain-mini"
    corners = pd.read_csv(folder / "cell_boundaries/z0_polygons.gz", sep=None, engine="python")
    places = corners.groupby("poly_ID")[["x", "y"]].mean().to_numpy()
    for name in ("dapi", "polyT"):
        image = np.array(Image.open(folder / f"images/mini_dataset_{name}_z0.jpg"))
        shares = (places - (6400.029, -4699.967)) / (500.008, -450.04)
        yield name, as_sections({"a": places}), image, shares * image.shape[1::-1] - 0.5


def images(seeds):
    for name, cells, image, pixels in pictures():
        misses = []
        for seed in seeds:
            rng = np.random.default_rng([seed, len(cells)])
            move = rng.uniform(0, 2 * np.pi), rng.random() < 0.5, rng.uniform(0.5, 1.2)
            moved, places = tissues.turned(image, pixels, *move)
            if found := run(stx.align_image, cells, moved):
                back = Transform(found.extras["transform"].arrays["matrix"])(places)
                misses.append(f"{np.linalg.norm(back - cells.obsm['spatial'], axis=1).mean():.1f}")
            else:
                misses.append("stops")
        print(name, *misses)


def speed(seeds):
    def report(name, function):
        _, seconds, cpu, peak = measure(function)
        print(f"{name}: {seconds:.1f} s, {cpu:.1f} CPU s, {peak:.2f} GB")

    rng = np.random.default_rng(seeds[0])
    cells = planted(tissues.hypothalamus(public_data()), seeds[0])
    report("12 sections", lambda: run(stx.align_sections, cells))
    places = {name: from_density(public_data(), BRAINS[1], 200_000, rng)[0] for name in "abcde"}
    cells = planted(as_sections(places), seeds[0])
    report("5 sections of 200,000 cells", lambda: run(stx.align_sections, cells))
    small = tissues.haematoxylin_eosin(places["a"])[0]
    with tempfile.TemporaryDirectory() as folder:
        rows, columns = (side // 32 for side in small.shape[:2])
        blocks = (small[32 * r :, 32 * c :][:32, :32] for r in range(rows) for c in range(columns))
        tiles = (block.repeat(8, 0).repeat(8, 1) for block in blocks)
        path, shape = Path(folder) / "he.tif", (256 * rows, 256 * columns, 3)
        tifffile.imwrite(path, tiles, shape=shape, dtype="u1", tile=(256, 256), compression="jpeg")
        cells = as_sections({"a": places["a"]})
        report(f"an image of {shape}", lambda: stx.align_image(cells, read_image(path)))


if __name__ == "__main__":
    functions = serial, slant, landmarks, damage, spots, unrelated, images, speed
    tasks = {f.__name__: f for f in functions}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", choices=tasks)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=100)
    given = parser.parse_args()
    for task in given.tasks:
        tasks[task](range(given.first_seed, given.first_seed + given.seeds))
