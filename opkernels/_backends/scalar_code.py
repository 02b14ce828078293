"""This module generates CUDA and OpenCL code for scalar functions.

Each language has a table that maps the primitives to its syntax. The helpers that are not built
into the language are defined in kernels_cuda/common/math.cuh and kernels_cl/common/math.clh.
"""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from opkernels._backends import float64_formulas
from opkernels._core import activations, chains, ufuncs
from opkernels._core.activations import Activation
from opkernels._core.chains import Chain
from opkernels._core.dtypes import FLOAT32, INT64, UINT64, DType
from opkernels._core.scalars import Scalar

_SHARED = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "negate": "-{}",
    "if_less": "{} < {} ? {} : {}",
    "if_equal": "{} == {} ? {} : {}",
}
_LIBRARY = ("exp", "log", "log1p", "sqrt", "tanh", "rint", "atan")
_SPELLINGS = {
    "cuda": _SHARED
    | {name: name + "f({})" for name in _LIBRARY}
    | {
        "bits": "__uint_as_float({})",
        "abs": "fabsf({})",
        "pow": "powf({}, {})",
        "fmod": "fmodf({}, {})",
        "fma": "fmaf({}, {}, {})",
        "maximum": "maximum({}, {})",
        "minimum": "minimum({}, {})",
    },
    "opencl": _SHARED
    | {name: name + "({})" for name in (*_LIBRARY, "sin", "cos")}
    | {
        "bits": "as_float({})",
        "abs": "fabs({})",
        "pow": "pow({}, {})",
        "fmod": "fmod({}, {})",
        "fma": "{} * {} + {}",
        "maximum": "MAXIMUM_OF({}, {})",
        "minimum": "MINIMUM_OF({}, {})",
    },
}
# A primitive that a language lacks is computed in float64. CUDA's own sine would use local memory.
_DOUBLES = _SHARED | {"convert": "{}", "abs": "fabs({})", "fma": "{} * {} + {}"}
_ALL_DOUBLES = (
    _DOUBLES
    | {name: name + "({})" for name in (*_LIBRARY, "erf", "erfc")}
    | {"maximum": "{1} > {0} || {1} != {1} ? {1} : {0}"}
    | {"minimum": "{1} < {0} || {1} != {1} ? {1} : {0}"}
)
DOMAIN_TYPES = {
    "cuda": {FLOAT32: "float", INT64: "long long", UINT64: "unsigned long long"},
    "opencl": {FLOAT32: "float", INT64: "long", UINT64: "ulong"},
}
_REINTERPRET = {  # These take a `Number` to unsigned integers, and back.
    "cuda": ("(unsigned long long){}", "Number({})"),
    "opencl": ("VECTOR(as_ulong)({})", "VECTOR(JOIN(as_, DOMAIN))({})"),
}
# An epilogue's input is already off by a few ulps, so these approximations lose nothing there.
_FAST_SPELLINGS = {
    "cuda": {"exp": "fast_exp({})", "divide": "{} * fast_reciprocal({})"},
    # PoCL's tanh never quite reaches 1.
    "opencl": {"tanh": "fabs({0}) > 10.0f ? sign({0}) : tanh({0})"},
}


@functools.lru_cache(256)
def cases(kind: str, choices: tuple[Chain, ...], fast: bool = False) -> str:
    """Return `CASE(number, statements)` for each chain, in the language of a kind of device.

    The device code defines the macro `CASE`. The statements take `x` and `y`, which are of type
    `Real`, and leave the result in `x`.
    """
    spellings = _SPELLINGS[kind] | (_FAST_SPELLINGS[kind] if fast else {})
    return " ".join(f"CASE({i}, {_statements(c, spellings)})" for i, c in enumerate(choices))


def activation_defines(
    kind: str, build: tuple[Activation, ...], in_float64: bool = False
) -> dict[str, object]:
    """Return the macros that let an epilogue apply any of the activations in `build`."""
    choices = tuple(map(activations.chain_of, build))
    if in_float64:
        each = (f"CASE({i}, {_statements(c, _ALL_DOUBLES, True)})" for i, c in enumerate(choices))
        return {"ACTIVATIONS": len(build), "ACTIVATION_CASES": " ".join(each)}
    # A constant operand rules out the fast approximations, since it may be a divisor of any size.
    fast = all(op.value is None for chain in choices for op in chain)
    return {"ACTIVATIONS": len(build), "ACTIVATION_CASES": cases(kind, choices, fast)}


@functools.lru_cache(8)
def ufunc_cases(kind: str, domain: DType) -> str:
    """Return `CASE(number, statements)` for each ufunc of a domain.

    The statements take `x`, `y` and `z`, which are of type `Number`, and leave the result in `x`.
    """
    spellings = _SPELLINGS[kind] | ({} if domain.is_float else _integer_spellings(kind))
    found = []
    for number, formula in ufuncs.formulas(domain).items():
        backend = _Backend([], "Number", spellings)
        found.append(f"CASE({number}, {backend.code(ufuncs.emit(formula, backend, *'xyz'))})")
    return " ".join(found)


def _integer_spellings(kind: str) -> dict[str, str]:
    """Return the primitives on 64-bit integers. They wrap around, as only unsigned ones do in C."""
    bits, back = _REINTERPRET[kind]
    operators = {"add": "+", "subtract": "-", "multiply": "*"}
    return {name: back.format(f"{bits} {sign} {bits}") for name, sign in operators.items()} | {
        "negate": back.format(f"-{bits}"),
        "integer": "(Number)({})",
        "and": "{} & {}",
        "or": "{} | {}",
        "xor": "{} ^ {}",
    }


def prologue_defines(kind: str, prologue: Any) -> dict[str, object]:
    """Return the macros that describe a convolution's `Prologue`, which may be None."""
    if prologue is None:
        return {"PROLOGUE": False}
    return {
        "PROLOGUE": True,
        "SCALE": prologue.dtype,
        "PER_IMAGE": prologue.per_image,
        "SHIFTED": prologue.shifted,
        "PROLOGUE_CASES": cases(kind, (activations.chain_of(prologue.activation),), fast=True),
    }


def _statements(chain: Chain, spellings: dict[str, str], in_float64: bool = False) -> str:
    backend = _Backend([], "Real", spellings)
    return backend.code(chains.emit(chain, backend, "x", "y", in_float64))


@dataclass
class _Backend:
    """This backend appends a statement for each primitive, and returns the name that it defines."""

    statements: list[str]
    type_name: str
    spellings: dict[str, str]

    def __call__(self, primitive: str, *operands: Any) -> str:
        if primitive == "constant":
            return self._constant(*operands)
        if primitive not in self.spellings:
            wide = _Backend(self.statements, "double", _DOUBLES)
            given = (Scalar(wide, wide("convert", x)) for x in operands)
            return self._define(float64_formulas.FORMULAS[primitive](*given).value)
        return self._define(self.spellings[primitive].format(*operands))

    def code(self, result: str) -> str:
        return " ".join([*self.statements, f"x = {result};"])

    @np.errstate(over="ignore")
    def _constant(self, value: float) -> str:
        if "integer" in self.spellings:
            return self("integer", int(value))
        if "bits" in self.spellings:
            return self("bits", f"{np.float32(value).view(np.uint32):#x}u")
        return self._define(repr(value).replace("inf", "1.0 / 0.0").replace("nan", "0.0 / 0.0"))

    def _define(self, expression: str) -> str:
        name = f"t{len(self.statements)}"
        self.statements.append(f"const {self.type_name} {name} = {expression};")
        return name
