"""This module holds what the launchers of the CPU's convolution kernels share."""

import dataclasses
from abc import abstractmethod
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from opkernels._backends.cpu import compiler
from opkernels._backends.cpu.abi import ByteConstants, byte_table
from opkernels._backends.cpu.target import Traits
from opkernels._backends.cpu.threads import Parallel
from opkernels._backends.host import CPU, Cpu
from opkernels._core import activations
from opkernels._core.dtypes import FLOAT32, FLOAT64, DType
from opkernels._core.geometry import BORDERS
from opkernels._core.kernel import Launch, unpacked
from opkernels._core.quantised import Arithmetic
from opkernels._kernels.conv import packing, quant
from opkernels._kernels.conv.cpu import costs
from opkernels._kernels.conv.cpu.abi import LINE, Depth, Layer, Repair
from opkernels._kernels.conv.kernel import ConvKernel
from opkernels._kernels.conv.layout import PADDING, Layout
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem

CHANNEL_PADDING = 8 * LINE  # Per-channel arrays are padded by the widest vector.

_NO_EPILOGUE: dict[str, Any] = {
    **dict.fromkeys(["bias", "scale", "activation", "quantised", "src_zero", "table"], 0),
    **dict.fromkeys(["rounding", "addition"], ByteConstants(None, 0)),
}


class CpuKernel(ConvKernel):
    device = "cpu"
    handicap, takes_pooling, rounds_source = costs.HANDICAP, True, True
    takes_volumes = takes_borders = folds_volumes = True

    def prepare(self, problem: Problem, param: Param, device: Cpu) -> Launch:
        return self._prepare(self.as_run(problem), param, device)

    @abstractmethod
    def _prepare(self, problem: Problem, param: Param, device: Cpu) -> Launch: ...

    @abstractmethod
    def cost_features(self, p: Problem, traits: Traits) -> costs.Features: ...

    def cost(self, problem: Problem, traits: Traits) -> float:
        """Return the cycles on one core, so that the choice does not depend on the thread count."""
        some = problem if problem.batch else dataclasses.replace(problem, batch=1)
        return costs.cycles(self.cost_features(self.as_run(some), traits), traits) + self.handicap

    @property
    def least_cost(self) -> float:
        return self.handicap


class IsaKernel(CpuKernel):
    """An IsaKernel has a register tile that is sized for one instruction set."""

    isa: str

    def unavailable(self, traits: Traits) -> str | None:
        return None if traits.isa == self.isa else f"it is for {self.isa}, not {traits.isa}"


class MatrixUnitKernel(CpuKernel):
    def unavailable(self, traits: Traits) -> str | None:
        return traits.lacks_matrix_unit


def weights(p: Problem, param: Param, key: Hashable, layout: Callable[[], Layout]) -> np.ndarray:
    return param._pack((key, p.dtype), lambda: param._constant(CPU, "weight", layout(), p))


