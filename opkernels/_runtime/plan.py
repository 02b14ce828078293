"""A plan is a prepared kernel that can be called on the user's arrays.

A call takes the device's fast path if it can, and the general path otherwise:

    interop.view  ->  the device's fast path, for contiguous arrays already on the device
                  ->  or else Signature.check, and staging.run
"""

import functools
from collections.abc import Sequence
from typing import Any, Self

from opkernels._backends.host import CPU, Host
from opkernels._core.device import Device, FastPath, no_fast_path
from opkernels._core.entries import entry
from opkernels._core.kernel import Kernel, Launch, Problem, packed
from opkernels._core.maps import to_channels_first, to_channels_last
from opkernels._core.param import BaseParam
from opkernels._core.tensor import Array, Shape, dense_strides
from opkernels._runtime import interop, staging
from opkernels._runtime.signature import Signature, shapes_of
from opkernels._runtime.tensor_call import TensorCall


class Plan:
    """A plan is an operator compiled for one shape, dtype and device.

    Get one from the operator's `plan`. Call it as `plan(src, out=None)`, with any further inputs of
    `op` as keywords.
    """

    kernel: str
    """This is the name of the kernel that the plan runs."""
    device: str
    """This is the name of the device that the plan runs on."""
    out_shape: Any
    """This is the result's shape, a tuple of shapes for several, or None if it needs planes."""
    workspace: int
    """A call borrows this many bytes of scratch memory."""
    _compiles = True  # A subclass that only hands its calls on to other plans needs no kernel.

    def __init__(
        self, problem: Problem, kernel: Kernel, param: BaseParam | None, device: Device
    ) -> None:
        self._signature = signature = Signature.of(problem)
        self._memory = CPU if isinstance(device, Host) else device  # Operands are staged here.
        self._launch: Launch | None = None
        if self._compiles and any(spec.nbytes for spec in signature.outputs or signature.planes):
            with device.selected(), device.compiling_together():
                self._launch = kernel.prepare(problem, param, device)
        # Keep the packed weights alive, since a launch may hold only their addresses.
        self._packed = param and param._packed

        self.kernel, self.device = kernel.name, device.name
        shapes = [spec.shape for spec in signature.outputs]
        self.out_shape = packed(shapes) if shapes else None
        self.workspace = self._launch.workspace if self._launch else 0

        self._absent, self._channels_last = (None,) * len(signature.extras), False
        self._tensor_layouts = [(shape, dense_strides(shape)) for shape in shapes]
        self._fast_path: FastPath = no_fast_path
        if self._launch and len(signature.sources) == len(signature.outputs) == 1:
            self._fast_path = device.fast_path(
                self._launch, signature.sources[0], signature.outputs[0]
            )

    def __repr__(self) -> str:
        sources = self._signature.sources
        shapes = f"{sources[0].dtype} {shapes_of(sources)} -> {self.out_shape}"
        return f"<Plan {self.kernel} on {self.device}: {shapes}>"

    def __reduce__(self) -> Any:
        raise TypeError("a plan belongs to its process: send its Param, and plan again there")

    @entry
    def __call__(self, src: Array, *, out: Array = None, **extras: Array) -> Array:
        if not extras:
            return self._run(src, out, *self._absent)
        given = [extras.pop(name, None) for name in self._signature.extras]
        if extras:
            raise TypeError(f"this plan takes no argument named {', '.join(extras)}")
        return self._run(src, out, *given)

    def _run(self, src: Array, out: Array, *extras: Array) -> Array:
        """Run a call. `extras` has an array for each keyword input, or None if it is absent."""
        fast_path, is_bare = self._fast_path, out is None
        for extra in extras:
            if extra is not None:
                fast_path, is_bare = no_fast_path, False
        if (result := fast_path(src, out, extras)) is not None:
            return result
        on_tensor = is_bare and interop.is_tensor(src) and self._on_tensor
        if on_tensor and (result := on_tensor(src)) is not None:
            return result

        sources, outs = as_list(src), [] if out is None else as_list(out)
        like, made = sources[0], []
        with interop.current_stream(*sources, *outs, *extras):
            sources = [self._view(array, "src") for array in sources]
            if not outs and interop.any_foreign(like):  # A foreign source gets foreign results.
                made = [
                    interop.empty(*layout, spec.dtype, like)
                    for layout, spec in zip(
                        self._tensor_layouts, self._signature.outputs, strict=True
                    )
                ]
            interop.note_written(*outs)
            results = [self._view(array, "out") for array in outs or made]
            if not results or fast_path(packed(sources), packed(results), extras) is None:
                views = list(map(self._view, extras, self._signature.extras))
                call = self._signature.check(sources, results, views)
                results = staging.run(self._launch, self._memory, self._signature, call)
            if out is not None:
                return out
            return packed([interop.export_like(array, like) for array in made] or results)

    @functools.cached_property
    def _on_tensor(self) -> TensorCall | None:
        if len(sources := self._signature.sources) > 1:
            return None
        order = to_channels_last(len(sources[0].shape)) if self._channels_last else None
        return self._tensor_call([order, order])

    def _tensor_call(self, orders: Sequence[Shape | None]) -> TensorCall | None:
        launch, device, signature = self._launch, self._memory, self._signature
        if launch and device.name == self.device and TensorCall.suits(launch, device, signature):
            return TensorCall(launch, device, signature, orders)
        return None

    def _view(self, array: Array, name: str) -> Array:
        """Return a NumPy, CuPy or PyOpenCL view of an array, in the problem's axis order."""
        view = interop.view(array, name)
        if not self._channels_last or not hasattr(view, "shape"):  # `check` rejects non-arrays.
            return view
        if name != "src" and view.shape != (shape := self._tensor_layouts[0][0]):
            raise ValueError(f"{name} must have shape {shape}, not {view.shape}")
        return view.transpose(to_channels_last(view.ndim))

    def _for_channels_last(self) -> Self:
        """Return a copy of this NHWC plan for tensors with NCHW axes and NHWC memory."""

        def as_nchw(sizes: Shape) -> Shape:
            return tuple(sizes[axis] for axis in to_channels_first(len(sizes)))

        twin = object.__new__(type(self))
        layouts = [(as_nchw(shape), as_nchw(strides)) for shape, strides in self._tensor_layouts]
        vars(twin).update(vars(self), _channels_last=True, _tensor_layouts=layouts)
        vars(twin).pop("_on_tensor", None)
        return twin


def as_list(arrays: Array) -> list[Array]:
    """Return a tuple or list of arrays as a list, and wrap anything else in a one-item list."""
    if isinstance(arrays, tuple | list) and arrays and any(getattr(a, "ndim", 0) for a in arrays):
        return list(arrays)
    return [arrays]
