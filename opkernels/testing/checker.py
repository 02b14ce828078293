"""This module runs kernels in guarded buffers, and tracks which kernels have passed."""

import importlib
import itertools
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import hypothesis
import numpy as np
from hypothesis import strategies as st

import opkernels
from opkernels._core.device import Device
from opkernels._core.errors import UnsupportedError
from opkernels._core.integers import round_up
from opkernels._core.kernel import Kernel, Problem, candidates, packed
from opkernels._core.tensor import Array, TensorSpec
from opkernels._runtime import discovery, registry
from opkernels.testing import (
    conv,
    conv_sweep,
    filter,
    gemm,
    gradients,
    image,
    indexing,
    norm,
    normalise,
    reduce,
    strided,
    warp,
    window,
)
from opkernels.testing.case import Case, Run
from opkernels.testing.guards import POISONS, Guarded

# An operator registers itself when its public module is imported.
for _module in pkgutil.iter_modules(opkernels.__path__):
    if not _module.name.startswith(("_", "cli", "kernels_", "net", "testing", "torch")):
        importlib.import_module(f"opkernels.{_module.name}")


class Family(NamedTuple):
    cases: Callable[[Kernel, Sequence[str]], st.SearchStrategy[Case]]
    verify: Callable[[Run], None]
    sources: Callable[[Case], list[np.ndarray]] = Case.sources
    sweep: Callable[[Kernel, Callable[[Case], bool]], Iterable[Case]] = lambda *_: ()


class Strides(NamedTuple):
    """These are the pixel strides of a run. None means that an array is dense."""

    result: int | None
    sources: tuple[int | None, ...]

    def applied_to(self, problem: Problem) -> Problem:
        return problem.with_pixel_stride(self.result).with_source_strides(self.sources)


_FAMILIES = {
    "conv": Family(conv.cases, conv.verify, sweep=conv_sweep.cases),
    "filter": Family(filter.cases, filter.verify, filter.sources),
    "cvt_color": Family(image.color_cases, image.verify_color),
    "resample": Family(image.resample_cases, image.verify_resample),
    "warp": Family(warp.cases, warp.verify),
    "strided": Family(strided.cases, strided.verify),
    "window": Family(window.cases, window.verify, window.sources),
    "conv_transpose": Family(gradients.transposed_cases, gradients.verify_transposed),
    "conv_grad_weight": Family(gradients.weight_cases, gradients.verify_weight),
    "normalise": Family(normalise.cases, normalise.verify),
    "gemm": Family(gemm.cases, gemm.verify),
    "reduce": Family(reduce.cases, reduce.verify, reduce.sources),
    "layer_norm": Family(norm.cases, norm.verify, norm.sources),
    "group_norm": Family(norm.cases, norm.verify, norm.sources),
    **dict.fromkeys(indexing.FAMILIES, Family(indexing.cases, indexing.verify, indexing.sources)),
}


def kernels(device: str, family: str | None = None) -> list[Kernel]:
    """Return the registered kernels that `device` can run, or only one family, such as "conv".

    >>> [kernel.name for kernel in kernels("cpu", "cvt_color")]
    ['cvt_color_vector']
    """
    if family not in (None, *_FAMILIES):
        raise ValueError(f"family must be one of {', '.join(_FAMILIES)}, not {family!r}")
    found = discovery.find(device)
    return [
        k
        for k in candidates(registry.kernels(), found.kind, found.traits)
        if family in (None, k.family)
    ]


def cases(kernel: Kernel, device: str) -> st.SearchStrategy[Case]:
    """Return a Hypothesis strategy for cases that `kernel` supports, sized near its tile sizes.

    >>> strategy = cases(kernels("cpu", "conv")[0], "cpu")
    >>> isinstance(strategy, st.SearchStrategy)
    True
    """
    traits = _device_for(kernel, device).traits
    drawn = _FAMILIES[kernel.family].cases(kernel, kernel.dtypes)
    return drawn.filter(lambda case: kernel.why_unsupported(case.problem, traits) is None)


