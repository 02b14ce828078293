"""Every operator's `Param` has frozen fields, and owns its cached plans and packed weights."""

import numbers
from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from opkernels._core import footprint
from opkernels._core.cache import BoundedCache
from opkernels._core.entries import entry
from opkernels._core.kernel import Problem
from opkernels._core.maps import LAYOUTS_BY_RANK
from opkernels._core.tensor import Shape

Packed = TypeVar("Packed")
PLANS_KEPT = 64
# Plans and packed weights may take this many bytes, or this many times the largest plan's.
BYTES_KEPT, LARGE_PLANS_KEPT = 64 << 20, 4


class BorrowedWeights(NamedTuple):
    """This wrapper marks weights that their owner never changes, so a Param need not copy them."""

    array: np.ndarray


class Usage:
    """This tallies the memory that a Param's plans have taken since its caches were emptied."""

    def __init__(self) -> None:
        self.bytes = self._largest = 0
        self._blocks: dict[int, int] = {}
        self.pinned = False  # If so, something else points at the packed weights, and they stay.

    def add(self, holder: object) -> None:
        blocks = footprint.blocks(holder)
        self._largest = max(self._largest, sum(blocks.values()))
        self.bytes += sum(size - self._blocks.get(key, 0) for key, size in blocks.items())
        self._blocks.update(blocks)

    def is_over_limit(self) -> bool:
        return not self.pinned and self.bytes > max(BYTES_KEPT, LARGE_PLANS_KEPT * self._largest)


class BaseParam:  # It is no ABC, because those make `isinstance` slow, and passes ask that often.
    _plans: BoundedCache[Any]
    # There are packed weights for each kernel, dtype and device, and for each FFT tile size.
    _packed: dict[Hashable, Any]
    _usage: Usage

    def __init_subclass__(cls) -> None:
        if "__init__" in vars(cls):
            cls.__init__ = entry(cls.__init__)  # type: ignore[method-assign]

    def _freeze(self, **fields: object) -> None:
        for value in fields.values():
            if isinstance(value, np.ndarray):
                value.flags.writeable = False
        vars(self).update(fields)
        self._empty_caches()

    def _empty_caches(self) -> None:
        """Start new caches. A plan that is still in use keeps the old packed weights alive."""
        vars(self).update(_plans=BoundedCache(PLANS_KEPT), _packed={}, _usage=Usage())

    def _keep_plan(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """Make a plan and cache it. If the caches have outgrown their limit, empty them first."""
        if self._usage.is_over_limit():
            self._empty_caches()
        plan = self._plans.fetch(key, make)
        self._usage.add(plan._launch)
        if plan.device.startswith("cuda"):  # Its launches, and graphs of them, hold only addresses.
            self._usage.pinned = True
            self._usage.add(plan._packed)
        return plan

    @abstractmethod
    def _problem(self, *args: Any, **kwargs: Any) -> Problem:
        """Return the problem for the sources, or raise an error that says why there is none.

        It takes a `TensorSpec` for each input that the operator declares, except keyword inputs.
        """

    def _replace(self, **fields: object) -> Self:
        """Return a copy with these fields replaced, without validation, and with empty caches."""
        other = object.__new__(type(self))
        other._freeze(**self.__getstate__() | fields)
        return other

    def _result_shape(self, shapes: Sequence[Shape]) -> Shape | None:
        """Return the shape of the problem's only result, or None to ask the problem itself.

        This is a fast path for operators that networks have many of. The sources' ranks and dtypes
        are known to be right, but not their sizes.
        """
        return None

    def _resized(self, source: Shape = (), result: Shape = ()) -> Self:
        """Return a Param that maps these shapes, if its fields state sizes, or else itself.

        With no shapes, those sizes are blank. A network needs no new template when only they
        change, so its rewriting passes must not read them.
        """
        return self

    def _keeps_images_apart(self, rank: int) -> bool:
        """Return whether each index of the result's first axis needs only that index of the inputs.

        They have this rank and equal first axes. If so, a network may run a batch in pieces.
        """
        return False

    def _pack(self, key: Hashable, make: Callable[[], Packed]) -> Packed:
        packed = self._packed
        return packed[key] if key in packed else packed.setdefault(key, make())

    def __repr__(self) -> str:
        fields = (
            f"{name}=<{v.dtype} {v.shape}>" if isinstance(v, np.ndarray) else f"{name}={v!r}"
            for name, v in self.__getstate__().items()
        )
        return f"Param({', '.join(fields)})"

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a Param is immutable: make a new one to change {name}")

    def __delattr__(self, name: str) -> None:
        self.__setattr__(name, None)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def __setstate__(self, state: dict[str, object]) -> None:
        self._freeze(**state)


class MapsParam(BaseParam):
    """This is the base Param of operators whose source and result are feature maps in `layout`."""

    layout: str

    def _channels_last(self) -> Self:
        layout = LAYOUTS_BY_RANK[len(self.layout) - 2][1]
        return self._pack(layout, lambda: self._replace(layout=layout))


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def real(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r:.60}")
    return float(value)


def fraction(name: str, value: Any) -> float:
    if not 0 <= (number := real(name, value)) <= 1:
        raise ValueError(f"{name} must be from 0 to 1, not {value!r}")
    return number


def _hint(value: Any, choices: tuple[Any, ...]) -> str:
    import difflib

    spelled = {choice.lower(): choice for choice in choices if choice}
    close = difflib.get_close_matches(f"{value!s:.60}".lower(), spelled, 1, 0.8)
    return f"; did you mean {spelled[close[0]]!r}?" if close else ""


def one_of(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    """Return `value` if it is one of `choices`, which are strings or None, or raise an error."""
    if not (value is None or isinstance(value, str)) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name} must be one of {listed}, not {value!r}{_hint(value, choices)}")
    return value
