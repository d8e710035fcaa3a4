"""What misalignment costs in F1, and the CPU time of register_spots against a peer's.

python benchmarks/registration.py [SCENARIO ...] [--seeds 0 1]

The peer shifts each round by scikit-image's phase correlation on the nuclear stain, and leaves
tiles where the stage put them. "aligned" is the same tissue, imaged with no misalignment.
"""

import argparse
import time
from dataclasses import replace

import numpy as np
from common import phantom, score
from skimage.registration import phase_cross_correlation

from napari_stx.io.open import open_data
from napari_stx.methods.register.align import register_spots
from napari_stx.methods.registry import find_method
from napari_stx.model.molecules import passing
from napari_stx.model.warp import Warp
from napari_stx.model.work import Work

SCENARIOS = ("iss", "merfish", "crowded", "warped", "tiled", "volume", "smfish")


def shift_on_nuclei(images, _codebook):
    stains, tiles = images.with_role("nuclei"), []
    for tile in images.tiles:
        first, warps = tile.raw(stains[0]).squeeze(), {}
        for stain in stains[1:]:
            moving = tile.raw(stain).squeeze()
            shift = phase_cross_correlation(moving, first, upsample_factor=20, normalization=None)[
                0
            ]
            warp = Warp(np.c_[np.eye(2), shift[-2:]], dz=shift[:-2].sum())
            warps |= {image: warp for image in tile.stacks if image.round == stain.round}
        tiles.append(replace(tile, warps=warps))
    return replace(images, tiles=tuple(tiles), placement="exact")


def measure(folder, register):
    """F1 with the default decoder, and the CPU seconds of registration."""
    with Work().active():
        data = open_data(folder / "raw")
        start = time.process_time()
        images = register(data.images, data.codebook)
        seconds = time.process_time() - start
        decoder = find_method("matching_pursuit" if data.codebook.is_barcoded else "predict_spots")
        return score(folder, passing(decoder.function(images, data.codebook)))["f1"], seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", default=SCENARIOS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    options = parser.parse_args()
    print("| Scenario | Seed | F1 | F1, aligned | F1, peer | CPU time / peer's |")
    print("|---|---|---|---|---|---|")
    for scenario in options.scenarios:
        for seed in options.seeds:
            ours, seconds = measure(phantom(scenario, seed), register_spots)
            theirs, peer_seconds = measure(phantom(scenario, seed), shift_on_nuclei)
            ideal, _ = measure(phantom(scenario, seed, aligned=True), lambda images, _: images)
            print(
                f"| `{scenario}` | {seed} | {ours:.3f} | {ideal:.3f} | {theirs:.3f} "
                f"| {seconds / peer_seconds:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
