"""This module reuses a rewritten program for other sizes, so that the passes need not run again.

The rewriting passes see only a program's *outline* and its constants (see `passes.rewritten`). Two
programs that agree in those are rewritten alike, so the first result is a *template* for the
second. Its steps infer their shapes again, and each reshape copies its sizes from the new program.
"""

import dataclasses
import hashlib
import itertools
import math
import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opkernels._core.kernel import Problem
from opkernels._core.param import BaseParam
from opkernels._core.tensor import Shape
from opkernels.net import passes
from opkernels.net.program import Program, Step, Tensor

MAX_TEMPLATES = 4  # for one outline
_PLAIN, _UNIQUE = {type(None), bool, int, float, str, bytes}, map(complex, itertools.count())
# For each size of a shape, these are the places where a program has that size. A place is an index
# into the program's distinct shapes, and an axis.
Origins = Sequence[Sequence[tuple[int, int]]]


class _Template(NamedTuple):
    program: Program
    constants: Sequence[Any]  # those of the program that it was rewritten from
    origins: dict[Tensor, Origins]  # for the tensors whose shapes cannot be inferred


class Templates(list[_Template]):
    """These share an outline. One does not suffice if it has sizes that are equal by chance."""


class Rewriter:
    """A rewriter gives what `passes.rewritten` would, for the programs of one graph."""

    def __init__(self, constants: Iterable[np.ndarray]) -> None:
        self._layers = passes.ParamCache()
        self._weights = {id(owner := _owner(array)): owner for array in constants}
        self._templates = weakref.WeakValueDictionary[Hashable, Templates]()

    def rewritten(self, program: Program) -> Program:
        """Return the rewritten program. Its templates last as long as it does."""
        outline, shapes, constants = self._outline(program)
        templates = self._templates.setdefault(outline, Templates())
        for template in templates.copy():
            new = self._changed_constants(template, constants)
            if new is not None and (filled := _filled(template, program, shapes, new)):
                return dataclasses.replace(filled, templates=templates)
        result = passes.rewritten(program, self._layers)
        made = _Template(result, constants, _origins(result, shapes))
        templates[:] = made, *templates[: MAX_TEMPLATES - 1]
        return dataclasses.replace(result, templates=templates)

    def _outline(self, program: Program) -> tuple[Hashable, list[Shape], list[Tensor]]:
        """Return the outline, and the distinct shapes and the constants in their order of use."""
        items: list[Any] = [*program.inputs, None, *program.outputs]
        numbers: dict[Tensor, int] = {}
        shapes: dict[Shape, int] = {}

        def add(tensors: Iterable[Tensor]) -> None:
            for x in tensors:
                if x in numbers:
                    items.append(numbers[x])
                    continue
                numbers[x] = len(numbers)
                items.extend((x.dtype, shapes.setdefault(x.shape, len(shapes)), x.value is None))

        add(program.inputs.values())
        for layer, param, inputs, outputs in program.steps:
            if param is None:  # Does the reshape keep an axis whole, as its last?
                action: Any = tuple((size,) == outputs[0].shape[-1:] for size in inputs[0].shape)
            else:
                action = self._digest(param, param)
            items += layer, action, len(inputs)
            add(inputs + outputs)
        add(program.outputs.values())
        items += [tuple([size if size < 2 else 2 for size in shape]) for shape in shapes]
        return tuple(items), list(shapes), [x for x in numbers if x.value is not None]

    def _changed_constants(
        self, template: _Template, constants: Sequence[Any]
    ) -> dict[Tensor, Tensor] | None:
        """Return new constants for some of the template's, or None if it does not suit these.

        Integers may change, and floats only along with their number, as a detector's anchors do.
        The passes have not read such values, and have at most made views of them.
        """
        pairs, changed = list(zip(template.constants, constants, strict=True)), set[Tensor]()
        for old, new in pairs:
            if old.value.size != new.value.size:
                changed.add(old)
            elif old is not new and self._digest(old, old.value) != self._digest(new, new.value):
                if old.dtype.is_float:
                    return None
                changed.add(old)
        if not changed:
            return {}
        views: dict[Hashable, dict[Tensor, None]] = {}
        for x in (x for s in template.program.steps for x in s.inputs if x.value is not None):
            views.setdefault(_memory(x), {})[x] = None
        found: dict[Tensor, Any] = {}
        for old, new in pairs:
            own = views.get(_memory(old), ())
            if old in changed and not (own and len(set(_axes(old))) == len(_axes(old))):
                return None
            for x in own:  # Constants that shared their memory must still be equal.
                y = _reordered(new, old, x) if old in changed else x
                first = found.setdefault(x, y)
                if self._digest(first, first.value) != self._digest(y, y.value):
                    return None
        return found

    def _digest(self, holder: object, value: Any) -> bytes:
        """Return a digest of `value`, which is cached in the immutable `holder`."""
        if (digest := vars(holder).get("_digest")) is None:
            text = repr(self._described(value)).encode()
            digest = vars(holder)["_digest"] = hashlib.blake2b(text, digest_size=16).digest()
        return digest

    def _described(self, value: Any) -> Any:
        """Return plain values whose `repr` tells `value` from any that differs."""
        if type(value) in _PLAIN or isinstance(value, str):
            return value
        if isinstance(value, tuple | list):
            return [item if type(item) in _PLAIN else self._described(item) for item in value]
        if isinstance(value, BaseParam):
            fields = value._resized().__getstate__()
            return type(value), self._described(list(fields.items()))
        if not isinstance(value, np.ndarray | np.generic):
            return next(_UNIQUE)  # Anything else differs from all others.
        value = np.asarray(value)
        if id(_owner(value)) in self._weights:  # These never change, and are too large to read.
            return value.dtype.name, value.shape, value.strides, value.ctypes.data
        stored = np.asarray(value[tuple(slice(None if step else 1) for step in value.strides)])
        content = hashlib.blake2b(stored.tobytes()).digest()
        return value.dtype.name, value.shape, stored.shape, content


