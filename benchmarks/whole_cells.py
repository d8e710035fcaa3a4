"""The pixel classifier, the outlines of cultured cells, and link_spots with the network.

    python benchmarks/whole_cells.py [PART ...]

Strokes are simulated from each image's labels. Times are CPU seconds.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from checks import opened
from common import PHANTOMS, public_data, score

import napari_stx as stx
from napari_stx.methods.segment.bodies import with_bodies
from napari_stx.model.molecules import passing

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from cell_stains import culture, strokes_of, tissue
from stained import dsb2018, overlaps, stain


def matched(pairs):
    """F1 at an IoU above 0.5 over (found, true) labels, and the true objects' median IoU."""
    ious = [overlaps(found, true) for found, true in pairs]
    f1 = 2 * sum((iou > 0.5).sum() for iou in ious) / sum(sum(iou.shape) for iou in ious)
    return {"f1": f1, "iou": np.median(np.hstack([iou.max(0, initial=0) for iou in ious]))}


def strokes(scratch):
    """Six painted objects: in each real image, and in one simulated slide for three others."""
    model, pairs = scratch / "pixels.npz", []
    for image, true in dsb2018(public_data()):
        stx.teach_pixels(image, None, strokes_of(true), model)
        pairs.append((np.array(stx.classify_pixels(image, model=model)), true))
    yield {"images": "nuclei-dsb2018", "method": "classify_pixels", **matched(pairs)}

    def slide(seed, zoom=1.0, gain=1.0, side=320):
        true, *stains = tissue(seed, zoom=zoom, side=side)
        return true, [stx.Raster(one * gain, 0.5 / zoom) for one in stains]

    painted, taught = slide(10)
    both = stx.teach_pixels(*taught, strokes_of(painted), model)
    alone = stx.teach_pixels(None, taught[1], strokes_of(painted), scratch / "alone.npz")
    methods = {
        "classify_pixels": lambda stains: stx.classify_pixels(*stains, model=both),
        "with no nuclei": lambda stains: stx.classify_pixels(None, stains[1], model=alone),
        "watershed_cells": lambda stains: stx.watershed_cells(*stains),
    }
    for images, change in {"membrane": (), "finer and dimmer": (1.6, 0.2)}.items():
        slides = [slide(seed, *change) for seed in (11, 12, 13)]
        for name, segment in methods.items():
            pairs = [(np.array(segment(stains)), true) for true, stains in slides]
            yield {"images": images, "method": name, **matched(pairs)}
    field = [stx.Raster(np.pad(one.data, (0, 2048 - 320), "symmetric"), 0.5) for one in taught]
    for name, segment in methods.items():
        start = time.process_time()
        np.array(segment(field))
        yield {"images": "2048 x 2048", "method": name, "seconds": time.process_time() - start}


def cultures(_scratch):
    """Cells from learn_cells, with and without the bodies, around predict_nuclei's nuclei."""
    cases = {"sparse": {}, "touching": {"count": 22}, "nearly confluent": {"count": 45}}
    for case, options in (cases | {"faint": {"glow": 0.1}}).items():
        pairs, right = ([], []), ([], [])
        for seed in (10, 11, 12):
            true, nuclear, image, spots = culture(seed, **options)
            with stx.Work().active() as work:
                nuclei = stx.predict_nuclei(stain(nuclear))
            images, owner = stx.Experiment.from_array(image[None, None]), true[*spots.T]
            bodies = with_bodies(nuclei.nuclei, work.measured["diameter_um"], None, images)
            molecules = pd.DataFrame(spots, columns=["y", "x"]).assign(gene="a")
            for index, masks in enumerate((nuclei, bodies)):
                found = stx.learn_cells(molecules, masks)
                cells = np.array(found.masks.cells)
                pairs[index].append((cells, true))
                named = np.array(
                    [
                        np.bincount(true[cells == i], minlength=1).argmax()
                        for i in range(cells.max() + 1)
                    ]
                )
                named[0] = 0
                right[index].extend((named[found.molecules["cell_id"]] == owner)[owner > 0])
        for index, name in enumerate(("nuclei", "bodies")):
            figures = matched(pairs[index]) | {"assigned_right": np.mean(right[index])}
            yield {"culture": case, "from": name, **figures}


def linking(_scratch):
    """link_spots by either probability. The real sets have no truth, so their calls are counted."""
    for kind in ("iss", "amplicons", "iss-spacetx-9fov", "iss-pyiris-4cycle"):
        name, data = next(opened(kind, 1))
        images = stx.register_spots(data.images, data.codebook)
        for probability in ("height", "network"):
            start = time.process_time()
            with stx.Work().active() as work:
                calls = passing(stx.link_spots(images, data.codebook, probability=probability))
            row = {"data": name, "probability": probability, "calls": len(calls)}
            row["error_rate"] = work.measured["misidentification_rate"]
            row["seconds"] = time.process_time() - start
            yield row | ({"f1": score(PHANTOMS / name, calls)["f1"]} if name != kind else {})


if __name__ == "__main__":
    parts = {part.__name__: part for part in (strokes, cultures, linking)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    for part in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as folder:
            print(
                pd.DataFrame(parts[part](Path(folder))).round(3).to_string(index=False, na_rep="")
            )
