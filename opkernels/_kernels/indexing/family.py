"""This module holds what the indexing families share."""

import functools
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from opkernels._backends.cpu import compiler
from opkernels._core import kernel, layouts
from opkernels._core.device import Device
from opkernels._core.dtypes import ALL_FLOATS, BOOL, INTEGERS, DType
from opkernels._core.kernel import Launch, unpacked
from opkernels._core.param import BaseParam
from opkernels._core.sources import SUFFIXES, Source
from opkernels._core.tensor import TensorSpec
from opkernels._runtime.operator import Input, Operator
from opkernels._runtime.registry import register

WHOLE = (*INTEGERS, BOOL)
ANY = (*ALL_FLOATS, *WHOLE)
GROUP = 256
_C_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}


@dataclass(frozen=True)
class Problem(kernel.Problem):
    operands: tuple[TensorSpec, ...]
    result: TensorSpec

    @property
    def sources(self) -> tuple[TensorSpec, ...]:
        return self.operands

    @property
    def dst(self) -> TensorSpec:
        return self.result

    @property
    def dtype(self) -> DType:
        return self.operands[0].dtype

    @abstractmethod
    def reference(self, *arrays: Any) -> np.ndarray:
        """Compute the result by its definition. Floats may come back as float64."""


@dataclass(frozen=True, repr=False)
class Indexing(kernel.Kernel):
    """This is the base class of the families' kernels. Device code is named after the family."""

    family: str
    device: str
    variant: str
    dtypes: tuple[DType, ...] = ANY

    @property
    def name(self) -> str:
        return f"{self.family}_{self.variant}"

    def source(self, **defines: object) -> Source:
        return Source.of(f"indexing/{self.family}{SUFFIXES[self.device]}", **defines)

    def function(self, factory: str, *constants: object) -> int:
        return compiler.function(f"{__package__}.cpu.{self.family}:{factory}", *constants)

    def integer(self, itemsize: int, unsigned: bool = False) -> str:
        """Spell an integer type for this kernel's device."""
        name = _C_INTEGERS[itemsize]
        if self.device == "opencl":
            return "u" * unsigned + name
        return f"{'un' * unsigned}signed {name}{' long' * (itemsize == 8)}"


class _Reference(Indexing):
    def prepare(self, problem: Problem, param: Any, device: Device) -> Launch:
        @np.errstate(all="ignore")
        def run(src: Any, dst: np.ndarray, workspace: None) -> None:
            dst[...] = problem.reference(*unpacked(src))

        return Launch(lambda *arrays: functools.partial(run, *arrays))


def operator(
    param_type: type[BaseParam],
    kernels: Iterable[Indexing],
    inputs: list[Input],
    layout: layouts.Rule = layouts.as_written,
) -> Operator:
    """Register a family's operator, with its reference added to its kernels."""
    module = param_type.__module__
    reference = _Reference(module.rpartition(".")[2], "reference", "reference", inputs[0].dtypes)
    return register(
        Operator(module, param_type, (*kernels, reference), inputs=inputs, layout=layout)
    )


def on_cpu(launch: Any, workspace: int = 0) -> Launch:
    """Return the launch of a `Parallel` whose buffers are the result, sources and workspace."""
    return Launch(lambda src, dst, scratch: launch.bind(dst, *unpacked(src), scratch), workspace)
