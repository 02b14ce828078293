"""This module generates CUDA and OpenCL code for scalar functions.

Each language has a table that maps the primitives to its syntax. The helpers that are not built
into the language are defined in kernels_cuda/common/math.cuh and kernels_cl/common/math.clh.
"""

import functools

import numpy as np

from opkernels._core import activations, chains
from opkernels._core.activations import Activation
from opkernels._core.chains import Chain

_SHARED = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "negate": "-{}",
    "if_less": "{} < {} ? {} : {}",
}
_LIBRARY = ("exp", "log", "log1p", "sqrt", "tanh")
_SPELLINGS = {
    "cuda": _SHARED
    | {name: name + "f({})" for name in _LIBRARY}
    | {
        "bits": "__uint_as_float({})",
        "abs": "fabsf({})",
        "fma": "fmaf({}, {}, {})",
        "maximum": "maximum({}, {})",
        "minimum": "minimum({}, {})",
    },
    "opencl": _SHARED
    | {name: name + "({})" for name in _LIBRARY}
    | {
        "bits": "as_float({})",
        "abs": "fabs({})",
        "fma": "{} * {} + {}",
        "maximum": "MAXIMUM_OF({}, {})",
        "minimum": "MINIMUM_OF({}, {})",
    },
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


def activation_defines(kind: str, build: tuple[Activation, ...]) -> dict[str, object]:
    """Return the macros that let an epilogue apply any of the activations in `build`."""
    choices = tuple(map(activations.chain_of, build))
    # A constant operand rules out the fast approximations, since it may be a divisor of any size.
    fast = all(op.value is None for chain in choices for op in chain)
    return {"ACTIVATIONS": len(build), "ACTIVATION_CASES": cases(kind, choices, fast)}


def _statements(chain: Chain, spellings: dict[str, str]) -> str:
    statements: list[str] = []

    def backend(primitive: str, *operands: float | str) -> str:
        if primitive == "constant":
            with np.errstate(over="ignore"):
                bits = np.float32(operands[0]).view(np.uint32)
            return backend("bits", f"{bits:#x}u")
        name = f"t{len(statements)}"
        statements.append(f"const Real {name} = {spellings[primitive].format(*operands)};")
        return name

    result = chains.emit(chain, backend, "x", "y")
    return " ".join([*statements, f"x = {result};"])
