"""F1 on the rest of a set, before and after teaching with the labels of a part of it.

The corrections are taken from the set's labels. Nuclei are matched at an IoU above 0.5, and spots
one to one within 3 pixels. CPU seconds are those of the teaching, on one core.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from common import public_data
from yardstick.score_labelled import matched_nuclei, matched_spots, read

import napari_stx as stx

NUCLEI = 30


def f1(counts):
    right, true, found = np.sum(counts, 0)
    return 2 * right / (true + found)


def labelled(name, **sizes):
    folder = public_data() / "labelled" / name
    return [
        (stx.Raster(read(path), **sizes), read(folder / "labels" / path.name).astype(np.int32))
        for path in sorted((folder / "images").iterdir())
    ]


def central_region(labels):
    """The smallest central square that holds `NUCLEI` whole nuclei."""
    y, x = np.array(labels.shape) // 2
    for half in range(8, max(y, x), 4):
        top, left = max(y - half, 0), max(x - half, 0)
        part = labels[top : y + half, left : x + half]
        rim = np.r_[0, part[[0, -1]].ravel(), part[:, [0, -1]].ravel()]
        if len(np.setdiff1d(part, rim)) >= NUCLEI:
            break
    return stx.Raster(part, origin_um=(top, left))


def lobed_nuclei(rng, side=384):
    """A stain of nuclei of three lobes, as neutrophils have, and their labels."""
    labels, light = np.zeros((side, side), np.int32), np.zeros((side, side), np.float32)
    for _ in range(400):
        mask, centre = np.zeros((side, side), np.uint8), rng.uniform(0, side, 2)
        angles = rng.uniform(0, 7) + np.arange(3) * rng.uniform(1.6, 2.1)
        lobes = (centre + 9 * np.c_[np.cos(angles), np.sin(angles)]).astype(np.int32)
        cv2.polylines(mask, [lobes], False, 1, 3)
        own = 0.5 * mask
        for lobe in lobes.tolist():
            for target in (mask, own):
                cv2.circle(target, lobe, 6, 1, -1)
        if not labels[cv2.dilate(mask, np.ones((3, 3), np.uint8)) > 0].any():
            labels[mask > 0] = labels.max() + 1
            light += own * rng.lognormal(0, 0.25)
    return stx.Raster(rng.poisson(20 + 100 * cv2.GaussianBlur(light, (0, 0), 1))), labels


def nuclei(name):
    """A function that teaches, and one that scores a model on the images that it was not taught."""
    if name == "embryos":
        images = labelled("nuclei-3d-bbbc050", pixel_um=0.8, plane_um=1.75)
        first = int(np.argmin([abs(len(np.unique(ids)) - 1 - NUCLEI) for _, ids in images]))
        stain, lesson = images.pop(first)
    else:
        rng = np.random.default_rng(0)
        images = [lobed_nuclei(rng) for _ in range(4)]
        stain, lesson = images.pop(0)
        lesson = central_region(lesson)

    def score(model):
        found = (np.asarray(stx.predict_nuclei(one, model=model)) for one, _ in images)
        return f1([matched_nuclei(ids, one) for (_, ids), one in zip(images, found, strict=True)])

    return lambda out, **options: stx.teach_nuclei(stain, lesson, out, **options), score


def spots(name):
    """The same for spots. Those above the median click teach, and those below it are scored."""
    if name == "iss":
        folder = public_data() / "labelled/spots-iss-expert"
        image, clicks = read(folder / "images/iss.png"), pd.read_csv(folder / "labels/iss.csv")
    else:
        folder = public_data() / "images/smfish-piscis"
        image = read(next(folder.glob("*.tif"))).squeeze()[1]
        points = json.loads(next(folder.glob("*.json")).read_text())["annotations"]
        clicks = pd.DataFrame([one["coordinates"][0] for one in points])[["y", "x"]] - 0.5
    middle = clicks["y"].median()

    def teach(out, **options):
        return stx.teach_spots(image, clicks, out, regions=[(0, 0, middle, 1e6)], **options)

    def score(model):
        calls = stx.predict_spots(image, model=model).query("rejected == ''")
        return f1([matched_spots(*(one[one["y"] > middle] for one in (clicks, calls)), None)])

    return teach, score


SETS = dict.fromkeys(("embryos", "lobes"), nuclei)
SETS |= dict.fromkeys(("iss", "piscis"), spots)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", metavar="SET", help=f"of {', '.join(SETS)}")
    parser.add_argument("--steps", type=int, help="of training, in place of the default")
    given = parser.parse_args()
    options = {"steps": given.steps} if given.steps else {}
    for name in given.sets or SETS:
        with tempfile.TemporaryDirectory() as folder, stx.Work(workers=1).active() as work:
            teach, score = SETS[name](name)
            start = time.process_time()
            model = teach(Path(folder, "taught.onnx"), **options)
            seconds = time.process_time() - start
            marks = work.measured.get("nuclei") or work.measured["spots"]
            print(
                f"{name}: {marks} marks, F1 {score(None):.3f} -> {score(model):.3f}, "
                f"{seconds:.0f} CPU s",
                flush=True,
            )