def make_layer(
    p: Problem,
    param: Param | None,
    isa: str,
    *,
    planar_patch: bool | None,
    planar_acc: bool | None,
    patch_dtype: DType = FLOAT32,
) -> Layer:
    """Return the `Layer` struct, and compile its `stage` and `write` routines.

    `planar_patch` and `planar_acc` say whether the patch and the accumulator buffer are planar.
    None means that the kernel does not need the corresponding routine. With no `param`, there is no
    epilogue.
    """
    stage = write = 0
    if planar_patch is not None and p.prologue:
        factory = "opkernels._kernels.conv.cpu.prologue:stager"
        stage = compiler.function(factory, isa, p.dtype, p.prologue, patch_dtype)
    elif planar_patch is not None and p.dtype == FLOAT64:
        factory = "opkernels._kernels.conv.cpu.float64_stage:stager"
        stage = compiler.function(factory, p.channels_last, planar_patch)
    elif planar_patch is not None:
        constants = (
            isa,
            p.src_dtype,
            p.dtype,
            stages_pixels(p, planar_patch),
            planar_patch,
            patch_dtype,
        )
        general = "planar_stager" if planar_patch and p.border == "zeros" else "stager"
        factory = "stage:stager" if p.is_plain else f"general_stage:{general}"
        stage = compiler.function(f"opkernels._kernels.conv.cpu.{factory}", *constants)
    if planar_acc is not None:
        layout = _is_channels_last(p, p.out_pixel_stride, planar_acc)
        write = compiler.function(
            "opkernels._kernels.conv.cpu.write:writer",
            isa,
            p.dtype,
            activations.build_of(p.activation),
            layout,
            planar_acc,
        )
    epilogue = param._pack("cpu epilogue", lambda: _epilogue(p, param)) if param else _NO_EPILOGUE
    if param and patch_dtype.itemsize == 1:
        bias = param._pack(("bias", patch_dtype), lambda: _bias_for_bytes(p, param, patch_dtype))
        epilogue = epilogue | {"bias": bias}
    z = p.folded or p.z
    planes = z.size * p.y.size * p.x.size, z.out * p.y.out * p.x.out
    depth = Depth(*z[:5], z.out, p.group_in // z.taps if p.folded else p.group_in, *planes)
    return Layer(
        border=BORDERS.index(p.border), z=depth, batch=p.planes,
        height=p.y.size, width=p.x.size, out_height=p.y.out, out_width=p.x.out,
        channels_in=p.groups * p.group_in, src_pixel_stride=p.src_pixel_stride,
        out_pixel_stride=p.out_pixel_stride, residual_last=p.residual_last,
        group_in=p.group_in, group_out=p.group_out, taps_y=p.y.taps, taps_x=p.x.taps,
        stride_y=p.y.stride, stride_x=p.x.stride, dilation_y=p.y.dilation, dilation_x=p.x.dilation,
        pad_top=p.y.before, pad_left=p.x.before, stage=stage, write=write, **epilogue,
    )  # fmt: skip


def stages_pixels(p: Problem, planar: bool) -> bool:
    """Return whether `stage` reads the source as NHWC, for a patch that is `planar` or not."""
    return _is_channels_last(p, p.src_pixel_stride, planar) and not p.planar_source


def reads_channels_last(p: Problem) -> bool:
    return _is_channels_last(p, p.src_pixel_stride, planar=True)


def transposes_output(p: Problem) -> bool:
    """Return whether `write` transposes planar accumulators, and so reads 8 planes at a time."""
    return _is_channels_last(p, p.out_pixel_stride, planar=True)


def _is_channels_last(p: Problem, channels: int, planar: bool) -> bool:
    """Return whether to treat an array as NHWC. One channel fits both, so is never transposed."""
    return not planar if channels == 1 else p.channels_last


@np.errstate(over="ignore")
def with_spare(values: np.ndarray, dtype: type) -> np.ndarray:
    """Return a value for each output channel, with room for a vector that runs past the last."""
    return np.concatenate([values.astype(dtype), np.zeros(CHANNEL_PADDING, dtype)])


def _bias_for_bytes(p: Problem, param: Param, patch_dtype: DType) -> np.ndarray:
    """Return the bias of a kernel that multiplies bytes without subtracting their zero point.

    The zero point's share of each sum moves into the bias, modulo 2³². So the kernel must multiply
    the padding too.
    """
    sums = packing.rounded_weight(p, param).sum((2, 3), np.int64).ravel()
    zero = p.src_zero + patch_dtype.limits.min
    return with_spare((0 if param.bias is None else param.bias) - zero * sums, np.int32)


def _epilogue(p: Problem, param: Param) -> dict[str, Any]:
    channels, scales = len(param.weight), param.quant
    rounding, table, residual = p.requantisation or quant.Requantisation()
    scale = quant.multipliers(scales, channels) if scales else param.slope
    rows = np.pad(np.arange(channels), (0, CHANNEL_PADDING), constant_values=PADDING)
    layout = Layout.of_panels(rows[None], np.arange(1), np.int32 if scales else np.float32)
    return {
        "bias": np.zeros(len(rows), layout.dtype)
        if param.bias is None
        else param._constant(CPU, "bias", layout, p),
        "scale": with_spare(np.broadcast_to(0 if scale is None else scale, channels), np.float32),
        "activation": activations.selector(p.activation),
        "quantised": bool(scales),
        "src_zero": p.src_zero,
        "rounding": ByteConstants.of(Arithmetic(rounding=rounding)),
        "table": byte_table(table),
        "addition": ByteConstants.of(residual or Arithmetic()),
    }


def repair(p: Problem, param: Param, isa: str, planar: bool) -> Repair:
    channels_last = reads_channels_last(p)

    layout = packing.gemm_layout if channels_last else packing.plain_layout
    routine = compiler.function(
        "opkernels._kernels.conv.cpu.repair:repairer", isa, p.dtype, channels_last
    )
    plain = weights(p, param, layout, lambda: layout(p, 1))
    return Repair(routine, plain, planar, p.few_products)


def launch(kernel: int, arguments: Any, tasks: int, threads: int) -> Launch:
    """Return the launch of `tasks` tasks. Each thread has `arguments.share` floats of workspace."""
    products = 0
    if at := getattr(arguments, "layer", None):
        outputs = at.batch * at.out_height * at.out_width * at.out_pixel_stride
        products = outputs * at.group_in * at.taps_y * at.taps_x
    parallel = Parallel(kernel, arguments, tasks, threads, products)

    def bind(src: Any, dst: np.ndarray, workspace: Any, residual: Any = None) -> Callable[[], None]:
        x, *operands = unpacked(src)
        return parallel.bind(x, dst, workspace, residual, *operands)

    return Launch(bind, workspace=4 * arguments.share * parallel.threads)
