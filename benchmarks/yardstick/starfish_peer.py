"""Decode a one-tile phantom or section with starfish, as the peer to measure against.

    starfish_peer.py FOLDER molecules.csv [--tune]

Run it in an environment of its own (pip install starfish 'pandas<3'). It uses starfish's own steps:
translation from DAPI or beads, band-pass, scaling, then the pixel decoder. --tune searches the
decoder's thresholds against the answers, which no real user can, and keeps the best.
"""

from __future__ import annotations

import argparse
import itertools
import json
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import tifffile
from score import score
from starfish import Codebook, ImageStack
from starfish.image import ApplyTransform, Filter, LearnTransform
from starfish.spots import DetectPixels
from starfish.types import Axes, Features, Levels


def prepare(raw: Path) -> tuple[ImageStack, Codebook]:
    bits = pd.read_csv(raw / "codebook.csv", index_col=0)
    guide = "beads" if any(raw.glob("*beads.tif")) else "DAPI"
    rounds = len(list(raw.glob(f"*{guide}.tif")))
    codes = bits.to_numpy().reshape(len(bits), rounds, -1)

    def stack(names: list[str]) -> ImageStack:
        images = np.array([tifffile.imread(raw / f"{name}.tif") for name in names], "f4") / 65535
        return ImageStack.from_numpy(
            images.reshape(rounds, len(names) // rounds, -1, *images.shape[-2:])
        )

    marks = stack([f"round{r + 1}_{guide}" for r in range(rounds)]).reduce(
        {Axes.ZPLANE}, func="max"
    )
    shifts = LearnTransform.Translation(marks.sel({Axes.ROUND: 0}), Axes.ROUND, upsampling=100).run(
        marks
    )
    images = ApplyTransform.Warp().run(stack(list(bits.columns)), transforms_list=shifts)
    images = Filter.GaussianHighPass(sigma=3).run(images)
    images = Filter.GaussianLowPass(sigma=1).run(images)
    images = Filter.Clip(p_max=99.9, level_method=Levels.SCALE_BY_CHUNK).run(images)
    return images, Codebook.from_numpy(bits.index, rounds, codes.shape[2], codes.astype("u1"))


def decode(
    images: ImageStack, codebook: Codebook, distance: float, magnitude: float, area: int
) -> pd.DataFrame:
    decoder = DetectPixels.PixelSpotDecoder(
        codebook, "euclidean", distance, magnitude, area, np.inf, 2
    )
    spots, _ = decoder.run(images)
    spots = spots.loc[spots[Features.PASSES_THRESHOLDS]]
    return pd.DataFrame(
        {"z": spots["z"], "y": spots["y"], "x": spots["x"], "gene": spots[Features.TARGET]}
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--tune", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    pixel_um = float(np.load(args.folder / "truth" / "masks.npz")["pixel_um"])
    with tifffile.TiffFile(args.folder / "raw" / "round1_ch1.tif") as file:
        plane_um = file.imagej_metadata.get("spacing", 1)
    start = time.perf_counter()
    images, codebook = prepare(args.folder / "raw")
    prepared = time.perf_counter() - start
    settings = (
        itertools.product((0.52, 0.62, 0.72), (0.3, 0.5, 0.9), (2, 3, 6))
        if args.tune
        else [(0.62, 0.5, 3)]
    )
    runs = []
    for setting in settings:
        start = time.perf_counter()
        calls = decode(images, codebook, *setting)
        seconds = round(prepared + time.perf_counter() - start, 1)
        calls[["z", "y", "x"]] *= (plane_um, pixel_um, pixel_um)
        runs.append((score(args.folder, calls) | {"setting": setting, "seconds": seconds}, calls))
    figures, calls = max(runs, key=lambda run: run[0]["f1"])
    calls.to_csv(args.out, index=False)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
