"""The tuner checks and times the candidate kernels for one problem, on any device."""

import copy
import functools
import math
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from opkernels._core.device import Device
from opkernels._core.dtypes import INT8, UINT8
from opkernels._core.entries import warn_caller
from opkernels._core.errors import UnsupportedError
from opkernels._core.kernel import Kernel, supporting
from opkernels._core.tensor import Array
from opkernels._kernels.conv.accuracy import assert_samples_close
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem
from opkernels._runtime import discovery
from opkernels._runtime.arrays import to_device, to_host
from opkernels._runtime.plan import Plan
from opkernels.conv2d import choice, tuning_file

MAX_COST_RATIO = 5  # A kernel is not timed if its estimated cost exceeds the lowest by this factor.
ROUNDS, ROUND_SECONDS = 6, 0.005


def tune(
    shape: Sequence[int],
    dtype: Any,
    param: Param,
    device: str | None = None,
    *,
    file: str | os.PathLike[str] | None = None,
) -> dict[str, float]:
    """Time the kernels on sources of this shape and dtype, and let later plans use the fastest.

    Return each kernel's time in seconds, fastest first. A kernel with a wrong result is left out,
    with a warning. The winner is saved in `file`, or else in the current tuning file: see
    `use_tuning`. The other arguments are those of `plan`.

    >>> import tempfile
    >>> param = Param(np.ones((8, 8, 1, 1)))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     times = tune((1, 8, 9, 9), "float32", param, file=f"{folder}/tuning.json")
    >>> plan((1, 8, 9, 9), "float32", param).kernel == min(times, key=times.get)
    True
    """
    path = choice.tuning().file if file is None else choice.as_path(file)
    times, key = measure(shape, dtype, param, device)
    if path:
        tuning_file.save(path, key, *next(iter(times.items())))
    return times


def measure(
    shape: Sequence[int], dtype: Any, param: Param, device: str | None
) -> tuple[dict[str, float], tuning_file.Key]:
    """Time the kernels, and return the times with the problem's tuning key.

    Later plans in this process use the winner, but it is not saved to a file.
    """
    # Planning on the reference device validates the arguments.
    (source,) = choice.OPERATOR.plan(shape, dtype, param, "reference", None)._signature.sources
    found = discovery.find("cpu" if device is None else device)
    if found.kind == "reference" or not source.nbytes:
        raise ValueError(f"there is nothing to tune on {found.name} for shape {source.shape}")
    if source.dtype == INT8:  # It runs on the kernels for uint8.
        return measure(shape, UINT8, param._unsigned(), device)
    p = param._problem(source)

    x, times = _random_source(p), dict[str, float]()
    src, rivals = to_device(x, found.name), dict[str, Plan]()
    for name in contenders(choice.kernels(), p, found):
        # Each kernel is timed against the best so far. It gets its own copy of the Param, so that a
        # loser's packed weights are freed with its plan.
        try:
            rivals[name] = choice.OPERATOR.plan(
                x.shape, x.dtype, copy.copy(param), found.name, name
            )
        except UnsupportedError:  # Some device limits show only when the kernel is built.
            continue
        try:
            _check(rivals[name], p, x, src, param)
        except AssertionError as error:
            warn_caller(f"{name} is left out, since its result is wrong: {error}")
            del rivals[name]
            continue
        _time_alternately(rivals, src, found, times)
        rivals = {(best := min(rivals, key=times.__getitem__)): rivals[best]}
    if not rivals:
        raise UnsupportedError(f"no {found.kind} kernel gave the right result, so none is tuned")

    key = tuning_file.key(p, found)
    choice.record(key, *rivals)
    return dict(sorted(times.items(), key=lambda item: item[1])), key


def contenders(kernels: Iterable[Kernel], p: Problem, device: Device) -> list[str]:
    """Return the names of the kernels that are worth timing, the cost model's choice first."""
    traits = device.traits
    costs = {k.name: k.cost(p, traits) for k in supporting(kernels, p, device.kind, traits)}
    names = sorted(costs, key=costs.__getitem__)
    return [name for name in names if costs[name] <= MAX_COST_RATIO * costs[names[0]]]


def _random_source(p: Problem) -> np.ndarray:
    rng, shape = np.random.default_rng(0), p.sources[0].shape
    if p.quantised:
        return rng.integers(0, 256, shape, np.uint8)
    return rng.standard_normal(shape, np.float32).astype(p.dtype)


def _check(plan: Plan, p: Problem, x: np.ndarray, src: Array, param: Param) -> None:
    first, second = (
        to_host(plan(src, out=to_device(np.full(p.dst.shape, fill, p.dtype), plan.device)))
        for fill in (1, 2)
    )
    assert_samples_close(first, x, param, plan.kernel)
    if not ((first == second) | (np.isnan(first) & np.isnan(second))).all():
        raise AssertionError("two runs gave different results, or left some unwritten")


def _time_alternately(
    plans: dict[str, Plan], src: Array, device: Device, best: dict[str, float]
) -> None:
    """Update each plan's `best` time. Rounds alternate, so that background load affects all."""
    out = next(iter(plans.values()))(src)
    for _ in range(ROUNDS):
        for name, plan in plans.items():
            calls = max(int(ROUND_SECONDS / best.setdefault(name, math.inf)), 1)
            seconds = device.seconds(functools.partial(plan, src, out=out), calls)
            best[name] = min(best[name], seconds)