def _owner(array: np.ndarray) -> np.ndarray:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _axes(x: Any) -> list[tuple[int, int]]:
    """Return the size and the stride of each of a constant's axes, but for those of size 1."""
    return [axis for axis in zip(x.shape, x.value.strides, strict=True) if axis[0] != 1]


def _memory(x: Any) -> Hashable:
    """Return what a constant has in common with its transpositions."""
    return x.value.ctypes.data, x.value.dtype, *sorted(_axes(x))


def _reordered(new: Any, old: Tensor, view: Tensor) -> Tensor:
    """Return the view of `new` that `view` is of `old`."""
    moved = np.squeeze(new.value).transpose(list(map(_axes(old).index, _axes(view))))
    value = np.expand_dims(moved, [axis for axis, size in enumerate(view.shape) if size == 1])
    return Tensor(value.shape, view.dtype, value)


def _origins(program: Program, shapes: Sequence[Shape]) -> dict[Tensor, Origins]:
    """Trace each reshape's sizes to the `shapes` that have the same ones, in any order."""
    by_sizes: dict[Shape, list[int]] = {}
    for i, shape in enumerate(shapes):
        by_sizes.setdefault(_sizes(shape), []).append(i)

    def origins(shape: Shape) -> Origins:
        alike = by_sizes.get(_sizes(shape), ())
        places = [(i, axis) for i in alike for axis in range(len(shapes[i]))]
        return [[(i, axis) for i, axis in places if shapes[i][axis] == size] for size in shape]

    given = (s for s in program.steps if not s.param or s.param._resized() != s.param)
    return {step.output: origins(step.output.shape) for step in given}


def _sizes(shape: Shape) -> Shape:
    return tuple(sorted(size for size in shape if size != 1))


def _filled(
    template: _Template, lowered: Program, shapes: Sequence[Shape], constants: dict[Tensor, Tensor]
) -> Program | None:
    """Return the template with the sizes of `lowered`, or None if it cannot tell them."""
    old = template.program
    new = constants | {x: lowered.inputs[name] for name, x in old.inputs.items()}
    steps = []
    for layer, param, old_inputs, old_outputs in old.steps:
        inputs = tuple([new[x] if x.value is None else new.get(x, x) for x in old_inputs])
        if (origins := template.origins.get(y := old_outputs[0])) is not None:
            if (shape := _traced(y.shape, origins, shapes)) is None:
                return None
            if param is None and math.prod(shape) != math.prod(inputs[0].shape):
                return None
            param, results = param and param._resized(inputs[0].shape, shape), [shape]
        if param is not None:
            problem = Step(layer, param, inputs, ()).problem()
            results = [spec.shape for spec in problem.outputs]
            if constants and not _extras_fit(problem, inputs):
                return None
        for y, shape in zip(old_outputs, results, strict=True):
            new[y] = Tensor(shape, y.dtype)
        steps.append(Step(layer, param, inputs, tuple([new[y] for y in old_outputs])))
    outputs = {name: new[y] for name, y in old.outputs.items()}
    if any(y.shape != lowered.outputs[name].shape for name, y in outputs.items()):
        return None
    return Program(lowered.inputs, outputs, tuple(steps))


def _extras_fit(problem: Problem, inputs: Sequence[Tensor]) -> bool:
    """Return whether keyword inputs, which play no part in the problem, have the right shapes."""
    pairs = zip(inputs[len(problem.sources) :], problem.extras.values(), strict=False)
    return all(x.shape == spec.shape for x, spec in pairs)


def _traced(old: Shape, origins: Origins, shapes: Sequence[Shape]) -> Shape | None:
    """Return the new sizes at the `origins`, or None unless all those of each size agree."""
    found = [
        {1} if size == 1 else {shapes[i][axis] for i, axis in places}
        for size, places in zip(old, origins, strict=True)
    ]
    return tuple(min(sizes) for sizes in found) if all(len(s) == 1 for s in found) else None
