"""Which kernel `conv2d` runs: the winner of a tuning if there is one, or else the cheapest."""

import functools
import os
from pathlib import Path

from opkernels._backends.cpu import compiler
from opkernels._core import cache
from opkernels._core.device import Device
from opkernels._core.kernel import Kernel, Problem, candidates
from opkernels._kernels.conv import reference
from opkernels._kernels.conv.operator import entry_points
from opkernels._kernels.conv.param import Param
from opkernels._runtime.operator import Operator
from opkernels.conv2d import tuning_file


@functools.cache
def kernels() -> tuple[Kernel, ...]:
    """Imported for the first plan, since they are two thirds of the package's import time."""
    with compiler.lock:  # a fork waits for it, and so does not inherit half an import
        from opkernels import conv_direct, conv_fft, conv_gemm, conv_winograd

    algorithms = conv_gemm, conv_winograd, conv_fft, conv_direct
    return tuple(kernel for algorithm in algorithms for kernel in algorithm._KERNELS)


class Tuning:
    """A file, and the winners in use: those that it had when read, and those found since."""

    def __init__(self, file: Path | None) -> None:
        self.file, self.winners = file, tuning_file.load(file) if file else {}


_tuning: Tuning | None = None


def tuning() -> Tuning:
    """The one in use. The default is read when the first plan is made."""
    global _tuning
    if _tuning is None:
        named, folder = os.environ.get("OPKERNELS_TUNING"), cache.directory()
        default = folder and folder / "tuning.json"
        _tuning = Tuning(default if named is None else as_path(named) if named else None)
    return _tuning


def use_tuning(file: str | os.PathLike[str] | None) -> int:
    """Follow the winners in this file from now on, or with None, the cost model alone.

    Gives the number of winners read, for any device. `tune` then saves there too, so the file need
    not exist yet. A damaged or foreign one gives a warning. Plans already made keep their kernels.

    >>> use_tuning(None)
    0
    """
    global _tuning
    _tuning = Tuning(None if file is None or file == "" else as_path(file))
    Tuned.epoch += 1
    return len(_tuning.winners)


def as_path(file: str | os.PathLike[str]) -> Path:
    if not isinstance(file, str | os.PathLike):
        raise TypeError(f"file must be a path, not {file!r:.60}")
    return Path(os.path.expanduser(file)).absolute()


def record(key: tuning_file.Key, kernel: str) -> None:
    tuning().winners[key] = kernel
    Tuned.epoch += 1


class Tuned(Operator):
    def kernels(self) -> tuple[Kernel, ...]:
        return *kernels(), *reference.KERNELS

    def choose(self, problem: Problem, device: Device) -> Kernel:
        """A winner that this version lacks, or that now refuses the problem, is passed over."""
        name = tuning().winners.get(tuning_file.key(problem, device))
        for kernel in candidates(kernels(), device.kind, device.traits) if name else ():
            if kernel.name == name and not kernel.refuses(problem, device.traits):
                return kernel
        return super().choose(problem, device)


OPERATOR = Tuned("opkernels.conv2d", Param, ())
op, plan = entry_points(OPERATOR)
