import os
from types import SimpleNamespace

import psutil
import pytest

from napari_stx.model import resources
from napari_stx.model.resources import memory_limit

GB = 2**30
V1_UNLIMITED = 2**63 - 4096


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    """A machine of 64 GB with no limits."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GB))
    monkeypatch.setattr(resources, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(resources, "_CGROUPS", tmp_path)
    if os.name != "nt":
        monkeypatch.setattr("resource.getrlimit", lambda kind: (-1, -1))
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)


def test_without_limits_it_is_physical_memory():
    assert memory_limit() == 64 * GB


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"memory.max": 2 * GB}, 2),
        ("0::/", {"memory.max": "max"}, 64),
        ("0::/", {"memory.max": 128 * GB}, 64),
        ("0::/", {"memory.max": 4 * GB, "memory.high": 3 * GB}, 3),
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 5 * GB}, 5),
        ("0::/job/step", {"job/step/memory.max": GB, "job/memory.max": 5 * GB}, 1),
        ("0::/job", {"another/memory.max": GB}, 64),
        ("4:memory:/", {"memory/memory.limit_in_bytes": V1_UNLIMITED}, 64),
        ("4:memory:/docker/unseen", {"memory/memory.limit_in_bytes": 6 * GB}, 6),
        (
            "5:cpu:/other\n4:hugetlb,memory:/job/step\n0::/",
            {
                "memory/job/step/memory.limit_in_bytes": V1_UNLIMITED,
                "memory/job/memory.limit_in_bytes": 7 * GB,
                "memory/other/memory.limit_in_bytes": GB,
            },
            7,
        ),
    ],
)
def test_cgroups(tmp_path, membership, files, expected):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert memory_limit() == expected * GB


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"MEM_PER_NODE": "8192"}, 8),
        ({"MEM_PER_NODE": "0"}, 64),  # --mem=0 asks for the whole node
        ({"MEM_PER_NODE": "plenty"}, 64),
        ({"MEM_PER_CPU": "2048"}, 2),
        ({"MEM_PER_CPU": "2048", "CPUS_ON_NODE": "8"}, 16),
        ({"MEM_PER_CPU": "2048", "CPUS_ON_NODE": "8", "CPUS_PER_TASK": "2"}, 4),
    ],
)
def test_slurm(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert memory_limit() == expected * GB


@pytest.mark.parametrize("name", ["RLIMIT_AS", "RLIMIT_DATA", "RLIMIT_RSS"])
def test_the_soft_rlimit(monkeypatch, name):
    resource = pytest.importorskip("resource")
    limits = {getattr(resource, name): (3 * GB, 9 * GB)}
    monkeypatch.setattr(resource, "getrlimit", lambda kind: limits.get(kind, (-1, -1)))
    assert memory_limit() == 3 * GB
