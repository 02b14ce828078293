"""The way from an operator's `op` and `plan` to a cached `Plan`."""

import inspect
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from opkernels._backends.host import CPU
from opkernels._core.device import Array, Device, Shape
from opkernels._core.errors import UnsupportedError
from opkernels._core.integers import whole
from opkernels._core.kernel import Kernel, Problem, choose, pin
from opkernels._core.maps import TO_NHWC
from opkernels._core.param import BaseParam, MapsParam
from opkernels._runtime import discovery, interop
from opkernels._runtime.plan import Plan, as_list
from opkernels._runtime.tensor_plan import TensorPlan


class Operator:
    """A kind of `Param`, and the kernels that may run it."""

    epoch = 0  # a plan that was cached under another is not used

    def __init__(
        self,
        name: str,
        param_type: type[BaseParam],
        kernels: Iterable[Kernel],
        plan_type: Any = Plan,
    ) -> None:
        self.name, self._param_type, self._kernels = name, param_type, tuple(kernels)
        self._plan_type = plan_type

    def kernels(self) -> tuple[Kernel, ...]:
        return self._kernels

    def choose(self, problem: Problem, device: Device) -> Kernel:
        try:
            return choose(self.kernels(), problem, device.kind, device.traits)
        except UnsupportedError as error:
            raise UnsupportedError(f"{self.name}: {error}") from None

    def kernel(self, problem: Problem, device: Device, name: str | None) -> Kernel:
        if name is None:
            return self.choose(problem, device)
        return pin(name, self.kernels(), problem, device.kind, device.traits)

    def plan(
        self,
        shape: Sequence[Any],
        dtype: Any,
        param: BaseParam,
        device: str | None,
        kernel: str | None,
    ) -> Any:
        planes = isinstance(shape, Sequence) and len(shape) > 0 and isinstance(shape[0], Sequence)
        shapes = tuple(map(_shape, shape)) if planes else (_shape(shape),)
        target = discovery.find("cpu" if device is None else device)
        return self._cached(shapes, interop.numpy_dtype(dtype), param, target, kernel)

    def plan_for(self, src: Array, param: BaseParam, device: str | None) -> Any:
        """The plan that `op` runs. A bare "cuda" or "opencl" means the one that holds `src`."""
        if type(src) is np.ndarray and (device is None or device == "cpu"):
            return self._cached((src.shape,), src.dtype, param, CPU, None)
        if (locate := discovery.quick_homes.get(type(src))) is not None:
            found = locate(src)
            if device is None or device in (found.kind, found.name):
                return self._cached((src.shape,), src.dtype, param, found, None)
        if interop.is_tensor(src) and isinstance(param, self._param_type):
            form = src.shape, src.stride(), src.dtype, src.device
            key = self, self.epoch, form, device, CPU.traits
            return param._plans.get(key) or self._for_tensor(src, param, device, key)
        return self._cached(*self._described(src, param, device))

    def _described(self, src: Array, param: BaseParam, device: str | None) -> tuple[Any, ...]:
        """The arguments of `_cached`."""
        planes = [interop.view(plane, "src") for plane in as_list(src)]
        (home, *_) = [discovery.home(plane, "src") for plane in planes]
        target = home if device is None or device == home.kind else discovery.find(device)
        return tuple([plane.shape for plane in planes]), planes[0].dtype, param, target, None

    def _for_tensor(self, src: Array, param: BaseParam, device: str | None, key: Hashable) -> Any:
        (shape,), dtype, _, target, _ = self._described(src, param, device)
        param._problem((shape,), dtype)  # so that an error speaks of the caller's layout
        planar = isinstance(param, MapsParam) and param.layout == "NCHW"
        if turned := planar and interop.is_channels_last(interop.view(src, "src")):
            shape, twin = tuple(shape[axis] for axis in TO_NHWC), param._in_nhwc()  # type: ignore[attr-defined]
        plan = self._cached((shape,), dtype, twin if turned else param, target, None)
        if type(plan) is not Plan or plan._dst_planes or plan._dst is None:
            return plan
        if device == "cuda" and not src.is_cuda:  # the current one may change
            return TensorPlan(plan, turned)
        return param._plans.fetch(key, lambda: TensorPlan(plan, turned))

    def _cached(
        self,
        shapes: tuple[Shape, ...],
        dtype: Any,
        param: BaseParam,
        device: Device,
        name: str | None,
    ) -> Any:
        traits = device.traits
        key = (self, self.epoch, shapes, dtype, device, traits, name)
        if not isinstance(param, self._param_type):
            kind = f"{type(param).__module__}.{type(param).__name__}".removeprefix("builtins.")
            raise TypeError(f"param must be made by {self.name}.Param, not be of type {kind}")
        if (plan := param._plans.get(key)) is not None:
            return plan
        problem = param._problem(shapes, dtype)
        kernel = self.kernel(problem, device, name)
        try:
            return param._plans.fetch(key, lambda: self._plan_type(problem, kernel, param, device))
        except UnsupportedError:
            if device.traits == traits:
                raise
        # The build showed a limit of the device, which the choice now knows.
        return self._cached(shapes, dtype, param, device, name)


def entry_points(operator: Operator) -> tuple[Callable[..., Array], Callable[..., Plan]]:
    """The `op` and `plan` of an operator that has no further operands."""

    def op(src: Array, param: BaseParam, device: str | None = None, *, out: Array = None) -> Array:
        """Run on `device`, or where `src` lives if that is None.

        The result is the same kind of array as `src`, and lives where it does. It goes into `out`
        if that is given.
        """
        return operator.plan_for(src, param, device)._apply(src, out)

    def plan(
        shape: Sequence[Any],
        dtype: Any,
        param: BaseParam,
        device: str | None = None,
        *,
        kernel: str | None = None,
    ) -> Plan:
        """Compile now for a source of this shape, or this tuple of shapes. None means "cpu"."""
        return operator.plan(shape, dtype, param, device, kernel)

    example = (sys.modules[operator.name].__doc__ or "").rpartition("\n\n")[2]
    for function in op, plan:  # the package's last paragraph serves them too
        function.__doc__ = f"{inspect.getdoc(function)}\n\n{example}"
    publish(operator.name, op, plan)
    return op, plan


def publish(package: str, *functions: Callable[..., Any]) -> None:
    """So that they pickle, and show, under their public names."""
    for function in functions:
        function.__module__, function.__qualname__ = package, function.__name__


def _shape(sizes: Any) -> Shape:
    if not isinstance(sizes, Iterable):
        raise TypeError(f"shape must be a tuple of integers, not {sizes!r}")
    return tuple(whole("each size in shape", size, 0) for size in sizes)
