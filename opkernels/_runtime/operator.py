"""This module defines operators, and resolves calls of their `op` and `plan` to cached plans."""

import enum
import inspect
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opkernels._backends.host import CPU
from opkernels._core import dtypes, layouts, maps
from opkernels._core.device import Device
from opkernels._core.dtypes import DType
from opkernels._core.entries import entry
from opkernels._core.errors import UnsupportedError
from opkernels._core.integers import whole
from opkernels._core.kernel import Kernel, Problem, choose, pin
from opkernels._core.param import BaseParam, MapsParam
from opkernels._core.tensor import Array, Shape, TensorSpec
from opkernels._runtime import discovery, interop
from opkernels._runtime.plan import Plan, as_list

# A form is a source's shape and dtype. It is quicker to make and to hash than a TensorSpec.
Forms = tuple[tuple[Shape, np.dtype], ...]


class Input(NamedTuple):
    """An input is an array that an operator takes, in `src` or else as a `keyword` argument.

    A `variadic` input stands for all the remaining arrays of `src`, and needs at least one.
    """

    name: str = "src"
    dtypes: tuple[DType, ...] = dtypes.ALL_FLOATS
    variadic: bool = False
    keyword: bool = False


class Fusion(enum.Flag):
    """These flags say what a network may fuse into an operator, and into which fields of Param."""

    NONE = 0
    PADDING = enum.auto()  # Zero padding of the input goes into `padding`.
    AFFINE = enum.auto()  # A scale and a shift for each channel go into `weight` and `bias`.
    RESIDUAL = enum.auto()  # A tensor that is added to the result becomes a keyword input.
    ACTIVATION = enum.auto()  # A function of the result goes into `activation` and `slope`.


