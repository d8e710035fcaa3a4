"""Run napari-stx with default settings on labelled images, and print F1 against their labels.

    score_labelled.py SET [SET ...] [--every N]

A set has images/NAME.* and labels/NAME.*, and may have flags.txt. Label images are nuclei, matched
at an IoU above 0.5. Tables are clicked spots, matched one to one within 3 pixels (and 2 planes, in
the clicked channels). F1 is pooled over a set, and a refused run counts as finding nothing. The
command is the variable STX, or napari-stx.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import tifffile
from PIL import Image
from scipy import sparse
from scipy.sparse.csgraph import maximum_bipartite_matching


def read(path: Path) -> np.ndarray:
    return tifffile.imread(path) if path.suffix == ".tif" else np.array(Image.open(path))


def matched_nuclei(true: np.ndarray, found: np.ndarray) -> tuple[int, int, int]:
    """How many match, how many are true, and how many were found."""
    rows, columns = (
        np.searchsorted(np.union1d(0, labels), labels.ravel()) for labels in (true, found)
    )
    both = sparse.coo_array((np.ones(rows.size), (rows, columns))).toarray()
    iou = (both / np.maximum(both.sum(0) + both.sum(1)[:, None] - both, 1))[1:, 1:]
    return int((iou > 0.5).sum()), *iou.shape


def matched_spots(true: pd.DataFrame, calls: pd.DataFrame, image: Path) -> tuple[int, int, int]:
    pixel = plane = 1.0
    if "z" in true:
        with tifffile.TiffFile(image) as file:
            pixel, plane = 1 / file.pages[0].resolution[0], file.imagej_metadata["spacing"]
        calls = calls.assign(
            channel=calls.gene.astype(str).str.extract(r"(\d+)$")[0].astype(float).fillna(0)
        )
        calls = calls[calls.channel.isin(true.channel)]
    calls = calls.assign(z=calls.z / plane, y=calls.y / pixel, x=calls.x / pixel)

    def gap(axis: str) -> np.ndarray:
        return true[axis].to_numpy()[:, None] - calls[axis].to_numpy(float)

    near = np.hypot(gap("y"), gap("x")) <= 3
    if "z" in true:
        near &= (abs(gap("z")) <= 2) & (gap("channel") == 0)
    return int((maximum_bipartite_matching(sparse.csr_array(near)) >= 0).sum()), *near.shape


def score_image(image: Path, label: Path, flags: list[str]) -> tuple[int, int, int]:
    spots = label.suffix == ".csv"
    command = os.environ.get("STX", "napari-stx")
    with tempfile.TemporaryDirectory() as scratch:
        project, export = Path(scratch, "project"), Path(scratch, "export")
        stage = ["--until", "decode"] if spots else ["--channels", "nuclei", "--until", "segment"]
        for words in (
            ["run", image, "--out", project, *stage, *flags],
            ["export", project, export],
        ):
            subprocess.run([command, *words], capture_output=True, check=False)
        result = export / ("molecules.csv" if spots else "nuclei.ome.tif")
        if spots:
            true = pd.read_csv(label)
            return (
                matched_spots(true, pd.read_csv(result), image)
                if result.exists()
                else (0, len(true), 0)
            )
        true = read(label)
        return matched_nuclei(true, read(result) if result.exists() else np.zeros_like(true))


def score_set(folder: Path, every: int = 1) -> dict[str, float]:
    flags = (folder / "flags.txt").read_text().split() if (folder / "flags.txt").exists() else []
    counts = [
        score_image(image, next((folder / "labels").glob(f"{image.stem}.*")), flags)
        for image in sorted((folder / "images").iterdir())[::every]
    ]
    right, true, found = np.sum(counts, 0).tolist()
    return {
        "f1": 2 * right / (true + found),
        "precision": right / max(found, 1),
        "recall": right / true,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sets", nargs="+", type=Path)
    parser.add_argument("--every", type=int, default=1, help="take only each Nth image")
    args = parser.parse_args()
    for folder in args.sets:
        print(
            folder.name,
            *(f"{name} {value:.3f}" for name, value in score_set(folder, args.every).items()),
        )
