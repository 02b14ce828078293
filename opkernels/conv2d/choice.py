"""Choose a convolution's kernel: the tuner's winner if there is one, or else the cheapest."""

import functools
import importlib
import os
from pathlib import Path

from opkernels._backends.cpu import compiler
from opkernels._core import cache, layouts
from opkernels._core.device import Device
from opkernels._core.errors import UnsupportedError
from opkernels._core.kernel import Kernel, Problem, candidates, choose
from opkernels._kernels.conv import reference
from opkernels._kernels.conv.operator import INPUTS, entry_points
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.signed import ConvOperator
from opkernels._runtime.operator import Fusion
from opkernels._runtime.registry import OPERATORS, register
from opkernels.conv2d import tuning_file

METHODS = ("gemm", "winograd", "fft", "direct")  # Each is the operator conv_METHOD.


@functools.cache
def kernels(method: str | None = None) -> tuple[Kernel, ...]:
    """Return the kernels of one algorithm, or of all.

    They are imported only for the first plan, since they account for two thirds of the import time.
    """
    if method is None:
        return tuple(kernel for each in METHODS for kernel in kernels(each))
    with compiler.lock:  # A fork waits for this lock, so no child inherits a partial import.
        importlib.import_module(f"opkernels.conv_{method}")
    return tuple(k for k in OPERATORS[f"conv_{method}"].kernels() if k.device != "reference")


class Tuning:
    """A tuning holds a file's path and the winning kernels, read from that file or found since."""

    def __init__(self, file: Path | None) -> None:
        self.file, self.winners = file, tuning_file.load(file) if file else {}


_tuning: Tuning | None = None


def tuning() -> Tuning:
    """Return the tuning in use. The default file is read when the first plan is made."""
    global _tuning
    if _tuning is None:
        named, folder = os.environ.get("OPKERNELS_TUNING"), cache.directory()
        default = folder and folder / "tuning.json"
        _tuning = Tuning(default if named is None else as_path(named) if named else None)
    return _tuning


def use_tuning(file: str | os.PathLike[str] | None) -> int:
    """Use the tuned kernels in `file` for later plans, or only the cost model if `file` is None.

    Return the number of entries read, for all devices. `tune` then saves to this file too, so it
    need not exist yet. A file that is damaged, or is not a tuning file, gives a warning. Existing
    plans keep their kernels.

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


def tuned(problem: Problem, device: Device) -> Kernel | None:
    """Return the tuner's winner, unless this release lacks it or it refuses the problem."""
    winners = tuning().winners
    name = winners and tuning_file.winner(winners, problem, device)
    for kernel in candidates(kernels(), device.kind, device.traits) if name else ():
        if kernel.name == name and not kernel.why_unsupported(problem, device.traits):
            return kernel
    return None


class Tuned(ConvOperator):
    def kernels(self) -> tuple[Kernel, ...]:
        return *kernels(), *reference.KERNELS

    def choose(self, problem: Problem, device: Device) -> Kernel:
        return tuned(problem, device) or super().choose(problem, device)


class Hinted(Tuned):
    """This operator prefers one algorithm, and makes the usual choice where that cannot run."""

    def __init__(self, method: str) -> None:
        super().__init__("opkernels.conv2d", Param, (), inputs=INPUTS)
        self._method = method

    def choose(self, problem: Problem, device: Device) -> Kernel:
        try:
            return choose(kernels(self._method), problem, device.kind, device.traits)
        except UnsupportedError:
            return super().choose(problem, device)


OPERATOR = register(
    Tuned(
        "opkernels.conv2d", Param, (), inputs=INPUTS, layout=layouts.channels_last,
        fuses=Fusion.PADDING | Fusion.AFFINE | Fusion.RESIDUAL | Fusion.ACTIVATION,
    )
)  # fmt: skip
op, plan = entry_points(OPERATOR, 2)
BY_METHOD = {None: OPERATOR} | {method: Hinted(method) for method in METHODS}
