"""This module has integer arithmetic for tiling, and validates integer arguments."""

import operator
from typing import Any


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return -(-a // multiple) * multiple


def even_part(total: int, most: int, unit: int = 1) -> int:
    """Return the size that cuts `total` evenly into the fewest parts of at most about `most`.

    The size is a multiple of `unit`, unless it is the whole of `total`.
    """
    if total <= most // unit * unit:
        return total
    parts = ceil_div(total, max(most // unit, 1) * unit)
    return min(total, ceil_div(ceil_div(total, parts), unit) * unit)


def whole(name: str, value: Any, least: float) -> int:
    """Return `value` as an int of at least `least`, or raise an error that names the argument."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise TypeError(f"{name} must be an integer, not {value!r:.60}")
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number


def wholes(name: str, values: Any, least: float) -> tuple[int, ...]:
    if not is_sequence(values):
        raise TypeError(f"{name} must be a sequence of integers, not {values!r:.60}")
    return tuple(whole(f"each item of {name}", value, least) for value in values)


def pair(name: str, value: Any, least: float) -> tuple[int, int]:
    """Return `value` as two validated integers. A single integer is used for both."""
    items = value if is_sequence(value) else (value, value)
    if len(items) != 2:
        raise ValueError(f"{name} must be an integer or a pair of them, not {value!r:.60}")
    return whole(name, items[0], least), whole(name, items[1], least)


def per_axis(name: str, value: Any, least: float, rank: int) -> tuple[int, ...]:
    """Return `value` as a validated integer for each axis. A single integer is used for all."""
    if rank == 2:
        return pair(name, value, least)
    items = value if is_sequence(value) else (value,) * rank
    if len(items) != rank:
        raise ValueError(
            f"{name} must be an integer or {rank} of them in a tuple, not {value!r:.60}"
        )
    return tuple(whole(name, item, least) for item in items)


def is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list) or getattr(value, "ndim", 0) > 0


def axis_of(axis: int, rank: int) -> int:
    """Validate an axis that may be negative, and return its non-negative index."""
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for src, which has {rank} axes")
    return axis % rank
