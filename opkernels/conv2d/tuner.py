"""The tuner: checks and times the candidates for one problem, on any device."""

import copy
import math
import os
import time
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from opkernels.conv.accuracy import assert_samples_close
from opkernels.conv.param import Param
from opkernels.conv.problem import Problem
from opkernels.conv2d import choice, tuning_file
from opkernels.runtime import discovery
from opkernels.runtime.arrays import to_device, to_host
from opkernels.runtime.device import Array, Device
from opkernels.runtime.errors import UnsupportedError
from opkernels.runtime.kernel import able
from opkernels.runtime.plan import Plan

HOPELESS = 5  # a kernel that the cost model puts at this many times the cheapest is not tried
ROUNDS, ROUND_SECONDS = 7, 0.01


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
    usual = choice.plan(shape, dtype, copy.copy(param), device)
    found, (source,) = discovery.find(usual.device), usual._src
    if found.kind == "reference" or not source.nbytes:
        raise ValueError(f"there is nothing to tune on {found.name} for shape {source.shape}")
    p = param._problem((source.shape,), source.dtype)
    costs = {
        k.name: k.cost(p, found.traits) for k in able(choice.KERNELS, p, found.kind, found.traits)
    }
    names = [
        name
        for name in sorted(costs, key=costs.__getitem__)
        if costs[name] <= HOPELESS * min(costs.values())
    ]

    x = _random_source(p)
    src, plans = to_device(x, found.name), {}
    for name in names:
        # With a Param of its own, a loser's packed weights go when it does.
        plan = choice.plan(source.shape, source.dtype, copy.copy(param), found.name, kernel=name)
        try:
            _check(plan, p, x, src, param)
            plans[name] = plan
        except AssertionError as error:
            warnings.warn(f"{name} is left out, since its result is wrong: {error}", stacklevel=3)
    if not plans:
        raise UnsupportedError(f"no {found.kind} kernel gave the right result, so none is tuned")

    times, key = _race(plans, src, found), tuning_file.key(p, found)
    choice.record(key, next(iter(times)))
    return times, key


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
    if not np.array_equal(first, second, equal_nan=True):
        raise AssertionError("two runs gave different results, or left some unwritten")


def _race(plans: dict[str, Plan], src: Array, device: Device) -> dict[str, float]:
    """Best times over alternating rounds, so that a busy spell does not fall on one kernel."""
    out, best = next(iter(plans.values()))(src), dict.fromkeys(plans, math.inf)
    for _ in range(ROUNDS):
        for name, plan in plans.items():
            calls = max(int(ROUND_SECONDS / best[name]), 1)
            plan(src, out=out)  # its weights come back into the cache
            device.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                plan(src, out=out)
            device.synchronize()
            best[name] = min(best[name], (time.perf_counter() - start) / calls)
    return dict(sorted(best.items(), key=lambda item: item[1]))
