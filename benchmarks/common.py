"""What the benchmarks share: the public data, and making and scoring the yardstick's phantoms."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
from yardstick.phantom import SCENARIOS, write_phantom
from yardstick.score import score

__all__ = ["OURS", "YARDSTICK", "measure", "phantom", "public_data", "score", "section", "watch"]

YARDSTICK = Path(__file__).with_name("yardstick")
PHANTOMS = Path(os.environ.get("NAPARI_STX_PHANTOMS", Path(tempfile.gettempdir()) / "phantoms"))
OURS = (sys.executable, "-c", "import sys, napari_stx.cli as cli; sys.exit(cli.main())")


def public_data():
    """The folder of public data sets, laid out as docs/measurements/data.md says."""
    folder = os.environ.get("NAPARI_STX_DATA")
    if not folder or not Path(folder).is_dir():
        sys.exit("Set NAPARI_STX_DATA to the public data's folder: see docs/measurements/data.md.")
    return Path(folder)


def phantom(scenario, seed=0, aligned=False, **changes):
    """The folder of a scenario with some of its fields changed. It is made once, and kept."""
    name = "-".join([scenario, str(seed), *(f"{key}={value}" for key, value in changes.items())])
    folder = PHANTOMS / (f"{name}-aligned" if aligned else name)
    if not (folder / "truth" / "masks.npz").exists():
        write_phantom(replace(SCENARIOS[scenario], **changes), folder, seed, aligned)
    return folder


def section(scenario, seed=0, **changes):
    """As `phantom`, for a simulated section. "fine" is `amplicons`, finely sampled."""
    name = "-".join([scenario, str(seed), *(f"{key}={value}" for key, value in changes.items())])
    if scenario == "fine":
        scenario, changes = "amplicons", {"size": 1280, "pixel_um": 0.16} | changes
    folder = PHANTOMS / name
    if not folder.exists():
        size = ["--size", str(changes.pop("size"))] if "size" in changes else []
        flags = ["--seed", str(seed), *size, "--set", *(f"{k}={v}" for k, v in changes.items())]
        subprocess.run(
            [sys.executable, YARDSTICK / "section.py", scenario, folder, *flags], check=True
        )
    return folder


def measure(function):
    """Its result, its seconds and CPU seconds, and the peak gigabytes of the whole process."""
    peak, done = [0], threading.Event()

    def sample():
        while not done.wait(0.02):
            peak[0] = max(peak[0], psutil.Process().memory_info().rss)

    threading.Thread(target=sample, daemon=True).start()
    start, cpu = time.perf_counter(), time.process_time()
    result = function()
    done.set()
    return result, time.perf_counter() - start, time.process_time() - cpu, peak[0] / 1e9


def watch(*command, source=None):
    """A command's seconds, peak memory in MB, and output. `source` is another version's src."""
    env = os.environ | ({"PYTHONPATH": str(source)} if source else {})
    start, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as log, tempfile.TemporaryFile("w+") as errors:
        process = psutil.Popen([str(part) for part in command], stdout=log, stderr=errors, env=env)
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.02)
        seconds = time.perf_counter() - start
        log.seek(0)
        errors.seek(0)
        if process.returncode:
            raise subprocess.SubprocessError(errors.read())
        return seconds, peak / 2**20, log.read()
