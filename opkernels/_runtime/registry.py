"""This is the registry of operators, which networks, the checker, the tuner and `warm` all read."""

from typing import Any, TypeVar

from opkernels._core.kernel import Kernel, Problem
from opkernels._core.param import BaseParam
from opkernels._runtime.operator import Operator

AnyOperator = TypeVar("AnyOperator", bound=Operator)

OPERATORS: dict[str, Operator] = {}
_OWNERS: dict[type, Operator] = {}


def register(operator: AnyOperator, owns_param: bool = True) -> AnyOperator:
    """Register an operator. If several share a Param type, networks run the one that owns it."""
    OPERATORS[operator.name] = operator
    if owns_param:
        _OWNERS[operator.param_type] = operator
    return operator


def operator_of(param: BaseParam) -> Operator:
    for kind in type(param).__mro__:
        if kind in _OWNERS:
            return _OWNERS[kind]
    raise TypeError(f"param must be the Param of an operator, not {param!r:.60}")


def problem_of(param: BaseParam, shape: Any, dtype: Any) -> Problem:
    """Return the problem for the `shape` and `dtype` that `plan` would take."""
    operator = operator_of(param)
    return operator.problem(param, operator.specs(shape, dtype))


def kernels() -> list[Kernel]:
    """Return the kernels of every operator that has been imported."""
    return list(
        dict.fromkeys(k for operator in list(OPERATORS.values()) for k in operator.kernels())
    )
