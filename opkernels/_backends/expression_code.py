"""This module generates CUDA and OpenCL statements for a traced formula (_core/expressions.py).

The statements use the types and macros of kernels_cuda/common/expression.cuh and
kernels_cl/common/expression.clh. In OpenCL they may be vectors.
"""

from collections.abc import Sequence

import numpy as np

from opkernels._core.expressions import BOOL, COMPARISONS, DOUBLE, FLOAT, INT, LONG, Value, in_order

_TYPES = {BOOL: "Tests", INT: "Ints", FLOAT: "Floats", LONG: "Index", DOUBLE: "double"}
_SIGNS = COMPARISONS | {
    "add": "+", "subtract": "-", "multiply": "*", "divide": "/", "right_shift": ">>",
    "bitwise_and": "&", "bitwise_or": "|",
}  # fmt: skip
_CONVERSIONS = {INT: "TO_INTS", FLOAT: "TO_FLOATS", LONG: "(Index)", DOUBLE: "(double)"}


def statements(results: Sequence[Value], names: Sequence[str]) -> str:
    """Return one line that computes the results, and then uses each in the macro of `names`.

    A name is a format string such as "out[2] = {}". An input becomes a macro call: the node's name
    in capitals, with its setting and then its operands. The kernel defines that macro.
    """
    spelled: dict[int, str] = {}
    lines: list[str] = []
    for value in in_order(results):
        text = _expression(value, [spelled[id(x)] for x in value.operands])
        if value.op != "constant":
            lines.append(f"const {_TYPES[value.dtype]} v{len(lines)} = {text};")
            text = f"v{len(lines) - 1}"
        spelled[id(value)] = text
    lines += [name.format(spelled[id(x)]) + ";" for name, x in zip(names, results, strict=True)]
    return " ".join(lines)


def _expression(value: Value, x: list[str]) -> str:
    op, kind = value.op, _TYPES[value.dtype]
    if op == "constant":
        return f"({kind})({_literal(value)})"
    if op == "dot":
        weights, offset = value.setting
        return " + ".join([str(offset), *(f"{w} * {y}" for w, y in zip(weights, x, strict=True))])
    if op == "multiply" and value.dtype.kind == "f":
        return f"PRODUCT({x[0]}, {x[1]})"
    if op in _SIGNS:
        return f"{x[0]} {_SIGNS[op]} {x[1]}"
    if op == "negative":
        return f"-{x[0]}"
    if op == "where":
        return f"{x[0]} ? {x[1]} : {x[2]}"
    if op == "astype":
        return f"{_CONVERSIONS[value.dtype]}({x[0]})"
    if op == "view":
        return f"AS_{kind.upper()}({x[0]})"
    if op == "absolute" and value.dtype == INT:
        return f"MAXIMUM({x[0]}, -{x[0]})"
    return f"{op.upper()}({', '.join([*map(str, value.setting or ()), *x])})"


def _literal(value: Value) -> str:
    if value.dtype.kind != "f":
        return f"{value.setting:d}"
    if not np.isfinite(value.setting):
        return f"AS_FLOAT({np.float32(value.setting).view(np.int32)})"
    return repr(value.setting) + "f" * (value.dtype == FLOAT)
