"""The whole command `run --until decode` against starfish, on one 2048-pixel MERFISH field.

python benchmarks/decode_speed.py STARFISH_PYTHON [--repeats 3]

STARFISH_PYTHON is the interpreter of an environment with starfish. Our time includes start-up, with
the kernels compiled by a first run. starfish's is what its script reports, after its imports.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import pandas as pd
from common import OURS, YARDSTICK, phantom, score, watch


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("starfish_python")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    folder = phantom("merfish", size=2048)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        runs = [
            watch(*OURS, "run", folder / "raw", "--out", scratch / str(i), "--until", "decode")
            for i in range(args.repeats + 1)
        ][1:]
        watch(*OURS, "export", scratch / "0", scratch / "export")
        f1 = score(folder, pd.read_csv(scratch / "export" / "molecules.csv"))["f1"]
        peer = YARDSTICK / "starfish_peer.py"
        _, their_peak, output = watch(args.starfish_python, peer, folder, scratch / "peer.csv")
    theirs = json.loads(output.splitlines()[-1])
    seconds, peak = statistics.median(run[0] for run in runs), max(run[1] for run in runs)
    print(f"napari-stx  {seconds:5.1f} s  {peak:5.0f} MB  F1 {f1:.3f}")
    print(f"starfish    {theirs['seconds']:5.1f} s  {their_peak:5.0f} MB  F1 {theirs['f1']:.3f}")
    print(
        f"{theirs['seconds'] / seconds:.1f} times as fast, in {peak / their_peak:.0%} of the memory"
    )


if __name__ == "__main__":
    main()
