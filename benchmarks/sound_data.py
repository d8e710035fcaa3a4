"""Whether a check stops sound data, or marks a part of it, on the way from files to analyses.

python benchmarks/sound_data.py [--seeds 3] [--only public|yardstick]

Each public folder is tried whole and, if that is not one data set, file by file. One that cannot be
opened for another reason than a check, such as a table with no positions, is passed over.
"""

import argparse
import subprocess
import sys
import tempfile
import warnings
from collections import Counter

from common import PHANTOMS, YARDSTICK, public_data
from yardstick import phantom

import napari_stx as stx

SECTIONS = "brain", "amplicons", "stack"
FLAGS = {
    "iss-pyiris-4cycle": {"channels": "Y5=A,FAM=T,TXR=C,Y3=G"},
    "smfish-piscis": {"channels": "c0=nuclei"},
    "nuclei-dsb2018": {"channels": "nuclei", "exclude": ["masks"]},
}


def outcome(data, **flags):
    """What the checks did, or None if the data cannot be opened."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            found = stx.run(data, folder, **flags).qc
        except stx.CheckFailed as stopped:
            return "stopped", f"{stopped.check.name}: {stopped.check.message}"
        except stx.InputError:
            return None
    marked = found[found["outcome"].isin(["not measured", "put right"])]
    notes = marked["check"] + " (" + marked["outcome"] + ")"
    return "ran", ", ".join(dict.fromkeys(notes))


def public():
    for folder in sorted([*public_data().glob("images/*"), *public_data().glob("tables/*")]):
        flags = FLAGS.get(folder.name, {})
        if found := outcome(folder, **flags):
            yield folder.name, found
            continue
        for path in sorted(folder.iterdir())[:8]:
            if found := outcome(path, **flags):
                yield f"{folder.name}/{path.name}", found


def yardstick(seeds):
    for name in [*phantom.SCENARIOS, *SECTIONS]:
        for seed in range(seeds):
            folder = PHANTOMS / f"{name}-{seed}"
            if not (folder / "truth").exists():
                script = YARDSTICK / ("section.py" if name in SECTIONS else "phantom.py")
                subprocess.run([sys.executable, script, name, folder, f"--seed={seed}"], check=True)
            for part in ("raw", "table"):
                if (folder / part).exists():
                    yield f"{folder.name}/{part}", outcome(folder / part) or ("refused", "")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", choices=["public", "yardstick"])
    given, counts = parser.parse_args(), Counter()
    warnings.simplefilter("ignore")
    for kind, sets in (("public", public()), ("yardstick", yardstick(given.seeds))):
        for name, (state, detail) in sets if given.only in (None, kind) else ():
            counts[kind, state] += 1
            print(f"{name:50} {state:8} {detail}", flush=True)
    print(*(f"{kind}: {count} {state}" for (kind, state), count in counts.items()), sep="\n")


if __name__ == "__main__":
    main()
