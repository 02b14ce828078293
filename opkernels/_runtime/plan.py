"""A plan: a prepared kernel, and the care of the arrays that go in and out of it.

`src` and `out` may each be a tuple of planes. Inside, both are lists of arrays.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opkernels._backends.host import CPU, Host
from opkernels._core.device import Array, Device, Shape, TensorSpec
from opkernels._core.kernel import Kernel, Launch, Problem
from opkernels._core.param import BaseParam
from opkernels._runtime import discovery, interop
from opkernels._runtime.arrays import move


class Plan:
    """An operator made ready for one shape, dtype and device. Get one from the operator's `plan`.

    Call it as `plan(src, out=None)`, with any further operands of `op` as keywords.
    """

    kernel: str
    """The name of the kernel that runs."""
    device: str
    """The name of the device that it runs on."""
    out_shape: Shape | None
    """The shape of the result, or None if only planes can hold it."""
    workspace: int
    """The bytes of scratch memory that a call borrows."""

    def __init__(
        self, problem: Problem, kernel: Kernel, param: BaseParam | None, device: Device
    ) -> None:
        self._src, self._extras = problem.sources, problem.extras
        self._absent = (None,) * len(self._extras)
        self._dst, self._dst_planes = problem.dst, problem.dst_planes
        self._memory = CPU if isinstance(device, Host) else device  # where its arrays live
        self._launch: Launch | None = None
        if (self._dst or self._dst_planes[0]).nbytes:
            with device.selected():
                self._launch = self._prepare(problem, kernel, param, device)
        self._packed = param and param._packed  # a launch may know its weights by address alone
        self.kernel, self.device = kernel.name, device.name
        self.out_shape = self._dst.shape if self._dst else None
        self.workspace = self._launch.workspace if self._launch else 0
        self._fast_path = None
        if self._launch and self._dst and len(self._src) == 1:
            self._fast_path = device.fast_path(self._launch, self._src[0], self._dst)

    def _prepare(self, problem: Any, kernel: Kernel, param: Any, device: Device) -> Launch:
        return kernel.prepare(problem, param, device)

    def __repr__(self) -> str:
        shapes = f"{self._src[0].dtype} {_shapes(self._src)} -> {self.out_shape}"
        return f"<Plan {self.kernel} on {self.device}: {shapes}>"

    def __reduce__(self) -> Any:
        raise TypeError("a plan belongs to its process: send its Param, and plan again there")

    def __call__(self, src: Array, *, out: Array = None, **extras: Array) -> Array:
        if not extras:
            return self._apply(src, out, *self._absent)
        operands = [extras.pop(name, None) for name in self._extras]
        if extras:
            raise TypeError(f"this plan takes no argument named {', '.join(extras)}")
        return self._apply(src, out, *operands)

    def _apply(self, src: Array, out: Array, *operands: Array) -> Array:
        usual = self._fast_path
        for operand in operands:
            if operand is not None:
                usual = None
        if usual and (result := usual(src, out, operands)) is not None:
            return result
        sources, outs = as_list(src), [] if out is None else as_list(out)
        if interop.among(*sources, *outs, *operands):
            result = self._call_with_foreign(sources, outs, list(operands))
        else:
            result = self._call(sources, outs, list(operands))
        return result if out is None else out

    def _call_with_foreign(
        self, sources: list[Array], outs: list[Array], operands: list[Array]
    ) -> Array:
        with interop.current_stream(*sources, *outs, *operands):
            views = [interop.view(array, "src") for array in sources]
            made = None
            if not outs and self._dst and interop.among(sources[0]):
                made = interop.empty(self._dst.shape, self._dst.dtype, like=sources[0])
            targets = [interop.view(array, "out") for array in (outs if made is None else [made])]
            interop.note_written(*outs)
            result = self._apply(
                _one_or_all(views),
                _one_or_all(targets) if targets else None,
                *map(interop.view, operands, self._extras),
            )
            return result if made is None else interop.handed_over(made, sources[0])

    def _call(self, sources: list[Array], outs: list[Array], operands: list[Array]) -> Array:
        """Check the arrays, and carry them to the device and back where they live elsewhere."""
        home, device = _check("src", sources, self._src), self._memory
        wanted = self._check_outs(outs, sources, home)
        homes: list[Device | None] = [None] * len(operands)
        for i, (name, operand) in enumerate(self._extras.items()):
            if operands[i] is not None:
                homes[i] = _check(name, [operands[i]], [operand])
        if home is CPU and device.shares_host_memory:
            return self._call_in_host_memory(sources, outs, wanted, operands, homes)
        local = sources
        if home is not device:
            local = [move(array, home, device) for array in sources]
        operands = [
            h and move(a, h, device, local[0]) for a, h in zip(operands, homes, strict=True)
        ]
        with device.selected():
            results = self._run(local, outs if home is device else [], wanted, operands)
        if home is not device:
            results = [move(result, device, home, sources[0]) for result in results]
        for out, result in zip(outs, results, strict=False):
            if result is not out:
                with home.selected():
                    home.copy(result, out)
        return results[0]

    def _call_in_host_memory(
        self,
        sources: list[Array],
        outs: list[Array],
        wanted: Sequence[TensorSpec],
        operands: list[Array],
        homes: list[Device | None],
    ) -> Array:
        """Lend the host's arrays to a device that can reach them."""
        device, hosts = self._memory, outs or [CPU.empty(*operand[:2]) for operand in wanted]
        local = [device.share(array, written=False) for array in sources]
        for i, (array, home) in enumerate(zip(operands, homes, strict=True)):
            if home is CPU and not any(CPU.overlap(array, other) for other in (*sources, *hosts)):
                operands[i] = device.share(array, written=False)
            elif home:
                operands[i] = move(array, home, device, local[0])
        results = [device.share(host, written=True) for host in hosts]
        try:
            self._run(local, results, wanted, operands)
        except BaseException:
            device.end_sharing((), ())
            raise
        device.end_sharing(results, hosts)
        return hosts[0]

    def _run(
        self,
        sources: list[Array],
        outs: list[Array],
        wanted: Sequence[TensorSpec],
        operands: list[Array],
    ) -> list[Array]:
        """Launch, with stand-ins for the arrays that the kernel cannot take as they are."""
        device, like = self._memory, sources[0]
        new = device.empty if outs else device.result
        results = [
            outs[i] if outs and device.suits(outs[i], operand) else new(*operand[:2], like)
            for i, operand in enumerate(wanted)
        ]
        if self._launch is None:
            return results
        sources = [
            array if device.suits(array, operand) else device.dense_copy(array, like)
            for array, operand in zip(sources, self._src, strict=True)
        ]
        for i, operand in enumerate(self._extras.values()):
            if (array := operands[i]) is not None and (
                not device.suits(array, operand) or (outs and device.overlap(array, results[0]))
            ):
                operands[i] = device.dense_copy(array, like)
        workspace = device.workspace(self.workspace, like) if self.workspace else None
        self._launch.bind(_one_or_all(sources), _one_or_all(results), workspace, *operands)()
        device.submit(like)
        return results

    def _check_outs(
        self, outs: list[Array], sources: list[Array], home: Device
    ) -> Sequence[TensorSpec]:
        """The form that the result takes."""
        whole = self._dst and (len(outs) < 2 or not self._dst_planes)
        wanted = (self._dst,) if self._dst and whole else self._dst_planes
        if not outs:
            if not whole:
                raise ValueError(f"an odd size needs planes as out, of shapes {_shapes(wanted)}")
            return wanted
        out_home = _check("out", outs, wanted)
        if out_home is not home:
            raise ValueError(f"out must be on {home.name}, where src is, not on {out_home.name}")
        if not home.reaches(outs[0], sources[0]):
            raise ValueError("out must be in the same OpenCL context as src")
        for i, out in enumerate(outs):
            if isinstance(out, np.ndarray) and not out.flags.writeable:
                raise ValueError("out must be writable, but it is read-only")
            if not out.flags.c_contiguous and _overlaps_itself(out):
                raise ValueError(f"out must not overlap itself, but its strides are {out.strides}")
            for other in (*sources, *outs[:i]):
                if home.overlap(out, other):
                    planes = ", or among its planes" * (len(outs) > 1)
                    raise ValueError(f"out must not share memory with src{planes}")
        return wanted


