"""This module describes a plan's inputs and outputs, and validates a call's arrays against them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from opkernels._core.device import Device
from opkernels._core.kernel import Problem
from opkernels._core.tensor import Array, TensorSpec
from opkernels._runtime import discovery


class Call(NamedTuple):
    """This tuple holds the arrays of a call that has passed `Signature.check`."""

    sources: list[Array]
    outs: list[Array]  # This is empty if the results are yet to be allocated.
    extras: list[Array]
    home: Device  # The sources and the results live here.
    results: Sequence[TensorSpec]


class Signature(NamedTuple):
    """A signature holds the specs of a `Problem`'s inputs and outputs."""

    sources: tuple[TensorSpec, ...]
    extras: Mapping[str, TensorSpec]
    outputs: tuple[TensorSpec, ...]
    planes: tuple[TensorSpec, ...]

    @classmethod
    def of(cls, problem: Problem) -> "Signature":
        return cls(problem.sources, problem.extras, problem.outputs, problem.dst_planes)

    def check(self, sources: list[Array], outs: list[Array], extras: list[Array]) -> Call:
        """Raise an error that names the argument, unless every array matches its spec."""
        home = check_arrays("src", sources, self.sources)
        as_planes = self.planes and (len(outs) > 1 or not self.outputs)
        results = self.planes if as_planes else self.outputs
        if outs:
            _check_outs(outs, results, sources, home)
        elif as_planes:
            raise ValueError(f"an odd size needs planes as out, of shapes {shapes_of(results)}")
        for array, (name, spec) in zip(extras, self.extras.items(), strict=False):
            if array is not None:
                check_arrays(name, [array], [spec])
        return Call(sources, outs, extras, home, results)


def shapes_of(specs: Sequence[TensorSpec]) -> str:
    return ", ".join(str(spec.shape) for spec in specs)


def check_arrays(name: str, arrays: list[Array], specs: Sequence[TensorSpec]) -> Device:
    """Return the device that holds the arrays, if they match their specs."""
    home = discovery.home(arrays[0], name)
    for array in arrays[1:]:
        if discovery.home(array, name) is not home or not home.same_context(array, arrays[0]):
            raise ValueError(f"the planes of {name} must all be on one device, in one context")
    if len(arrays) != len(specs):
        raise ValueError(f"{name} must have shape {shapes_of(specs)}, not {shapes_of(arrays)}")
    for array, spec in zip(arrays, specs, strict=True):
        if array.dtype != spec.dtype.numpy:
            raise TypeError(f"{name} must have dtype {spec.dtype}, not {array.dtype}")
        if array.shape != spec.shape:
            raise ValueError(f"{name} must have shape {shapes_of(specs)}, not {shapes_of(arrays)}")
    return home


def _check_outs(
    outs: list[Array], specs: Sequence[TensorSpec], sources: list[Array], home: Device
) -> None:
    if (out_home := check_arrays("out", outs, specs)) is not home:
        raise ValueError(f"out must be on {home.name}, where src is, not on {out_home.name}")
    if not home.same_context(outs[0], sources[0]):
        raise ValueError("out must be in the same OpenCL context as src")
    for i, out in enumerate(outs):
        check_writable("out", out)
        for other in (*sources, *outs[:i]):
            if home.overlap(out, other):
                planes = ", or among its planes" * (len(outs) > 1)
                raise ValueError(f"out must not share memory with src{planes}")


def check_writable(name: str, out: Array) -> None:
    if isinstance(out, np.ndarray) and not out.flags.writeable:
        raise ValueError(f"{name} must be writable, but it is read-only")
    if not out.flags.c_contiguous and _overlaps_itself(out):
        raise ValueError(f"{name} must not overlap itself, but its strides are {out.strides}")


def _overlaps_itself(array: Array) -> bool:
    """Return whether two elements share memory, as in a broadcast or a sliding window."""
    span = array.dtype.itemsize
    for step, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if length > 1 and step < span:
            return array.size > 0
        span += step * (length - 1)
    return False
