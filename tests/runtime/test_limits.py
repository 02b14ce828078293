"""What a container allows, from made-up control groups."""

import os

import numpy as np
import pytest

from opkernels import conv2d, functional, net
from opkernels._core import limits

GIB = 1 << 30


@pytest.fixture
def container(tmp_path, monkeypatch):
    """A machine of 64 cores and 64 GiB, of which the process has 1 GiB, with these files."""

    def make(files):
        usual = {
            "meminfo": "MemTotal: 67108864 kB\nSwapTotal: 0 kB",
            "status": "RssAnon: 1048576 kB",
        }
        for name, text in (usual | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    for name, path in ("PROCESS", ""), ("GROUPS", ""), ("MEMORY", "meminfo"):
        monkeypatch.setattr(limits, name, tmp_path / path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    return make


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 64),
        ({"cgroup": "0::/", "cpu.max": "max 100000"}, 64),
        ({"cgroup": "0::/", "cpu.max": "250000 100000"}, 3),
        ({"cgroup": "0::/", "cpu.max": "10000 100000"}, 1),
        ({"cgroup": "0::/a/b", "a/b/cpu.max": "800000 100000", "a/cpu.max": "200000 50000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        (
            {
                "cgroup": "5:cpuset:/x\n4:cpu,cpuacct:/docker/unseen\n0::/",
                "cpu/cpu.cfs_quota_us": "200000",
                "cpu/cpu.cfs_period_us": "100000",
            },
            2,
        ),
    ],
)
def test_cores(container, files, cores):
    container(files)
    assert limits.cores() == cores


@pytest.mark.parametrize(
    ("files", "room"),
    [
        ({"memory.max": "max"}, 63),
        ({"cgroup": "0::/a/b", "a/memory.max": str(4 * GIB)}, 3),
        ({"cgroup": "4:memory:/a", "memory/a/memory.limit_in_bytes": str(8 * GIB)}, 7),
        ({"meminfo": "MemTotal: 2097152 kB\nSwapTotal: 4194304 kB"}, 5),
    ],
)
def test_memory(container, files, room):
    container(files)
    limits.check_room(room * GIB, "it")
    with pytest.raises(MemoryError, match=f"at most {room}.0 GiB more"):
        limits.check_room(room * GIB + 1, "it")


def test_a_result_that_the_system_would_grant_and_then_kill_for(container):
    container({"memory.max": str(GIB + (100 << 20))})
    x, weight = np.ones((1, 1, 1024, 1024), np.float32), np.ones((64, 1, 1, 1))
    builder = net.Builder("wide")
    model = net.compile(builder.graph(builder.input("x", x.shape).conv("wide", 64)))
    for call in (lambda x: functional.conv2d(x, weight)), model:
        with pytest.raises(MemoryError, match=r"needs 0\.\d GiB"):
            call(x)
    with pytest.raises(MemoryError, match=r"shape \(1, 64, 1024, 1024\)"):
        functional.conv2d(pytest.importorskip("torch").tensor(x), weight)


def test_a_result_too_large_for_any_device(any_device):
    x, param = (
        np.ones((1, 1, 4, 4), np.float32),
        conv2d.Param(np.ones((64, 1, 1, 1)), padding=20_000),
    )
    with pytest.raises((MemoryError, ValueError), match=r"needs|[Oo]ut of memory"):
        conv2d.op(x, param, any_device)
    assert conv2d.op(x, conv2d.Param(param.weight), any_device).sum() == 1024