def as_list(arrays: Array) -> list[Array]:
    """The planes in a tuple or list of arrays; anything else stands for itself."""
    if isinstance(arrays, tuple | list) and arrays and any(getattr(a, "ndim", 0) for a in arrays):
        return list(arrays)
    return [arrays]


def _overlaps_itself(array: Array) -> bool:
    """As a broadcast or a sliding window does."""
    span = array.dtype.itemsize
    for step, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if length > 1 and step < span:
            return array.size > 0
        span += step * (length - 1)
    return False


def _one_or_all(arrays: list[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def _shapes(operands: Sequence[TensorSpec]) -> str:
    return ", ".join(str(operand.shape) for operand in operands)


def _check(name: str, arrays: list[Array], expected: Sequence[TensorSpec]) -> Device:
    """The device that holds `arrays`, if they are as expected."""
    home = discovery.home(arrays[0], name)
    for array in arrays[1:]:
        if discovery.home(array, name) is not home or not home.reaches(array, arrays[0]):
            raise ValueError(f"the planes of {name} must all be on one device, in one context")
    if len(arrays) != len(expected):
        raise ValueError(f"{name} must have shape {_shapes(expected)}, not {_shapes(arrays)}")
    for array, (shape, dtype, _) in zip(arrays, expected, strict=True):
        if array.dtype != dtype:
            raise TypeError(f"{name} must have dtype {dtype}, not {array.dtype}")
        if array.shape != shape:
            raise ValueError(f"{name} must have shape {_shapes(expected)}, not {_shapes(arrays)}")
    return home
