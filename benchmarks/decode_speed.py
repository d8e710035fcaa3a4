"""The whole command on one 2048-pixel field, flat (`merfish`) or with planes (`brain`).

python benchmarks/decode_speed.py [merfish] [brain] [--starfish PYTHON] [--earlier SRC]

PYTHON is the interpreter of an environment with starfish, against which `run --until decode` is
timed. SRC is the src folder of another version of ours, against which `run --until assign` is.
Our times include start-up, with the kernels compiled by a first run. starfish's is what its script
reports, after its imports.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import pandas as pd
from common import OURS, YARDSTICK, phantom, score, section, watch

FIELDS = {"merfish": phantom, "brain": section}


def ours(folder, until, repeats, source=None):
    """The median seconds, the highest peak in MB, and the yardstick's figures."""
    with tempfile.TemporaryDirectory() as name:
        scratch, run = Path(name), (*OURS, "run", folder / "raw", "--until", until)
        runs = [watch(*run, "--out", scratch / str(i), source=source) for i in range(repeats + 1)]
        watch(*OURS, "export", scratch / "0", scratch / "export", source=source)
        figures = score(folder, pd.read_csv(scratch / "export" / "molecules.csv"))
    return statistics.median(one[0] for one in runs[1:]), max(one[1] for one in runs[1:]), figures


def starfish(folder, python):
    with tempfile.TemporaryDirectory() as name:
        _, peak, output = watch(python, YARDSTICK / "starfish_peer.py", folder, f"{name}/peer.csv")
    figures = json.loads(output.splitlines()[-1])
    return figures["seconds"], peak, figures


def compare(title, own, name, peer):
    print(title)
    for who, (seconds, peak, figures) in (("napari-stx", own), (name, peer)):
        shown = (
            k
            for k in ("f1", "assigned_right", "assigned_wrong")
            if figures.get("assigned_right") or k == "f1"
        )
        print(
            f"  {who:11}{seconds:6.1f} s {peak:6.0f} MB", *(f"{k} {figures[k]:.3f}" for k in shown)
        )
    print(f"  {peer[0] / own[0]:.1f} times as fast, in {own[1] / peer[1]:.0%} of the memory")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fields", nargs="*", default=list(FIELDS))
    parser.add_argument("--starfish", metavar="PYTHON")
    parser.add_argument("--earlier", metavar="SRC")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if not (args.starfish or args.earlier):
        parser.error("give a peer: --starfish, --earlier or both")
    for name in args.fields:
        folder = FIELDS[name](name, args.seed, size=2048)
        if args.starfish:
            own, peer = ours(folder, "decode", args.repeats), starfish(folder, args.starfish)
            compare(f"{name}, to molecules", own, "starfish", peer)
        if args.earlier:
            own, peer = (
                ours(folder, "assign", args.repeats),
                ours(folder, "assign", 1, args.earlier),
            )
            compare(f"{name}, to cells", own, "earlier", peer)


if __name__ == "__main__":
    main()