class Operator:
    """An operator ties together a Param type, its kernels, and what a network needs to know.

    module: the name of its public module, whose last part is the operator's name.
    param_type: its `Param`, whose `_problem` gives the shapes and dtypes of the outputs.
    kernels: the kernels that may run it, for all devices.
    inputs: the arrays that it takes. The default is one array of floats.
    layout: its rule for transposed inputs, from `layouts`.
    fuses: what a network may fuse into it.
    """

    epoch = 0  # This is part of each plan's cache key, so incrementing it invalidates cached plans.

    def __init__(
        self,
        module: str,
        param_type: type[BaseParam],
        kernels: Iterable[Kernel],
        *,
        inputs: Sequence[Input] = (Input(),),
        layout: layouts.Rule = layouts.as_written,
        fuses: Fusion = Fusion.NONE,
        plan_type: type[Plan] = Plan,
    ) -> None:
        self.module, self.name = module, module.rpartition(".")[2]
        self.param_type, self.layout, self.fuses = param_type, layout, fuses
        self._positional = [each for each in inputs if not each.keyword]
        self._kernels, self._plan_type = tuple(kernels), plan_type

    # From inputs to a problem

    def source_count(self, given: int) -> int:
        """Return how many of `given` inputs go in `src`. The rest are keyword inputs."""
        return given if self._positional[-1].variadic else len(self._positional)

    def specs(self, shape: Any, dtype: Any) -> list[TensorSpec]:
        """Describe the sources from the arguments of `plan`.

        A single dtype applies to every source, except sources of a fixed dtype, such as indices.
        """
        several = isinstance(shape, Sequence) and len(shape) > 0 and isinstance(shape[0], Sequence)
        shapes = list(map(_shape, shape)) if several else [_shape(shape)]
        if several and isinstance(dtype, tuple | list):
            if len(dtype) != len(shapes):
                raise ValueError(f"dtype must be one dtype or {len(shapes)}, not {len(dtype)}")
            return list(map(TensorSpec, shapes, map(interop.dtype_of, dtype)))
        given, choices = (
            interop.dtype_of(dtype),
            (self._input(i).dtypes for i in range(len(shapes))),
        )
        return list(map(TensorSpec, shapes, (c[0] if len(c) == 1 else given for c in choices)))

    def problem(self, param: BaseParam, sources: Sequence[TensorSpec]) -> Problem:
        """Check the sources against the declared inputs, and return the problem."""
        least, given = len(self._positional), len(sources)
        if given < least or given != self.source_count(given):
            if least == 1:
                raise TypeError(f"src must be one array, not a sequence of {given}")
            names = " and ".join(each.name for each in self._positional)
            raise ValueError(f"src must be {names}, not {given} array{'s' * (given > 1)}")
        problem = param._problem(*sources)  # This comes first: its errors are more specific.
        for i, source in enumerate(sources):
            if source.dtype not in (declared := self._input(i)).dtypes:
                allowed = dtypes.listed(declared.dtypes)
                raise TypeError(f"{declared.name} must have dtype {allowed}, not {source.dtype}")
        return problem

    def _input(self, i: int) -> Input:
        return self._positional[min(i, len(self._positional) - 1)]

    # From a problem to a kernel

    def kernels(self) -> tuple[Kernel, ...]:
        return self._kernels

    def choose(self, problem: Problem, device: Device) -> Kernel:
        try:
            return choose(self.kernels(), problem, device.kind, device.traits)
        except UnsupportedError as error:
            raise UnsupportedError(f"{self.module}: {error}") from None

    def kernel(self, problem: Problem, device: Device, name: str | None) -> Kernel:
        """Return the kernel of this name, or the default choice if `name` is None."""
        if name is None:
            return self.choose(problem, device)
        return pin(name, self.kernels(), problem, device.kind, device.traits)

    # From a call to a plan

    def plan(
        self, shape: Any, dtype: Any, param: BaseParam, device: str | None, kernel: str | None
    ) -> Any:
        forms = tuple((spec.shape, spec.dtype.numpy) for spec in self.specs(shape, dtype))
        return self.cached(
            forms, param, discovery.find("cpu" if device is None else device), kernel
        )

    def plan_for(self, src: Array, param: BaseParam, device: str | None) -> Any:
        """Return the plan that `op` runs. Plain "cuda" or "opencl" prefers the device of `src`."""
        if type(src) is np.ndarray and (device is None or device == "cpu"):
            return self.cached(((src.shape, src.dtype),), param, CPU)
        if (locate := discovery.home_by_array_type.get(type(src))) is not None:
            found = locate(src)
            if device is None or device in (found.kind, found.name):
                return self.cached(((src.shape, src.dtype),), param, found)
        if interop.is_tensor(src) and isinstance(param, self.param_type):
            form = src.shape, src.stride(), src.dtype, src.device
            key = self, self.epoch, form, device, CPU.traits
            try:
                plan = param._plans.get(key)
            except TypeError:  # A tracer's symbolic sizes have no hash, and are refused below.
                plan = None
            return plan or self._for_tensor(src, param, device, key)
        forms, target = _forms_and_device(src, device)
        return self.cached(forms, param, target)

    def _for_tensor(self, src: Array, param: BaseParam, device: str | None, key: Hashable) -> Plan:
        """Return the plan for a PyTorch tensor, and cache it under `key`.

        A channels-last tensor has NCHW axes but NHWC memory, so it gets the NHWC plan.
        """
        ((shape, dtype),), target = _forms_and_device(src, device)
        # Validate before transposing, so that an error shows the shape that the caller passed.
        self.problem(param, [TensorSpec(shape, dtypes.of(dtype))])
        if (
            isinstance(param, MapsParam)
            and not maps.is_channels_last(param.layout)
            and interop.is_channels_last(interop.view(src, "src"))
        ):
            forms = ((tuple(shape[axis] for axis in maps.to_channels_last(len(shape))), dtype),)
            plan = self.cached(forms, param._channels_last(), target)._for_channels_last()
        else:
            plan = self.cached(((shape, dtype),), param, target)
        if device == "cuda" and not src.is_cuda:  # The current GPU may change, so do not cache.
            return plan
        return param._keep_plan(key, lambda: plan)

    def cached(
        self, forms: Forms, param: BaseParam, device: Device, kernel: str | None = None
    ) -> Any:
        """Return the plan for sources of these shapes and dtypes, from the Param's cache."""
        traits = device.traits
        key = (self, self.epoch, forms, device, traits, kernel)
        if not isinstance(param, self.param_type):
            kind = f"{type(param).__module__}.{type(param).__name__}".removeprefix("builtins.")
            raise TypeError(f"param must be made by {self.module}.Param, not be of type {kind}")
        if (plan := param._plans.get(key)) is not None:
            return plan
        problem = self.problem(param, [TensorSpec(shape, dtypes.of(d)) for shape, d in forms])
        chosen = self.kernel(problem, device, kernel)
        try:
            return param._keep_plan(key, lambda: self._plan_type(problem, chosen, param, device))
        except UnsupportedError:
            if device.traits == traits:
                raise
        # The build revealed a limit of the device and updated its traits, so choose again.
        return self.cached(forms, param, device, kernel)

    def entry_points(self) -> tuple[Callable[..., Array], Callable[..., Plan]]:
        """Return the `op` and the `plan` of an operator that has no keyword inputs."""

        @entry
        def op(
            src: Array, param: BaseParam, device: str | None = None, *, out: Array = None
        ) -> Array:
            """Run on `device`, or where `src` lives if `device` is None.

            The result is the same kind of array as `src`, and lives where it does. It goes into
            `out` if that is given.
            """
            return self.plan_for(src, param, device)._run(src, out)

        @entry
        def plan(
            shape: Sequence[Any],
            dtype: Any,
            param: BaseParam,
            device: str | None = None,
            *,
            kernel: str | None = None,
        ) -> Plan:
            """Compile a plan for a source of this shape, or for several sources if given shapes.

            `device` defaults to "cpu"."""
            return self.plan(shape, dtype, param, device, kernel)

        example = (sys.modules[self.module].__doc__ or "").rpartition("\n\n")[2]
        for function in op, plan:  # Both reuse the example in the module's docstring.
            function.__doc__ = f"{inspect.getdoc(function)}\n\n{example}"
        self.publish(op, plan)
        return op, plan

    def publish(self, *functions: Callable[..., Any]) -> None:
        """Give functions their public names, which `help` and `pickle` use."""
        for function in functions:
            function.__module__, function.__qualname__ = self.module, function.__name__


def _forms_and_device(src: Array, device: str | None) -> tuple[Forms, Device]:
    arrays = [interop.view(array, "src") for array in as_list(src)]
    (home, *_) = [discovery.home(array, "src") for array in arrays]
    target = home if device is None or device == home.kind else discovery.find(device)
    return tuple([(array.shape, array.dtype) for array in arrays]), target


def _shape(sizes: Any) -> Shape:
    if not isinstance(sizes, Iterable):
        raise TypeError(f"shape must be a tuple of integers, not {sizes!r}")
    return tuple(whole("each size in shape", size, 0) for size in sizes)
