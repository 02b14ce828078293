"""Launch kernels_cuda/ops/interleave.cu, which makes pictures channels-last."""

from typing import Annotated, Any, NamedTuple

from opkernels._core.device import Accelerator
from opkernels._core.dtypes import FLOATS, UINT8
from opkernels._core.kernel import Kernel, Launch
from opkernels._core.quantised import Arithmetic
from opkernels._core.sources import Source
from opkernels._core.structs import PER_CALL, CType, Index
from opkernels._core.tensor import Array
from opkernels._kernels.strided.copies import Problem
from opkernels._kernels.strided.cuda_transpose import as_batched_transpose

THREADS, RUN, MAX_PLANES = 256, 4, 4


class Arguments(NamedTuple):
    dst: Annotated[Array, CType.pointer("Dst")]
    src: Annotated[Array, CType.pointer("const Src")]
    items: Index
    runs: Index  # in a plane
    arithmetic: Arithmetic


class Interleave(Kernel):
    family, device, name, dtypes = "strided", "cuda", "strided_interleave", FLOATS

    @property
    def needs(self) -> dict[str, Any]:
        return {"picture": True}

    def refusal(self, problem: Problem, traits: Any) -> str | None:
        p = problem
        quantises = p.byte_op and p.byte_op.function == "quantise"
        if not (quantises or (p.kind == "chains" and p.dst.dtype in FLOATS)):
            return "it only copies or quantises"
        if not (batch := as_batched_transpose(p)):
            return "it only transposes"
        (images, pixels, planes), (dst, src), _ = batch
        is_dense = (dst.steps[1:], src.steps[1:]) == ((planes, 1), (1, pixels))
        is_dense &= images == 1 or dst.steps[0] == src.steps[0] == pixels * planes
        if planes > MAX_PLANES or pixels % RUN or not is_dense:
            return f"it takes up to {MAX_PLANES} dense planes, of a multiple of {RUN} pixels"
        return None

    def cost(self, problem: Problem, traits: Any) -> float:
        return -2  # This ranks it ahead of the other strided kernels.

    def sources(self, problem: Problem) -> tuple[Source]:
        src, dst = problem.sources[0].dtype, UINT8 if problem.byte_op else problem.dst.dtype
        return (Source.of("ops/interleave.cu", SRC=src, DST=dst, PLANES=_sizes(problem)[2]),)

    def prepare(self, problem: Problem, param: Any, device: Accelerator) -> Launch:
        images, pixels, _ = _sizes(problem)
        constants = problem.byte_op.arithmetic if problem.byte_op else Arithmetic()
        arguments = Arguments(PER_CALL, PER_CALL, images * pixels // RUN, pixels // RUN, constants)
        bind = device.binder(self.sources(problem)[0], arguments.items, THREADS, arguments)
        return Launch(lambda src, dst, workspace: bind(dst, src))


def _sizes(p: Problem) -> tuple[int, ...]:
    batch = as_batched_transpose(p)
    assert batch
    return batch.sizes


KERNELS = (Interleave(),)
