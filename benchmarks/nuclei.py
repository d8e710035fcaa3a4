"""F1 of both finders of nuclei on simulations, beside Otsu's threshold and a watershed.

    python benchmarks/nuclei.py [PHANTOM ...]

Scores simulated hard cases, and the nuclear stain of any single-field phantoms that the yardstick
wrote. networks.py has the real images.
"""

import argparse
import sys
from functools import partial
from pathlib import Path

import numpy as np
import tifffile
from scipy import ndimage
from skimage.feature import peak_local_max
from skimage.filters import threshold_otsu
from skimage.segmentation import watershed

from napari_stx import find_nuclei, predict_nuclei
from napari_stx.model.labels import flatten
from napari_stx.model.raster import Raster

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))
from stained import HARD_CASES, hard_case, overlaps  # noqa: E402


def ours(method, image, _true):
    labels = np.asarray(method(image))
    return flatten(labels) if labels.ndim == 3 else labels


def otsu(image, true):
    """The usual recipe, told the true size of the nuclei."""
    image = np.asarray(image)
    smooth = ndimage.gaussian_filter(image.max(0) if image.ndim == 3 else image, 1, output=float)
    mask = ndimage.binary_fill_holes(smooth > threshold_otsu(smooth))
    depth = ndimage.gaussian_filter(ndimage.distance_transform_edt(mask), 1)
    radius = np.sqrt(np.median(np.unique(true[true > 0], return_counts=True)[1]) / np.pi)
    peaks = peak_local_max(depth, min_distance=max(1, int(0.8 * radius)), exclude_border=False)
    seeds = np.zeros(mask.shape, int)
    seeds[tuple(peaks.T)] = np.arange(1, len(peaks) + 1)
    return watershed(-depth, seeds, mask=mask)


def phantom(folder):
    truth = np.load(folder / "truth" / "masks.npz")
    with tifffile.TiffFile(folder / "raw" / "round1_DAPI.tif") as file:
        stain = Raster(file.asarray(), float(truth["pixel_um"]), file.imagej_metadata["spacing"])
    return [(stain, truth["nuclei"])]


def score(segment, pairs):
    found = [segment(image, true) for image, true in pairs]
    ious = [overlaps(labels, true) for labels, (_, true) in zip(found, pairs, strict=True)]
    return 2 * sum((iou > 0.5).sum() for iou in ious) / sum(sum(i.shape) for i in ious)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("phantoms", nargs="*", type=Path)
    phantoms = parser.parse_args().phantoms
    sets = {name: [hard_case(name, seed) for seed in (10, 11)] for name in HARD_CASES}
    sets |= {folder.name: phantom(folder) for folder in phantoms}
    print("| Images | `predict_nuclei` | `find_nuclei` | Otsu and watershed |")
    print("|---|---|---|---|")
    for name, pairs in sets.items():
        segmenters = partial(ours, predict_nuclei), partial(ours, find_nuclei), otsu
        print(f"| {name} |", *(f"{score(one, pairs):.3f} |" for one in segmenters), flush=True)


if __name__ == "__main__":
    main()
