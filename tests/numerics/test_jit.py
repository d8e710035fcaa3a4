import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from napari_stx.numerics import jit

SCRIPT = """
import numba
from jit import kernel

@kernel(fastmath=True)
def double(x):
    return 2 * x

@numba.njit(cache=True)  # as other packages write it
def halve(x):
    return x // 2

print(halve(double(21)), sum(double.stats.cache_hits.values()))
"""


@pytest.mark.parametrize("writable", [True, False])
def test_kernels_run_whether_or_not_a_cache_can_be_kept(tmp_path, writable):
    """A file where a folder is needed refuses writes on every system, and to root as well."""
    install, scratch, home = (tmp_path / name for name in ("install", "scratch", "home"))
    install.mkdir()
    scratch.mkdir()
    home.touch()
    shutil.copy(Path(jit.__file__), install)
    (install / "script.py").write_text(SCRIPT)
    if not writable:
        (install / "__pycache__").touch()
    env = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    env |= {"HOME": str(home), "XDG_CACHE_HOME": str(home), "TMPDIR": str(scratch)}
    command = [sys.executable, install / "script.py"]
    first, second = (subprocess.check_output(command, env=env).split() for _ in range(2))
    assert first == [b"21", b"0"]
    assert second[0] == b"21"
    if writable:
        assert second[1] == b"1"
    assert not list(scratch.iterdir())
