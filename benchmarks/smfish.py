"""Accuracy and CPU time of both finders of spots, and of the classic decoders.

python benchmarks/smfish.py [yardstick] [variants] [classic]
"""

import argparse
import time

from common import phantom, score

from napari_stx import simulate
from napari_stx.io.open import open_data
from napari_stx.methods.registry import find_method
from napari_stx.model.molecules import passing
from napari_stx.model.work import Work

FINDERS = ("predict_spots", "find_spots")
FILTERS = ("band_pass", "top_hat", "richardson_lucy")
VARIANTS = (
    {},
    {"spot_sigma_px": 0.8},
    {"spot_sigma_px": 2.2},
    {"brightness": 40},
    {"brightness": 4000},
    {"crosstalk": 0.3, "carry_over": 0.15},
    {"molecules_per_cell": 250},
    {"planes": 9, "size": 256},
)


def run(name, *data, **parameters):
    """A method's result, what it measured, and its CPU seconds."""
    start = time.process_time()
    with Work().active() as work:
        result = find_method(name).function(*data, **parameters)
    return result, work.measured, time.process_time() - start


def registered(scenario, seed):
    """A yardstick scenario's folder, its registered images and its codebook."""
    folder = phantom(scenario, seed)
    data = open_data(folder / "raw")
    return folder, run("register_spots", data.images, data.codebook)[0], data.codebook


def graded(folder, molecules):
    """Precision, recall and F1 by the yardstick's own scorer."""
    figures = score(folder, passing(molecules))
    return [figures[name] for name in ("precision", "recall", "f1")]


def show(label, figures, seconds, note=""):
    precision, recall, f1 = figures[:3]
    print(f"{label:<48} P {precision:.3f}  R {recall:.3f}  F1 {f1:.3f}  {seconds:4.1f} s {note}")


def yardstick():
    for seed in range(3):
        folder, images, codebook = registered("smfish", seed)
        for name in FINDERS:
            molecules, _, seconds = run(name, images, codebook)
            show(f"{folder.name}, {name}", graded(folder, molecules), seconds)


def variants():
    for options in VARIANTS:
        settings = {"size": 384, "granules": 10, "hot_pixels": 5, "seed": 7} | options
        sample = simulate.experiment(code="smfish", **settings)
        for name in FINDERS:
            molecules, _, seconds = run(name, sample.aligned, sample.codebook)
            show(f"{options}, {name}", sample.score(molecules), seconds)


def classic():
    for scenario, names in (
        ("iss", ("per_round_maximum", "link_spots", "decode_pixels")),
        ("merfish", ("decode_pixels",)),
    ):
        folder, images, codebook = registered(scenario, 0)
        trials = [(name, {"filter": one}) for name in names for one in FILTERS]
        for name, parameters in [("matching_pursuit", {}), *trials]:
            molecules, measured, seconds = run(name, images, codebook, **parameters)
            label = " ".join([scenario, name, *parameters.values()])
            rate = f" error rate {measured['misidentification_rate']:.1%}"
            show(label, graded(folder, molecules), seconds, rate)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (yardstick, variants, classic)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    for name in parser.parse_args().parts:
        parts[name]()