class Checker:
    """A checker compares kernels with the reference, and remembers which have passed.

    >>> checker = Checker()
    >>> (kernel,) = kernels("reference", "conv")
    >>> checker.explore(kernel, "reference", examples=2)
    >>> checker.assert_complete(["reference"], "conv")
    """

    def __init__(self) -> None:
        self._passed: set[tuple[Kernel, str]] = set()

    def check(self, kernel: Kernel, device: str, case: Case) -> None:
        """Run one case twice, with different poison in the result, the workspace and the guards.

        Raise AssertionError for a wrong result, a stray write or bits that differ between runs.
        """
        found, problem = _device_for(kernel, device), case.problem
        if reason := kernel.why_unsupported(problem, found.traits):
            raise UnsupportedError(f"{kernel} cannot do this: {reason}")
        family = _FAMILIES[kernel.family]
        sources = family.sources(case)
        extras = {name: case.extra(name, len(sources)) for name in case.extras}
        targets = problem.dst_planes if problem.dst_planes and case.seed % 2 else None
        targets = targets or problem.outputs or problem.dst_planes

        def run(poison: int, strides: Strides) -> list[np.ndarray]:
            def guarded(
                operand: TensorSpec, content: np.ndarray | None = None, stride: int | None = None
            ) -> Guarded:
                return Guarded(found, operand, poison, content, case.pitch, stride)

            launch, stride = launches[strides], strides.result
            inputs = list(map(guarded, problem.sources, sources, strides.sources))
            outputs = [guarded(y, stride=None if i else stride) for i, y in enumerate(targets)]
            given = {name: guarded(problem.extras[name], a, stride) for name, a in extras.items()}
            workspace = guarded(TensorSpec.bytes(launch.workspace))
            operands = [given[name].array if name in given else None for name in problem.extras]
            launch.bind(_arrays(inputs), _arrays(outputs), workspace.array, *operands)()
            workspace.read("the workspace", written=True)
            for buffer in (*inputs, *given.values()):
                buffer.read("an input", written=False)
            return [buffer.read("the result", written=True) for buffer in outputs]

        with found.selected():
            both = [_strides(kernel, problem, spare, found) for spare in (0, case.pitch)]
            launches = {
                strides: kernel.prepare(strides.applied_to(problem), case.param, found)
                for strides in dict.fromkeys(both)
            }
            first, second = map(run, POISONS, both)
        family.verify(Run(kernel, case, sources, extras, first))
        if [a.tobytes() for a in first] != [a.tobytes() for a in second]:
            raise AssertionError(
                "two runs gave different bits: the kernel may read uninitialised memory, or leave"
                " part of the result unwritten"
            )
        self._passed.add((kernel, found.name))

    def explore(self, kernel: Kernel, device: str, examples: int = 50, seed: int = 0) -> None:
        """Check `examples` random cases. A failure is shrunk, and its case is a note on the error.

        A convolution first gets up to as many fixed cases, which try each setting that it accepts.
        """
        traits = _device_for(kernel, device).traits
        sweep = _FAMILIES[kernel.family].sweep(
            kernel, lambda case: kernel.why_unsupported(case.problem, traits) is None
        )
        for fixed in itertools.islice(sweep, examples):
            try:
                self.check(kernel, device, fixed)
            except Exception as error:
                error.add_note(f"Failing case: {fixed}")
                raise

        @hypothesis.seed(seed)
        @hypothesis.settings(
            max_examples=examples,
            deadline=None,
            database=None,
            report_multiple_bugs=False,
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(cases(kernel, device))
        def check(case: Case) -> None:
            self.check(kernel, device, case)

        check()

    def assert_complete(
        self, devices: Iterable[str] | None = None, family: str | None = None
    ) -> None:
        """Fail if any kernel of `devices`, by default all available ones, has passed no check."""
        missed = [
            f"{kernel} on {device}"
            for device in _real_devices(devices)
            for kernel in kernels(device, family)
            if (kernel, device) not in self._passed
        ]
        if missed:
            raise AssertionError(f"never checked: {', '.join(missed)}")


def check_all(devices: Iterable[str] | None = None, examples: int = 50, seed: int = 0) -> None:
    """Check every kernel of these devices, or by default of every available device.

    >>> check_all(["cpu"], examples=10)  # doctest: +SKIP
    """
    checker, names = Checker(), _real_devices(devices)
    for device in names:
        for kernel in kernels(device):
            checker.explore(kernel, device, examples, seed)
    checker.assert_complete(names)


def _strides(kernel: Kernel, problem: Problem, spare: int, device: Device) -> Strides:
    """Return pixel strides with at least `spare` elements of padding, for arrays that take one."""

    def padded(operand: TensorSpec | None, takes_stride: bool) -> int | None:
        if not (spare and takes_stride and operand and operand.shape):
            return None
        unit = max(device.alignment // operand.dtype.itemsize, 1)
        return round_up(operand.shape[-1] + spare, unit)

    sources = (padded(x, problem.takes_source_stride(i)) for i, x in enumerate(problem.sources))
    strides = Strides(padded(problem.dst, problem.takes_pixel_stride), tuple(sources))
    if kernel.why_unsupported(strides.applied_to(problem), device.traits):
        return Strides(None, (None,) * len(problem.sources))
    return strides


def _device_for(kernel: Kernel, device: str) -> Device:
    found = discovery.find(device)
    if getattr(kernel, "device", None) != found.kind:
        raise ValueError(f"kernel must be one of kernels({device!r}), not {kernel!r}")
    return found


def _real_devices(devices: Iterable[str] | None) -> list[str]:
    if devices is None:
        return [name for name in discovery.devices() if name != "reference"]
    if not (names := [devices] if isinstance(devices, str) else list(devices)):
        raise ValueError("devices must name at least one device, or be None for all")
    return [discovery.find(name).name for name in names]


def _arrays(buffers: list[Guarded]) -> Array:
    return packed([buffer.array for buffer in buffers])
