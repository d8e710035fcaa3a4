"""Wall time, CPU time and peak memory of every method, every command and the dock, worst first.

    python benchmarks/everything.py [methods] [commands] [dock] [--size large] [--only NAME ...]

Each command runs in a fresh process. So does each method, with reading and storing, but the
libraries that all need are loaded beforehand: the command `apply` shows what those cost. "step" is
a method's own share. The first run after an install compiles: with `--repeats 2`, "first" shows
what that costs. The dock needs a display, such as `xvfb-run -a` gives. The inputs are simulated
from a seed that nothing was tuned on, and are kept in NAPARI_STX_PHANTOMS. Methods and commands
come from the product's own lists, and any that cannot be run makes this fail.
"""

import argparse
import functools
import json
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import tifffile
from common import OURS, PHANTOMS, measure, watch
from everything_inputs import SIZES, arguments_for, fresh_copy, kind_for

import napari_stx as stx
from napari_stx.cli import _COMMANDS
from napari_stx.cli.process import tune
from napari_stx.methods.registry import all_methods

HERE = Path(__file__).parent
PRELOADED = ["everything_inputs", "numba", "pyarrow.parquet", "napari_stx.pipeline.project"]


def timed(*command):
    """A row of figures, and the command's last line."""
    before = os.times()
    wall, peak, output = watch(*command)
    cpu = sum(os.times()[2:4]) - sum(before[2:4])
    return {"wall s": wall, "CPU s": cpu, "peak MB": peak}, output.strip().rpartition("\n")[2]


def apply(project, method, step, arguments):
    def run():
        with stx.Work().active():
            (opened := stx.open_project(project)).apply(method, step, **arguments)
        return opened

    tune(["apply"])
    opened, wall, cpu, peak = measure(run)
    own = opened.status(step).record.seconds
    return {"wall s": wall, "CPU s": cpu, "peak MB": peak * 1e9 / 2**20, "step s": own}


def methods(data, scratch):
    context = multiprocessing.get_context("spawn" if os.name == "nt" else "forkserver")
    context.set_forkserver_preload(PRELOADED)

    def run(method):
        if method.install_hint:
            print(f"{method.name} is left out, for want of {method.needs}.", flush=True)
            return {}
        folder = data(kind_for(method))
        step = "timed" if method.stage == "analyse" else method.stage
        project = fresh_copy(folder, scratch() / "project", without=step)
        with ProcessPoolExecutor(1, context) as process:
            job = process.submit(apply, project, method.name, step, arguments_for(method, folder))
            return {method.name: job.result()}

    return {method.name: functools.partial(run, method) for method in all_methods()}


def commands(data, scratch):
    def project(kind):
        return fresh_copy(data(kind), scratch() / "project")

    def marks():
        nuclei = stx.open_project(data("barcodes") / "project").lesson("nuclei", (0, 0, 50, 50))
        tifffile.imwrite(path := scratch() / "marks.tif", nuclei.marks.astype(np.uint16))
        return "nuclei", "--marks", path, "--region", "0,0,50,50", "--steps", 20

    arguments = {
        "demo": lambda: ("--out", scratch() / "demo", "--no-view"),
        "inspect": lambda: (data("barcodes") / "data",),
        "inspect 400 tiles": lambda: (data("slide") / "data",),
        "run": lambda: (data("barcodes") / "data", "--out", scratch() / "project"),
        "run tissue": lambda: (data("tissue") / "data", "--out", scratch() / "project"),
        "apply": lambda: (project("tissue"), "geary"),
        "teach": lambda: (project("barcodes"), *marks()),
        "methods": tuple,
        "relink": lambda: (project("barcodes"), data("barcodes") / "data"),
        "figure": lambda: (project("barcodes"), scratch() / "figure.png"),
        "figure tissue": lambda: (project("tissue"), scratch() / "figure.png"),
        "report": lambda: (project("barcodes"),),
        "report tissue": lambda: (project("tissue"),),
        "report 400 tiles": lambda: (project("slide"),),
        "export": lambda: (project("barcodes"), scratch() / "out", "--images", "ome-zarr"),
        "export tissue": lambda: (project("tissue"), scratch() / "out"),
    }
    if forgotten := {*_COMMANDS} - {*arguments, "view"}:  # `view` is the dock
        sys.exit(f"Give the arguments of {', '.join(forgotten)}.")

    def run(name):
        return {name: timed(*OURS, name.split()[0], *arguments[name]())[0]}

    return {name: functools.partial(run, name) for name in arguments}


def dock(data, scratch):
    def session(kind):
        project = fresh_copy(data(kind), scratch() / "project")
        rows = timed(sys.executable, HERE / "everything_dock.py", kind, data(kind), project)[1]
        return {f"{kind}: {action}": row for action, row in json.loads(rows).items()}

    return {kind: functools.partial(session, kind) for kind in ("barcodes", "tissue", "slide")}


def main(given, temporary):
    @functools.cache
    def data(kind):
        make = HERE / "everything_inputs.py"
        return Path(timed(sys.executable, make, kind, given.size, given.seed)[1])

    def scratch():
        return Path(tempfile.mkdtemp(dir=temporary))

    tables, failed = [], []
    for part in given.parts or PARTS:
        for name, job in PARTS[part](data, scratch).items():
            if given.only and not {name, name.split()[0]} & {*given.only}:
                continue
            try:
                runs = [pd.DataFrame(job()).T for _ in range(given.repeats)]
            except Exception as error:
                print(f"{name} failed: {str(error).strip().splitlines()[-1:]}", flush=True)
                failed.append(name)
                continue
            if runs[0].empty:
                continue
            best = pd.concat(runs).groupby(level=0, sort=False).min()
            best = best.assign(**{"first s": runs[0]["wall s"]}) if len(runs) > 1 else best
            tables.append(best.assign(part=part))
            print(best.round(2).to_string(header=False), file=sys.stderr, flush=True)
    if tables:
        table = pd.concat(tables).sort_values("wall s", ascending=False)
        print(table.round(2).round({"peak MB": 0}).to_string(na_rep=""))
    if failed or not tables:
        sys.exit(f"Not timed: {', '.join(failed or given.only)}.")


PARTS = {part.__name__: part for part in (methods, commands, dock)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--size", choices=SIZES, default="small")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="methods, commands, or data")
    parser.add_argument("--seed", type=int, default=1900)
    parser.add_argument("--repeats", type=int, default=1, help="the best of so many counts")
    PHANTOMS.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=PHANTOMS) as temporary:
        main(parser.parse_args(), temporary)
