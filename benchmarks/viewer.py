"""How long the viewer takes to open a whole slide, and to answer a pan, a zoom or a new colour.

    xvfb-run -a -s "-screen 0 1600x1000x24" python benchmarks/viewer.py FOLDER [--molecules 20e6]

The first call makes a project in FOLDER, from random molecules in a grid of cells. The times are
the plugin's own work up to the finished picture, and leave out the graphics card's. The peer is a
napari Points layer, which is given a hundredth of the molecules.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import psutil

GENES, CELL_UM, PER_CELL = 500, 15.0, 100


def make(folder, molecules):
    import shapely

    from napari_stx import Project, Recipe
    from napari_stx.model.cells import Assignment, count_cells
    from napari_stx.model.dataset import Dataset
    from napari_stx.model.molecules import as_molecules

    rng, count = np.random.default_rng(0), molecules // PER_CELL
    y, x = np.array(np.divmod(np.arange(count), int(count**0.5))) * CELL_UM
    cells = pd.DataFrame({"x": x, "y": y}, pd.RangeIndex(1, count + 1))
    kinds = (y // 600 + (rng.random(count) < 0.2) * rng.integers(0, 12, count)).astype(int) % 12
    cells["type"] = pd.Categorical.from_codes(kinds, [f"type {k + 1}" for k in range(12)])
    owner = np.repeat(np.arange(count), PER_CELL)
    codes = (rng.geometric(0.05, len(owner)) + 40 * kinds[owner]) % GENES
    table = pd.DataFrame({"x": x[owner], "y": y[owner]}) + rng.normal(0, 3, (len(owner), 2))
    table["gene"] = pd.Categorical.from_codes(codes, [f"Gene{k}" for k in range(GENES)])
    table["quality"], table["cell_id"] = rng.random(len(owner), "f4"), owner + 1
    table = as_molecules(table)
    outlines = pd.Series(shapely.buffer(shapely.points(x, y), 7, quad_segs=4), cells.index)
    made = Assignment(count_cells(table, cells), table, outlines=outlines)
    (folder / "data").mkdir(parents=True)
    dataset = Dataset("A simulated slide", (), molecules=table, assignment=made)
    with mock.patch("napari_stx.pipeline.opening.read", return_value=dataset):
        Project(folder / "project", Recipe((folder / "data",), analyses={})).run("open")


def peak_gb():
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 1e9
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e9 if sys.platform == "darwin" else 1e9 / 1024
    )


def measure(folder, screenshot):
    os.environ["NAPARI_CONFIG"] = ""
    import napari
    from qtpy.QtWidgets import QApplication

    from napari_stx.gui.app import dock_of
    from napari_stx.gui.layers.colouring import ColourBy

    viewer = napari.Viewer()
    viewer.window.resize(1400, 900)
    dock = dock_of(viewer)
    scene = dock.scene

    def wait():
        QApplication.processEvents()
        while not dock.is_idle:
            time.sleep(0.01)
            QApplication.processEvents()

    def timed(action):
        start = time.perf_counter()
        action()
        return time.perf_counter() - start

    def redraw():
        for layer in viewer.layers:
            layer.refresh(extent=False, thumbnail=False)
        scene.molecules.caption(scene.view)

    wait()
    (folder / "project" / "view.json").unlink(missing_ok=True)
    opening = timed(lambda: (dock.session.open([folder / "project"]), wait()))
    index, shapes = scene.molecules.index, scene.cells.shapes
    print(f"{index.counts.sum():,} molecules and {len(shapes.ids):,} cells open in {opening:.1f} s")
    side, rows = index.extent[2] - index.extent[0], {}
    for width in (side, side / 4, 700, 400, 50):
        scene.go_to(side / 2, side / 2, width=width)
        viewer.screenshot(flash=False)
        wait()
        genes = (["Gene1"], index.genes[::2], None)
        colours = (
            ColourBy("gene", "Gene1"),
            ColourBy("obs", "total_counts"),
            ColourBy("obs", "type"),
        )
        rows[round(width)] = {
            "pan or zoom": max(timed(redraw) for _ in range(3)),
            "change of gene": max(timed(lambda g=g: scene.molecules.choose(g)) for g in genes),
            "recolour cells": max(timed(lambda c=c: scene.cells.colour_by(c)) for c in colours),
        }
        if screenshot and width == side / 4:
            scene.cells.colour_by(None)
            dock.window().grab().save(str(screenshot))
    print("Seconds, the worst of three, by the width of the view in µm:")
    print(pd.DataFrame(rows).round(3).to_string())
    print(f"Peak memory {peak_gb():.2f} GB")
    sample = dock.session.snapshot.calls.iloc[::100]
    colours = index.colours[sample["gene"].cat.codes]
    places = sample[["y", "x"]].to_numpy()
    peer = timed(lambda: viewer.add_points(places, face_color=colours, units="um"))
    print(f"A Points layer adds {len(sample):,} molecules in {peer:.1f} s")
    print(f"That is {100 * peer / opening:.1f} times our whole opening, for each molecule")
    viewer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--molecules", type=float, default=20e6)
    parser.add_argument("--screenshot", type=Path)
    parser.add_argument("--make", action="store_true", help="only make the project")
    options = parser.parse_args()
    if options.make:
        make(options.folder.resolve(), int(options.molecules))
    else:
        if not options.folder.exists():
            # In a process of its own, so that its memory is not counted.
            subprocess.run([sys.executable, *sys.argv, "--make"], check=True)
        measure(options.folder.resolve(), options.screenshot)
