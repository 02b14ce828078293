"""This pass turns slices and concatenations along the last axis into views, which cost nothing.

A slice gets a place inside its source, and the inputs of a concatenation get places inside its
output. Kernels then read and write them there, with a pixel stride. Where one cannot, a copy stays.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from opkernels import concat, transpose
from opkernels import slice as slicing
from opkernels.net.program import Place, Program, Step, Tensor


def place_views(program: Program, alignment: int) -> Program:
    """Return the program with its views in `places`. `alignment` is the device's, in bytes."""
    if {concat.Param, slicing.Param}.isdisjoint([type(step.param) for step in program.steps]):
        return program
    steps = [_as_reshape(step) for step in program.steps]
    placer = _Placer(steps, alignment)
    steps = [new for step in steps for new in placer.rewritten(step)]
    placed = dataclasses.replace(program, places={x: placer.locate(x) for x in placer.parents})
    steps = [new for step in steps for new in _with_equal_strides(step, placed)]
    return dataclasses.replace(placed, steps=tuple(steps))


class _Placer:
    def __init__(self, steps: Sequence[Step], alignment: int) -> None:
        self._alignment = alignment
        self._producers = {y: step for step in steps for y in step.outputs}
        self._readers: dict[Tensor, list[tuple[Step, int]]] = collections.defaultdict(list)
        for step in steps:
            for i, x in enumerate(step.inputs):
                self._readers[x].append((step, i))
        self.parents: dict[Tensor, Place] = {}  # A parent may have a parent of its own.

    def locate(self, x: Tensor) -> Place:
        """Return the place of `x` in the outermost tensor that holds it, which may be `x`."""
        whole, offset = x, 0
        while parent := self.parents.get(whole):
            whole, offset = parent.whole, offset + parent.offset
        if whole is not x:
            self.parents[x] = Place(whole, offset)
        return Place(whole, offset)

    def rewritten(self, step: Step) -> list[Step]:
        x, y = step.inputs[0], step.outputs[0]
        if not (y.shape and y.spec.nbytes):
            return [step]
        if _keeps_pixels(step) and x.value is None:
            self.parents[y] = Place(x, 0)
        elif isinstance(step.param, concat.Param) and (step.param.axis + 1) % len(y.shape) == 0:
            return self._concat(step)
        elif isinstance(step.param, slicing.Param) and (start := _first_channel(step)) is not None:
            return [] if self._view(y, x, start) else [step]
        return [step]

    def _view(self, y: Tensor, x: Tensor, start: int) -> bool:
        """Place `y` in `x` if that is possible, and return whether it was."""
        if x.value is None and self._aligned(x, start, x.shape[-1]) and self._can_be_read(y):
            self.parents[y] = Place(x, start)
        return y in self.parents

    def _concat(self, step: Step) -> list[Step]:
        y, runs = step.output, list(self._runs(step.inputs))
        if len(runs) == 1 and self._view(y, *runs[0][0]):
            return []
        starts = list(itertools.accumulate((_width(parts) for _, parts in runs), initial=0))
        if not self._aligned(y, *starts):
            return [step]
        copied = []
        for ((whole, _), parts), start in zip(runs, starts, strict=False):
            if _width(parts) == whole.shape[-1] and self._can_move(whole):
                self.parents[whole] = Place(y, start)
            else:
                at = itertools.accumulate((x.shape[-1] for x in parts), initial=start)
                copied += list(zip(parts, at, strict=False))
        if len(copied) == len(step.inputs):
            return [step]
        copies = [_copy(step.layer, x, Tensor(x.shape, x.dtype)) for x, _ in copied]
        for copy, (_, start) in zip(copies, copied, strict=True):
            self.parents[copy.output] = Place(y, start)
        return copies

    def _runs(self, parts: Sequence[Tensor]) -> Iterator[tuple[Place, list[Tensor]]]:
        """Group the parts that already lie side by side, as DenseNet's earlier features do."""
        first, run = self.locate(parts[0]), [parts[0]]
        end = first.offset + parts[0].shape[-1]
        for x in parts[1:]:
            if (place := self.locate(x)) != (first.whole, end):
                yield first, run
                first, run = place, []
            run.append(x)
            end = place.offset + x.shape[-1]
        yield first, run

    def _aligned(self, x: Tensor, *sizes: int) -> bool:
        return all(size * x.dtype.itemsize % self._alignment == 0 for size in sizes)

    def _can_move(self, x: Tensor) -> bool:
        step = self._producers.get(x)
        if x in self.parents or not (step and step.param and x.spec.nbytes):
            return False
        return step.problem().takes_pixel_stride and self._can_be_read(x)

    def _can_be_read(self, x: Tensor) -> bool:
        """Return whether all that read `x` as a source take a pixel stride."""
        pending = [x]
        while pending:
            for step, i in self._readers[pending.pop()]:
                if _keeps_pixels(step):
                    pending.append(step.output)
                elif step.param is None:
                    return False
                elif isinstance(step.param, concat.Param) or i >= len(step.sources):
                    continue
                elif not step.problem().takes_source_stride(i):
                    return False
        return True


def _as_reshape(step: Step) -> Step:
    """Return a concatenation of one tensor, which DenseNet's blocks start with, as a reshape."""
    is_identity = isinstance(step.param, concat.Param) and len(step.inputs) == 1
    return step._replace(param=None) if is_identity and step.inputs[0].value is None else step


def _keeps_pixels(step: Step) -> bool:
    """Return whether the step is a reshape that leaves the last axis as it is."""
    return step.param is None and step.inputs[0].shape[-1:] == step.output.shape[-1:]


def _first_channel(step: Step) -> int | None:
    """Return where a slice starts, if it takes a run of the last axis and all of the others."""
    shape = step.inputs[0].shape
    index = (*step.param.index, *[(None,)] * len(shape))
    *others, kept = (range(n)[slice(*part)] for n, part in zip(shape, index, strict=False))
    is_run = others == list(map(range, shape[:-1])) and kept.step == 1
    return kept.start if is_run and step.output.shape == (*shape[:-1], len(kept)) else None


def _with_equal_strides(step: Step, program: Program) -> Iterator[Step]:
    """Yield the step, between copies if a keyword input's pixel stride is not its result's."""
    y, extras = step.outputs[0], step.extras if step.param else ()
    if all(program.pixel_stride(x) == program.pixel_stride(y) for x in extras):
        yield step
        return
    dense = {x: Tensor(x.shape, x.dtype) for x in (*extras, y) if program.pixel_stride(x)}
    yield from (_copy(step.layer, x, dense[x]) for x in extras if x in dense)
    inputs = *step.sources, *(dense.get(x, x) for x in extras)
    yield step._replace(inputs=inputs, outputs=(dense.get(y, y),))
    if y in dense:
        yield _copy(step.layer, dense[y], y)


def _width(parts: Sequence[Tensor]) -> int:
    return sum(x.shape[-1] for x in parts)


def _copy(layer: str, x: Tensor, y: Tensor) -> Step:
    return Step(layer, transpose.Param(list(range(len(x.shape)))), (x,), (y,))
