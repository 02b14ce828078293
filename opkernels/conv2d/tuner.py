"""The tuner: checks and times the candidates for one problem, on any device."""

import copy
import functools
import math
import os
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from opkernels._core.device import Device
from opkernels._core.errors import UnsupportedError
from opkernels._core.kernel import Kernel, able
from opkernels._core.tensor import Array
from opkernels._kernels.conv.accuracy import assert_samples_close
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem
from opkernels._runtime import discovery
from opkernels._runtime.arrays import to_device, to_host
from opkernels._runtime.plan import Plan
from opkernels.conv2d import choice, tuning_file

HOPELESS = 5  # a kernel that the cost model puts at this many times the cheapest is not tried
ROUNDS, ROUND_SECONDS = 6, 0.005


def tune(
    shape: Sequence[int],
    dtype: Any,
    param: Param,
    device: str | None = None,
    *,
    file: str | os.PathLike[str] | None = None,
) -> dict[str, float]:
    """Time the kernels on sources of this shape and dtype, and let `conv2d` use the fastest.

    Gives the seconds of each, fastest first. A kernel whose result is wrong is left out, with a
    warning. The winner is saved in `file`, or else in the tuning file in use: see `use_tuning`.
    The other arguments are those of `plan`.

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
    """The times and their key. This process follows the winner from now on."""
    (source,) = choice.plan(
        shape, dtype, param, "reference"
    )._signature.sources  # this checks the arguments
    found = discovery.find("cpu" if device is None else device)
    if found.kind == "reference" or not source.nbytes:
        raise ValueError(f"there is nothing to tune on {found.name} for shape {source.shape}")
    p = param._problem(source)

    x, times = _random_source(p), dict[str, float]()
    src, rivals = to_device(x, found.name), dict[str, Plan]()
    for name in contenders(choice.kernels(), p, found):
        # Each meets the best so far. With a Param of its own, a loser's weights go when it does.
        try:
            rivals[name] = choice.plan(x.shape, x.dtype, copy.copy(param), found.name, kernel=name)
        except UnsupportedError:  # some limits show only once it is built
            continue
        try:
            _check(rivals[name], p, x, src, param)
        except AssertionError as error:
            warnings.warn(f"{name} is left out, since its result is wrong: {error}", stacklevel=3)
            del rivals[name]
            continue
        _race(rivals, src, found, times)
        rivals = {(best := min(rivals, key=times.__getitem__)): rivals[best]}
    if not rivals:
        raise UnsupportedError(f"no {found.kind} kernel gave the right result, so none is tuned")

    key = tuning_file.key(p, found)
    choice.record(key, *rivals)
    return dict(sorted(times.items(), key=lambda item: item[1])), key


def contenders(kernels: Iterable[Kernel], p: Problem, device: Device) -> list[str]:
    """The names of those that are worth timing, the cost model's choice first."""
    traits = device.traits
    costs = {k.name: k.cost(p, traits) for k in able(kernels, p, device.kind, traits)}
    names = sorted(costs, key=costs.__getitem__)
    return [name for name in names if costs[name] <= HOPELESS * costs[names[0]]]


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


def _race(plans: dict[str, Plan], src: Array, device: Device, best: dict[str, float]) -> None:
    """Lower the `best` times over alternating rounds, so that a busy spell falls on both."""
    out = next(iter(plans.values()))(src)
    for _ in range(ROUNDS):
        for name, plan in plans.items():
            calls = max(int(ROUND_SECONDS / best.setdefault(name, math.inf)), 1)
            seconds = device.seconds(functools.partial(plan, src, out=out), calls)
            best[name] = min(best[name], seconds)
