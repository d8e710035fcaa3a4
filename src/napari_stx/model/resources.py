"""How much memory this process may use, which is often less than the machine has."""

import ctypes
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def memory_limit() -> int:
    """Bytes: the least of physical memory and the limits of cgroups, SLURM and `ulimit`."""
    limits = [psutil.virtual_memory().total, *_cgroup_limits(), *_slurm_limits(), *_rlimits()]
    return min(limit for limit in limits if limit > 0)


def reuse_freed_memory() -> None:
    """Let glibc keep up to 128 MB that is freed, for the next array.

    dask has its workers hand back all but 64 kB, and clearing it again slows a task by half.
    """
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_TRIM_THRESHOLD, 2**27)
        mallopt(_M_MMAP_THRESHOLD, 2**25)


def _cgroup_limits() -> Iterator[int]:
    # Every ancestor's limit binds too. A container may see only its own group, as the root.
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # version 2
            mount, files = _CGROUPS, ["memory.max", "memory.high"]
        elif "memory" in controllers.split(","):
            mount, files = _CGROUPS / "memory", ["memory.limit_in_bytes"]
        else:
            continue
        group = PurePosixPath(path.lstrip("/"))
        for folder in (group, *group.parents):
            yield from (_number(_read(mount / folder / file)) for file in files)


def _slurm_limits() -> list[int]:
    node, cpu, task_cpus, node_cpus = (
        _number(os.environ.get(f"SLURM_{name}", ""))
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_PER_TASK", "CPUS_ON_NODE")
    )
    return [node * 2**20, cpu * (task_cpus or node_cpus or 1) * 2**20]


def _rlimits() -> list[int]:
    if sys.platform == "win32":
        return []
    import resource

    kinds = (resource.RLIMIT_AS, resource.RLIMIT_DATA, resource.RLIMIT_RSS)
    return [resource.getrlimit(kind)[0] for kind in kinds]


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8", errors="replace")
    except OSError:
        return ""


def _number(text: str) -> int:
    """The number, or 0 for no limit ("max", or nothing)."""
    return int(text) if text.strip().isdecimal() else 0
