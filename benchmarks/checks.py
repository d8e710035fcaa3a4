"""How many mix-ups of rounds and channels stop the run, and whether sound sets are stopped.

python benchmarks/checks.py [SET ...] [--seeds 3] [--sound] [--register]

A mix-up is made by permuting the codebook. It is "mended" if the remedy gives the codebook back.
The images are aligned and sampled once; with --register, anew for each mix-up, as in a real run.
--sound decodes each set as it is, with every decoder that can read it.
"""

import argparse
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from itertools import combinations, permutations
from unittest.mock import patch

import numpy as np
from common import PHANTOMS, YARDSTICK, public_data

import napari_stx as stx
from napari_stx.methods.decode.blanks import add_blanks
from napari_stx.methods.decode.matching_pursuit import calibration
from napari_stx.methods.decode.order import check_order
from napari_stx.model.checks import CheckFailed
from napari_stx.model.code_order import OrderText, swapped
from napari_stx.model.codebook import Codebook
from napari_stx.model.errors import InputError

SETS = "amplicons", "iss", "merfish", "iss-spacetx-9fov", "iss-pyiris-4cycle"
DECODERS = "matching_pursuit", "per_round_maximum", "link_spots", "decode_pixels"


def opened(name, seeds):
    if "-" in name:
        channels = "Y5=A,FAM=T,TXR=C,Y3=G" if "pyiris" in name else None
        yield name, stx.open_data(public_data() / "images" / name, channels=channels)
        return
    for seed in range(seeds):
        folder = PHANTOMS / f"{name}-{seed}"
        if not folder.exists():
            script = YARDSTICK / ("section.py" if name in ("amplicons", "brain") else "phantom.py")
            subprocess.run([sys.executable, script, name, folder, f"--seed={seed}"], check=True)
        yield folder.name, stx.open_data(folder / "raw")


def mix_ups(shape):
    usual = np.arange(np.prod(shape)).reshape(shape)
    rounds, channels = map(np.arange, shape)
    by_channel = [usual[:, order] for order in permutations(channels)]
    return {
        "two channels": [usual[:, swapped(channels, *pair)] for pair in combinations(channels, 2)],
        "two rounds": [usual[swapped(rounds, *pair)] for pair in combinations(rounds, 2)],
        "two channels in a round": [
            swapped(usual, *pair) for row in usual for pair in combinations(row, 2)
        ],
        "any channels (complement)": by_channel[1:],
        "reversed, any channels": [order[::-1] for order in by_channel],
        "rotated rounds": [np.roll(usual, step, 0) for step in rounds[1:]],
    }


def sampled(images, codebook):
    """The heights that the decoders check."""
    with patch.object(calibration, "check_order", side_effect=StopIteration) as check:
        with suppress(StopIteration):
            calibration.calibrate(images, codebook)
        return check.call_args.args[0]


def outcome(data, images, heights, wrong):
    genes = data.codebook.kinds != "blank"
    right, given = data.codebook.codes[genes], wrong.codes[genes]
    if np.array_equal(right, given):
        return "same codebook"
    try:
        if heights is None:
            images = stx.register_spots(data.images, wrong)
        else:
            check_order(heights, add_blanks(wrong)[0], images.rounds, images.channels)
        stx.matching_pursuit(images, wrong)
    except CheckFailed as failure:
        if not (remedy := failure.check.remedy):
            return f"stopped ({failure.check.name})"
        order = OrderText(images.rounds, images.channels).read(remedy.parameters["code_order"])
        mended = np.array_equal(wrong.reordered(order).codes[genes], right)
        return "mended" if mended else "WRONG REMEDY"
    same_words = np.array_equal(np.unique(right, axis=0), np.unique(given, axis=0))
    return "code cannot tell" if same_words else "MISSED"


def other_panels(book):
    """The same words dealt anew to genes and blanks, and words with their letters redrawn."""
    rng = np.random.default_rng(0)
    for _ in range(10):
        if "blank" in book.kinds:
            yield Codebook(book.names, rng.permutation(book.codes))
        yield Codebook(book.names, rng.permuted(book.codes, axis=2))


def decoded(method, images, codebook):
    try:
        with stx.Work().active() as work:
            getattr(stx, method)(images, codebook)
    except CheckFailed as failure:
        return f"STOPPED: {failure}"
    except InputError:
        return "cannot read this code"
    return " ".join(map(str, work.checks))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=SETS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--sound", action="store_true")
    parser.add_argument("--register", action="store_true")
    args = parser.parse_args()
    for name, data in (one for given in args.sets for one in opened(given, args.seeds)):
        book, images = data.codebook, stx.register_spots(data.images, data.codebook)
        print(name, flush=True)
        for method in DECODERS if args.sound else DECODERS[:1]:
            print(f"  {method:26}", decoded(method, images, book), flush=True)
        heights = None if args.register else sampled(images, book)
        faults = {
            kind: [Codebook(book.names, book.reordered(order).codes) for order in orders]
            for kind, orders in mix_ups(book.codes.shape[1:]).items()
        }
        for kind, books in (faults | {"another panel": other_panels(book)}).items():
            counts = Counter(outcome(data, images, heights, wrong) for wrong in books)
            print(
                f"  {kind:26}", ", ".join(f"{n} {what}" for what, n in counts.items()), flush=True
            )


if __name__ == "__main__":
    with stx.Work().active():
        main()
