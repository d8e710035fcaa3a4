"""What misalignment costs in F1, and the CPU time of register_spots against a peer's.

python benchmarks/registration.py [SCENARIO ...] [--seeds 0 1]
python benchmarks/registration.py --hard [CASE ...] [--seeds 0 1]

The peer shifts each round by scikit-image's phase correlation on the nuclear stain, and leaves
tiles where the stage put them. "aligned" is the same tissue, imaged with no misalignment.

With --hard, the cases are those of misaligned.py. The error is the root mean square distance from
the true map, in the median image and in the worst. "true maps" is the same images, laid on each
other by the simulator's own maps.
"""

import argparse
import time
from dataclasses import replace
from functools import partial

import misaligned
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
    """F1 with the default decoder, the CPU seconds of registration, and its result."""
    with Work().active():
        data = open_data(folder / "raw")
        start = time.process_time()
        images = register(data.images, data.codebook)
        seconds = time.process_time() - start
        decoder = find_method("matching_pursuit" if data.codebook.is_barcoded else "predict_spots")
        calls = passing(decoder.function(images, data.codebook))
        return score(folder, calls)["f1"], seconds, images


def as_they_lie(images, _codebook):
    return images


def hard_cases(names, seeds):
    print("| Case | Seed | Error, px | Error, planes | F1 | F1, true maps | F1, aligned |")
    print("|---|---|---|---|---|---|---|")
    for name in names:
        for seed in seeds:
            folder = misaligned.make(name, seed)
            ours, _, images = measure(folder, register_spots)
            true = measure(folder, partial(misaligned.with_true_maps, folder))[0]
            ideal = measure(misaligned.make(name, seed, aligned=True), as_they_lie)[0]
            px, planes = (
                f"{np.median(one):.2f}, {one.max():.2f}"
                for one in misaligned.errors(folder, images)
            )
            print(
                f"| `{name}` | {seed} | {px} | {planes} | {ours:.3f} | {true:.3f} | {ideal:.3f} |",
                flush=True,
            )


def against_peer(scenarios, seeds):
    measure(phantom(scenarios[0], seeds[0]), register_spots)  # loads the compiled code, untimed
    print("| Scenario | Seed | F1 | F1, aligned | F1, peer | CPU time / peer's |")
    print("|---|---|---|---|---|---|")
    for scenario in scenarios:
        for seed in seeds:
            ours, seconds, _ = measure(phantom(scenario, seed), register_spots)
            theirs, peer_seconds, _ = measure(phantom(scenario, seed), shift_on_nuclei)
            ideal = measure(phantom(scenario, seed, aligned=True), as_they_lie)[0]
            print(
                f"| `{scenario}` | {seed} | {ours:.3f} | {ideal:.3f} | {theirs:.3f} "
                f"| {seconds / peer_seconds:.1f} |",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--hard", action="store_true")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    options = parser.parse_args()
    if options.hard:
        hard_cases(options.names or misaligned.CASES, options.seeds)
    else:
        against_peer(options.names or SCENARIOS, options.seeds)


if __name__ == "__main__":
    main()
