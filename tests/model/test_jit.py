import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from napari_stx.model import jit

SCRIPT = """
import sys
import jit
from jit import kernel

@kernel(inline="always")
def two():
    return 2

@kernel
def times(x, y):
    return x * y

@kernel(fastmath=True)
def double(x):
    return times(two(), x)

assert "numba" not in sys.modules
numba = jit.import_compiling("numba")
jit.import_compiling("__main__")
twice = double(21)
has_compiler = "numba.np.linalg" in sys.modules

@numba.njit(cache=True)  # as other packages write it
def halve(x):
    return x // 2

print(halve(twice), sum(double.dispatcher.stats.cache_hits.values()), has_compiler)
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
    first, second = (
        subprocess.run(command, env=env, capture_output=True, text=True, check=True)
        for _ in range(2)
    )
    assert first.stdout.split() == ["21", "0", "True"]
    assert first.stderr.count("Compiling for this computer") == 1
    assert second.stdout.split() == (["21", "1", "False"] if writable else ["21", "0", "True"])
    assert bool(second.stderr) != writable
    assert not list(scratch.iterdir())
