"""This module holds what the launchers of the CPU's convolution kernels share."""

import dataclasses
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from opkernels._backends.cpu import compiler
from opkernels._backends.cpu.target import Traits
from opkernels._backends.cpu.threads import Parallel
from opkernels._core import activations
from opkernels._core.kernel import Launch, unpacked
from opkernels._kernels.conv import packing, quant
from opkernels._kernels.conv.cpu import costs
from opkernels._kernels.conv.cpu.abi import LINE, Layer, Repair
from opkernels._kernels.conv.kernel import ConvKernel
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem
from opkernels._kernels.conv.structs import zero_points_and_limits

CHANNEL_PADDING = (
    8 * LINE
)  # Per-channel arrays are padded by this much, which is the widest vector.


class CpuKernel(ConvKernel):
    device = "cpu"
    handicap = costs.HANDICAP

    @abstractmethod
    def cost_features(self, p: Problem, isa: str) -> costs.Features: ...

    def cost(self, problem: Problem, traits: Traits) -> float:
        """Return the cycles on one core, so that the choice does not depend on the thread count."""
        some = problem if problem.batch else dataclasses.replace(problem, batch=1)
        return costs.cycles(self.cost_features(some, traits.isa), traits.isa) + self.handicap

    @property
    def least_cost(self) -> float:
        return self.handicap


class IsaKernel(CpuKernel):
    """An IsaKernel has a register tile that is sized for one instruction set."""

    isa: str

    def unavailable(self, traits: Traits) -> str | None:
        return None if traits.isa == self.isa else f"it is for {self.isa}, not {traits.isa}"


def make_layer(
    p: Problem,
    param: Param,
    isa: str,
    *,
    planar_patch: bool | None,
    planar_acc: bool | None,
    pairs: bool = False,
) -> Layer:
    """Return the `Layer` struct, and compile its `stage` and `write` routines.

    `planar_patch` and `planar_acc` say whether the patch and the accumulator buffer are planar.
    None means that the kernel does not need the corresponding routine.
    """
    stage = write = 0
    if p.prologue:
        factory = "opkernels._kernels.conv.cpu.prologue:stager"
        stage = compiler.function(factory, isa, p.dtype, *p.prologue)
    elif planar_patch is not None:
        layout = _is_channels_last(p, p.src_pixel_stride, planar_patch) and not p.planar_source
        constants = (isa, p.dtype, layout, planar_patch, pairs)
        stage = compiler.function("opkernels._kernels.conv.cpu.stage:stager", *constants)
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
    return Layer(
        batch=p.batch, height=p.y.size, width=p.x.size, out_height=p.y.out, out_width=p.x.out,
        channels_in=p.groups * p.group_in, src_pixel_stride=p.src_pixel_stride,
        out_pixel_stride=p.out_pixel_stride, residual_last=p.residual_last,
        group_in=p.group_in, group_out=p.group_out, taps_y=p.y.taps, taps_x=p.x.taps,
        stride_y=p.y.stride, stride_x=p.x.stride, dilation_y=p.y.dilation, dilation_x=p.x.dilation,
        pad_top=p.y.before, pad_left=p.x.before, stage=stage, write=write,
        **param._pack("cpu epilogue", lambda: _epilogue(p, param)),
    )  # fmt: skip


def reads_channels_last(p: Problem) -> bool:
    return _is_channels_last(p, p.src_pixel_stride, planar=True)


def transposes_output(p: Problem) -> bool:
    """Return whether `write` transposes planar accumulators, and so reads 8 planes at a time."""
    return _is_channels_last(p, p.out_pixel_stride, planar=True)


def _is_channels_last(p: Problem, channels: int, planar: bool) -> bool:
    """Return whether to treat an array as NHWC. One channel fits both, so is never transposed."""
    return not planar if channels == 1 else p.channels_last


def _epilogue(p: Problem, param: Param) -> dict[str, Any]:
    channels, scales = len(param.weight), param.quant

    def with_spare(values: np.ndarray | None, dtype: type) -> np.ndarray:
        result: np.ndarray = np.zeros(channels + CHANNEL_PADDING, dtype)
        with np.errstate(over="ignore"):
            result[:channels] = 0 if values is None else values
        return result

    src_zero, dst_zero, *limits = zero_points_and_limits(p)
    scale = quant.multipliers(scales, channels) if scales else param.slope
    return {
        "bias": with_spare(param.bias, np.int32 if scales else np.float32),
        "scale": with_spare(scale, np.float32),
        "activation": activations.selector(p.activation),
        "quantised": bool(scales),
        "src_zero": src_zero,
        "dst_zero": dst_zero,
        "limits": np.array(limits, np.float32) - dst_zero,
    }


def repair(p: Problem, param: Param, isa: str, planar: bool) -> Repair:
    channels_last = reads_channels_last(p)

    def pack() -> np.ndarray:
        weight = packing.rounded_weight(p, param)
        return np.ascontiguousarray(weight.swapaxes(2, 3) if channels_last else weight, np.float32)

    routine = compiler.function(
        "opkernels._kernels.conv.cpu.repair:repairer", isa, p.dtype, channels_last
    )
    return Repair(routine, param._pack(("plain", p.dtype), pack), planar, p.few_products)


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
