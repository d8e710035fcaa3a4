"""Peak memory and time against the number of molecules, through the command line.

`decode` repeats the chunks of one simulated field over a slide, so all that follows the finder is
real: checkpoints, seams, rating, the threshold and storing. `open`, `assign` and `export` take a
synthetic table of 300 molecules a cell, with its nuclei.

    python benchmarks/molecules.py --millions 1 3 10
"""

import argparse
import importlib
import math
import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import tifffile
from common import OURS, section, watch
from pyarrow import csv, parquet

STEPS = ("decode", "open", "assign", "export")
PER_CELL, GENES, TYPES, BATCH = 300, 300, 12, 1_000_000
PIXEL_UM, PITCH, TILE, RADIUS = 0.5, 32, 512, 7  # the last three in pixels
FOUND = {}  # the real finder, and what it gave for each window


def write_nuclei(path, centres):
    """Discs around `centres`, which are (tile row, tile column, cell row, cell column, 2)."""
    numbers = np.arange(1, centres[..., 0].size + 1, dtype=np.uint32).reshape(centres.shape[:-1])
    y, x = np.ogrid[:TILE, :TILE]

    def tiles():
        for at in np.ndindex(centres.shape[:2]):
            own = (centres[at] - np.multiply(at, TILE))[y // PITCH, x // PITCH]
            inside = (y - own[..., 0]) ** 2 + (x - own[..., 1]) ** 2 <= RADIUS**2
            yield numbers[at][y // PITCH, x // PITCH] * inside

    shape = np.multiply(centres.shape[:2], TILE).tolist()
    options = {"tile": (TILE, TILE), "compression": "zlib", "compressionargs": {"level": 1}}
    tifffile.imwrite(path, tiles(), shape=shape, dtype=np.uint32, bigtiff=True, **options)


def write_slide(folder, count, suffix, shuffled):
    """A table of about `count` molecules, a tenth of them strays, and the nuclei of its cells."""
    rng, across = np.random.default_rng(0), TILE // PITCH
    side = max(round(math.sqrt(count / PER_CELL) / across), 1)
    row, column, down, right = np.indices((side, side, across, across), np.float32)
    corners = np.stack([row * TILE + down * PITCH, column * TILE + right * PITCH], -1)
    centres = corners + rng.uniform(RADIUS + 1, PITCH - RADIUS - 1, corners.shape).astype("f4")
    write_nuclei(folder / "nuclei.tif", centres)
    centres = centres.reshape(-1, 2) * PIXEL_UM
    types = rng.integers(TYPES, size=len(centres))
    profiles = [rng.choice(GENES, 4096, p=rng.dirichlet(np.full(GENES, 0.3))) for _ in range(TYPES)]
    profiles, names = np.array(profiles, np.int16), [f"Gene{n}" for n in range(GENES)]

    def batch(start):
        cell = np.arange(start, min(start + BATCH, count)) * len(centres) // count
        cell = rng.integers(len(centres), size=len(cell)) if shuffled else cell
        spread = np.where(rng.random(len(cell)) < 0.1, np.float32(12), np.float32(3))
        places = centres[cell].T + spread * rng.standard_normal((2, len(cell)), np.float32)
        y, x = np.abs(places) % (side * TILE * PIXEL_UM)
        genes = profiles[types[cell], rng.integers(4096, size=len(cell))]
        return pa.table(
            {"x_um": x, "y_um": y, "gene": pa.DictionaryArray.from_arrays(genes, names)}
        )

    path = folder / f"molecules.{suffix}"
    with (csv.CSVWriter if suffix == "csv" else parquet.ParquetWriter)(
        path, batch(0).schema
    ) as out:
        for start in range(0, count, BATCH):
            out.write_table(batch(start))
    return path


def decode_repeated(count):
    """The command, with the field's chunks found once and then repeated up to `count` calls."""
    from napari_stx import cli

    decoder = importlib.import_module("napari_stx.methods.decode.matching_pursuit")
    find_in_chunks = decoder.find_in_chunks

    def over_a_slide(experiment, finder, settings, **options):
        FOUND["finder"] = finder
        copies = math.ceil(count / len(find_in_chunks(experiment, found_once, settings, **options)))
        (tile,), across = experiment.tiles, math.isqrt(copies) + 1
        places = (np.multiply(divmod(n, across), tile.shape).tolist() for n in range(copies))
        tiles = (replace(tile, name=str(n), origin=tuple(at)) for n, at in enumerate(places))
        slide = replace(experiment, tiles=tuple(tiles))
        return find_in_chunks(slide, found_once, settings, **options)

    decoder.find_in_chunks = over_a_slide
    return cli.main()


def found_once(tile, window, *settings):
    if str(window) not in FOUND:
        FOUND[str(window)] = FOUND["finder"](tile, window, *settings)
    return FOUND[str(window)]


def commands(folder, count, options):
    """Each step's command, when its input is ready."""
    project = folder / "project"
    if "decode" in options.steps:
        raw = section("brain", 7) / "raw"
        yield "decode", [sys.executable, __file__, "--repeat", count, "run", raw, "--out", project]
        shutil.rmtree(project)
    if {*options.steps} - {"decode"}:
        (folder / "data").mkdir()
        table = write_slide(folder / "data", count, options.format, options.shuffled)
        masks = ["--masks", table.with_name("nuclei.tif"), "--mask-pixel-um", PIXEL_UM]
        yield "open", [*OURS, "run", table, "--out", project, *masks]
    if "assign" in options.steps:
        yield "assign", [*OURS, "apply", project, options.method]
    if "export" in options.steps:
        yield "export", [*OURS, "export", project, folder / "export"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--millions", type=float, nargs="+", default=[1, 3, 10])
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--method", default="learn_cells", help="of assignment")
    parser.add_argument("--format", choices=["parquet", "csv"], default="parquet")
    parser.add_argument("--shuffled", action="store_true", help="rows in no spatial order")
    parser.add_argument("--source", type=Path, help="the src folder of another version")
    parser.add_argument("--scratch", type=Path, help="needs 200 bytes a molecule")
    options = parser.parse_args()
    print("| Million molecules | Step | Seconds | Peak MB | Result |\n|---|---|---|---|---|")
    for millions in options.millions:
        with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
            for step, command in commands(Path(folder), int(millions * 1e6), options):
                until = ["--until", step] * (step in ("decode", "open"))
                seconds, peak, said = watch(*command, *until, source=options.source)
                lines = [line for line in said.splitlines() if "molecules" in line] or [""]
                result = lines[-1].strip()[:80] * (step != "export")
                print(
                    f"| {millions:g} | {step} | {seconds:.1f} | {peak:.0f} | {result} |", flush=True
                )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--repeat"]:
        count, sys.argv[1:] = int(sys.argv[2]), sys.argv[3:]
        sys.exit(decode_repeated(count))
    main()
