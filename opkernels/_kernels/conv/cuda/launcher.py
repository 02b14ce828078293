"""This module is the host's side of conv.cuh and repair.cuh in kernels_cuda/conv."""

import functools
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

from opkernels._backends import scalar_code
from opkernels._backends.cuda.arguments import address, packer
from opkernels._core import activations
from opkernels._core.device import Accelerator
from opkernels._core.dtypes import FLOAT64, FLOATS, UINT8
from opkernels._core.kernel import Launch
from opkernels._core.sources import Source
from opkernels._core.structs import PER_CALL, CType
from opkernels._core.tensor import Array
from opkernels._kernels.conv import packing
from opkernels._kernels.conv.live import LiveParam
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem
from opkernels._kernels.conv.structs import Conv, common_defines

DTYPES = (*FLOATS, UINT8)
Src = Annotated[Array, CType.pointer("const Element")]


class Layer(NamedTuple):
    """A layer holds the arguments that every convolution kernel takes.

    Arrays are aligned to 16 bytes. In the per-channel arrays, each group is padded to whole panels.
    """

    dst: Annotated[Array, CType.pointer("Element")]
    residual: Src  # null if there is no residual
    weights: Annotated[Array, CType.pointer("const void")]
    bias: Annotated[Array, CType.pointer("const Accumulator")]
    factor: Annotated[Array, CType.pointer("const Real")]  # See `packing.bias_and_scale`.
    table: Annotated[Array, CType.pointer("const UInt8")]
    conv: Conv
    is_live: bool


def source(file: str, p: Problem, **defines: object) -> Source:
    """Return a build of a kernel that includes conv.cuh."""
    build = activations.build_of(p.activation)
    epilogue = scalar_code.activation_defines("cuda", build, p.dtype == FLOAT64)
    return Source.of(file, **common_defines(p), **defines, **epilogue)


def layer(p: Problem, param: Param, constants: Sequence[Array]) -> Layer:
    weights, bias, factor, table = constants
    is_live = isinstance(param, LiveParam)
    return Layer(PER_CALL, PER_CALL, weights, bias, factor, table, Conv.of(p), is_live)


def repairable_layer(p: Problem, param: Param, device: Accelerator) -> Layer:
    """Return the layer with the constants that `finish_directly` takes."""

    def upload() -> list[Array]:
        return packing.constants(p, param, device, packing.gemm_layout(p, 1), 1)

    return layer(p, param, param._pack((repairable_layer, p.dtype, device), upload))


def single(launch: Callable[[bytes], None], arguments: Any) -> Launch:
    """Wrap a single kernel launch, whose PER_CALL fields are `src`, `dst` and `residual`."""
    pack = packer(arguments)

    def bind(src: Array, dst: Array, workspace: None, residual: Array = None) -> Callable[[], None]:
        return functools.partial(launch, pack(src.data.ptr, dst.data.ptr, address(residual)))

    return Launch(bind)
