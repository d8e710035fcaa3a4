"""How the whole command grows with the tiles, and what more workers and a cluster give.

python benchmarks/scaling.py [tiles] [workers] [--until decode]

`tiles` runs 4 and 40 ISS tiles. `workers` runs one MERFISH field with planes, and 16 flat ones, on
one thread, on two, and on a local dask cluster of two processes, which has already run once.
"""

import argparse
import os
import tempfile
from itertools import count
from pathlib import Path
from unittest.mock import patch

from common import OURS, phantom, section, watch

PROJECTS = count()


def run(raw, scratch, *flags):
    """Seconds, the cores that the command itself kept busy, and its peak in MB."""
    before = sum(os.times()[2:4])
    seconds, peak, _ = watch(*OURS, "run", raw, "--out", scratch / str(next(PROJECTS)), *flags)
    return seconds, (sum(os.times()[2:4]) - before) / seconds, peak


def tiles(scratch, flags):
    raws = [phantom("iss", size=640, tiles=grid) / "raw" for grid in ((2, 2), (5, 8))]
    run(raws[0], scratch, *flags)
    few, many = (run(raw, scratch, *flags) for raw in raws)
    print(f" 4 tiles: {few[0]:6.1f} s {few[2]:6.0f} MB")
    print(f"40 tiles: {many[0]:6.1f} s {many[2]:6.0f} MB")
    print(f"   ratio: {many[0] / few[0]:6.1f}   {many[2] / few[2]:6.2f}")


def workers(scratch, flags):
    from distributed import LocalCluster

    folders = {
        "one field": section("brain", size=2048),
        "16 fields": phantom("merfish", size=1024, tiles=(4, 4)),
    }
    for name, folder in folders.items():
        raw = folder / "raw"
        local = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
        # A cluster leaves its settings in the environment, where later commands would find them.
        with patch.dict(os.environ), LocalCluster(n_workers=2, **local) as cluster:
            os.environ.pop("MALLOC_TRIM_THRESHOLD_", None)
            on_cluster = (*flags, "--scheduler", cluster.scheduler_address)
            _, apart = (run(raw, scratch, *on_cluster) for _ in range(2))
        one, two = (run(raw, scratch, *flags, "--workers", n) for n in (1, 2))
        print(
            f"{name}: one worker {one[0]:.1f} s on {one[1]:.2f} cores; two {two[0]:.1f} s, "
            f"{one[0] / two[0]:.2f} times as fast; the cluster {apart[0]:.1f} s, "
            f"{apart[0] / two[0]:.2f} times as long",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["tiles", "workers"])
    parser.add_argument("--until", default="decode")
    given = parser.parse_args()
    for part in given.parts:
        with tempfile.TemporaryDirectory() as scratch:
            {"tiles": tiles, "workers": workers}[part](Path(scratch), ("--until", given.until))


if __name__ == "__main__":
    main()
