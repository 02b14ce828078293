"""This module finds how many cores and how much memory the OS and cgroups allow this process."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

LARGE = 1 << 27  # Allocations of fewer bytes than this are not worth checking.
PROCESS, GROUPS, MEMORY = Path("/proc/self"), Path("/sys/fs/cgroup"), Path("/proc/meminfo")


def cores() -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    allowed = [len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1]
    quotas = (
        *_cgroup_limits("", "cpu.max"),
        *_cgroup_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    )
    allowed += [math.ceil(quota / period) for quota, period in quotas]
    return min(allowed)


def check_room(size: int, what: str) -> None:
    """Raise MemoryError if an allocation of `size` bytes cannot fit.

    Linux overcommits memory, so the allocation would succeed and a later write kill the process.
    """
    if size >= LARGE and size > (room := _available_bytes()):
        raise MemoryError(
            f"{what} needs {size / 2**30:.1f} GiB, and this process can have at most"
            f" {max(room, 0) / 2**30:.1f} GiB more"
        )


def _available_bytes() -> float:
    """Return how many more bytes this process can have.

    Memory that other processes hold is not subtracted, since they may release it.
    """
    try:
        machine, own = _kibibytes(MEMORY), _kibibytes(PROCESS / "status")
        limits = (
            *_cgroup_limits("", "memory.max"),
            *_cgroup_limits("memory", "memory.limit_in_bytes"),
        )
        most = min([machine["MemTotal"] << 10, *(limit for (limit,) in limits)])
        return most + (machine["SwapTotal"] - own.get("RssAnon", 0) << 10)
    except (OSError, KeyError):
        return math.inf


def _kibibytes(file: Path) -> dict[str, int]:
    lines = (line.split() for line in file.read_text(errors="replace").splitlines())
    return {words[0].rstrip(":"): int(words[1]) for words in lines if words[2:] == ["kB"]}


def _cgroup_limits(controller: str, *files: str) -> Iterator[list[int]]:
    """Yield the numbers in `files` for this process's cgroup and each ancestor that sets a limit.

    For cgroup v2, `controller` is empty. A container may see only the end of its own cgroup path.
    """
    path = ""
    with contextlib.suppress(OSError, ValueError):
        for line in (PROCESS / "cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            path = group.lstrip("/") if controller in controllers.split(",") else path
    for folder in (Path(path), *Path(path).parents):
        with contextlib.suppress(OSError, ValueError):  # The group may be absent or unlimited.
            texts = [(GROUPS / controller / folder / file).read_text() for file in files]
            if min(numbers := [int(word) for text in texts for word in text.split()]) > 0:
                yield numbers
