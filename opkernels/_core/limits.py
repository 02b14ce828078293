"""What the machine and the container allow this process: cores and memory."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

LARGE = 1 << 27  # bytes; a smaller array is not worth asking about
PROCESS, GROUPS, MEMORY = Path("/proc/self"), Path("/sys/fs/cgroup"), Path("/proc/meminfo")


def cores() -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    allowed = [len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1]
    quotas = *_settings("", "cpu.max"), *_settings("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    allowed += [math.ceil(quota / period) for quota, period in quotas]
    return min(allowed)


def check_room(size: int, what: str) -> None:
    """Linux grants more than there is, and kills the process that then writes to it."""
    if size >= LARGE and size > (room := _room()):
        raise MemoryError(
            f"{what} needs {size / 2**30:.1f} GiB, and this process can have at most"
            f" {max(room, 0) / 2**30:.1f} GiB more"
        )


def _room() -> float:
    """Other processes are not counted, since they may let go."""
    try:
        machine, own = _kibibytes(MEMORY), _kibibytes(PROCESS / "status")
        limits = *_settings("", "memory.max"), *_settings("memory", "memory.limit_in_bytes")
        most = min([machine["MemTotal"] << 10, *(limit for (limit,) in limits)])
        return most + (machine["SwapTotal"] - own.get("RssAnon", 0) << 10)
    except (OSError, KeyError):
        return math.inf


def _kibibytes(file: Path) -> dict[str, int]:
    lines = (line.split() for line in file.read_text(errors="replace").splitlines())
    return {words[0].rstrip(":"): int(words[1]) for words in lines if words[2:] == ["kB"]}


def _settings(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in these files, for our control group and each above it that sets a limit.

    Version 2 has no name for its controller. A container may see only the end of its own path.
    """
    path = ""
    with contextlib.suppress(OSError, ValueError):
        for line in (PROCESS / "cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            path = group.lstrip("/") if controller in controllers.split(",") else path
    for folder in (Path(path), *Path(path).parents):
        with contextlib.suppress(OSError, ValueError):  # no such group, or its limit is "max"
            texts = [(GROUPS / controller / folder / file).read_text() for file in files]
            if min(numbers := [int(word) for text in texts for word in text.split()]) > 0:
                yield numbers
