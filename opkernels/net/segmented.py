"""This module runs a graph that `lowering/segments.py` has cut, with a model for each segment.

Tensors stay on the device between segments. Only counts and settings come to the host.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from opkernels import transpose
from opkernels._backends.host import CPU, Host
from opkernels._core import dtypes
from opkernels._core.device import Device
from opkernels._core.dtypes import FLOAT32, INT64
from opkernels._core.errors import ModelError, UnsupportedError
from opkernels._core.tensor import Array, TensorSpec, dense_strides
from opkernels._kernels.indexing import compact
from opkernels._runtime import discovery, interop
from opkernels._runtime.arrays import move, to_host
from opkernels.net import branches
from opkernels.net.execution.profile import Memory, Profile
from opkernels.net.graph import Graph, Node
from opkernels.net.inputs import by_name, check, example_arrays
from opkernels.net.lowering import lowered, segments, support
from opkernels.net.lowering.indexing import out_of_range
from opkernels.net.lowering.segments import Cut
from opkernels.net.outputs import check_outs, outs_by_name

_WEIGHTED_OPS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
# A visitor gets each segment's model and inputs before the segment runs.
_Visitor = Callable[..., object]


class Segmented:
    """This has a `Model`'s methods. `compile` makes the model of a segment in a dtype."""

    def __init__(
        self,
        graph: Graph,
        cut: Cut,
        device: Device,
        dtype: str,
        limit: int | None,
        compile: Callable[[Graph, str], Any],
    ) -> None:
        self._graph, self._cut, self._models = graph, cut, dict[Hashable, Any]()
        self._compile, self.waits = compile, len(cut.segments) > 1
        self._memory, self._dtype = CPU if isinstance(device, Host) else device, dtype
        self._limit, self._settings = limit, support.settings_of(graph)
        self._allows_float64 = device.kind == "reference"

    def __call__(self, *inputs: Any, out: Any = None) -> Array | dict[str, Array]:
        given, outs = by_name(self._graph, inputs), outs_by_name(self._graph.outputs, out)
        run = self._run_in_turn if self.waits else self._run_whole
        results = run(given, outs)
        return results if len(results) > 1 else results[self._graph.outputs[0]]

    def _run_whole(self, given: dict[str, Array], outs: dict[str, Array]) -> dict[str, Array]:
        """Run a single segment. Its indices are checked, except in a CUDA graph."""
        results = _results(self._model(0, self._cut.segments[0], {}), given, outs)
        for name, nodes in self._cut.bounds.items():
            with interop.current_stream(bounds := results.pop(name)):
                if discovery.home(view := interop.view(bounds, name), name).can_wait():
                    _check_indices(view, nodes)
        return results

    def _run_in_turn(self, given: dict[str, Array], outs: dict[str, Array]) -> dict[str, Array]:
        with interop.current_stream(*given.values(), *outs.values()):
            if not self._memory.can_wait():
                raise UnsupportedError(
                    f"{self._graph.name} has sizes that depend on the data, so it waits for the"
                    " device and cannot be captured in a CUDA graph; `outputs=` can leave out the"
                    " layers that need them"
                )
            arrays = {name: interop.view(array, name) for name, array in given.items()}
            tensors = self._walk(arrays, lambda *_: None, checks=True)
            data = [name for name in given if name not in self._settings]
            floats = (own for x in data if (own := dtypes.of(arrays[x].dtype)).is_float)
            dtype = next(floats, None)
            results = {name: _cast(tensors[name], dtype) for name in self._graph.outputs}
            specs = {name: TensorSpec.of(result) for name, result in results.items()}
            check_outs(outs, specs, arrays[data[0]], arrays.values())
            return {
                name: _delivered(result, outs.get(name), given[data[0]], arrays[data[0]])
                for name, result in results.items()
            }

    def memory(self, *inputs: Any) -> Memory:
        return _total(self._each(inputs, lambda model, *given: model.memory(*given)))

    def profile(self, *inputs: Any) -> Profile:
        parts = self._each(inputs, lambda model, *given: model.profile(*given))
        rows, seconds = tuple(row for p in parts for row in p.rows), sum(p.seconds for p in parts)
        return Profile(rows, seconds, _total([part.memory for part in parts]))

    def tune(self, *inputs: Any, file: Any = None) -> dict[str, str]:
        parts = self._each(inputs, lambda model, *given: model.tune(*given, file=file))
        return {layer: kernel for part in parts for layer, kernel in part.items()}

    def _each(self, inputs: Sequence[Any], measure: _Visitor) -> list[Any]:
        """Measure each segment on the sizes that it meets. A shape stands for random data."""
        if not self.waits:
            return [measure(self._model(0, self._cut.segments[0], {}), *inputs)]
        arrays, found = example_arrays(self._graph, inputs, self._settings, random=True), []
        self._walk(arrays, lambda *both: found.append(measure(*both)), checks=False)
        return found

    def _walk(self, arrays: Mapping[str, Array], visit: _Visitor, checks: bool) -> dict[str, Array]:
        """Run the segments in turn, and return all their inputs and outputs."""
        needs: list[Memory] = []

        def run(key: Hashable, part: Graph, given: dict[str, Array]) -> dict[str, Array]:
            visit(model := self._model(key, part, given), given)
            if self._limit is not None:
                needs.append(model.memory(given))
                if (needed := _total(needs).total) > self._limit:
                    raise UnsupportedError(
                        f"memory_limit is {self._limit} bytes, and this data needs {needed}"
                    )
            return _results(model, given, {})

        tensors = _Tensors(self._graph, self._cut, run)
        tensors.update(self._entered(arrays))
        for number, segment in enumerate(self._cut.segments):
            if segment.outputs:  # It has none if its successor's sizes are the model's own inputs.
                tensors.add(number, segment)
            for name in self._cut.bounds.keys() & segment.outputs if checks else ():
                _check_indices(tensors[name], self._cut.bounds[name])
        return tensors

    def _entered(self, arrays: Mapping[str, Array]) -> Iterator[tuple[str, Array]]:
        like = None
        for name, array in arrays.items():
            home, is_setting = discovery.home(array, name), name in self._settings
            check(name, array, self._graph.inputs[name], is_setting or self._allows_float64)
            if not is_setting:
                array = move(array, home, self._memory, like)
                like = array if like is None else like
            yield name, array

    def _model(self, key: Hashable, part: Graph, given: Mapping[str, Array]) -> Any:
        """A part after the first is small if it has no weights, and then it keeps to float32."""
        if key not in self._models:
            has_weights = any(node.op in _WEIGHTED_OPS for node in branches.flattened(part.nodes))
            widens = key != 0 and not has_weights and dtypes.of(self._dtype).itemsize == 2
            part = segments.with_dtypes(part, given)
            self._models.setdefault(key, self._compile(part, FLOAT32 if widens else self._dtype))
        return self._models[key]


class _Tensors(dict[str, Array]):
    """These are the tensors of one call. Those that the host makes are made when first needed."""

    def __init__(self, graph: Graph, cut: Cut, run: Callable[..., dict[str, Array]]) -> None:
        self._graph, self._cut, self._run = graph, cut, run

    def add(self, key: Hashable, part: Graph) -> None:
        self.update(self._run(key, part, {name: self[name] for name in part.inputs}))

    def __missing__(self, name: str) -> Array:
        if name in self._cut.values:
            self[name] = to_host(self[self._cut.values[name]])
        elif name in self._cut.items:
            counted = self[self._cut.items[name]]
            self[name] = compact.items(counted, discovery.home(counted, name))
        elif node := self._cut.choices.get(name):
            condition = to_host(self[node.inputs[0]])
            self.add(
                (node.outputs, condition.tobytes()), segments.branch(self._graph, node, condition)
            )
        else:
            return self._graph.constants[name]
        return self[name]


def of(
    graph: Graph,
    device: Device,
    dtype: str,
    limit: int | None,
    compile: Callable[[Graph, str], Any],
) -> Segmented | None:
    """Return what runs the graph, or None if it needs no cutting."""
    cut = segments.cut(graph, support.settings_of(graph))
    return cut and Segmented(graph, cut, device, dtype, limit, compile)


def shapes(
    graph: Graph, operands: Mapping[str, TensorSpec], settings: Mapping[str, np.ndarray]
) -> dict[str, tuple[Any, ...]]:
    """Return the tensors' shapes. A size is None if it differs between empty and full lists."""
    cut = segments.cut(graph, settings)
    lists = cut.items if cut else {}

    def probe(fullness: int) -> dict[str, TensorSpec]:
        specs = dict(operands)
        for number, part in enumerate(cut.segments if cut else [graph]):
            for name in lists.keys() & part.inputs.keys():
                specs[name] = TensorSpec((fullness * (specs[lists[name]].shape[0] - 1),), INT64)
            if not all(name in specs or name in settings for name in part.inputs):
                break
            given = {name: specs[name] for name in part.inputs if name not in settings}
            known = dataclasses.replace(part, constants={**part.constants, **settings})
            try:
                specs |= {name: x.spec for name, x in lowered(known, given).tensors.items()}
            except ModelError:
                if not number:
                    raise
                break
        return specs

    empty = probe(0)
    full = probe(1) if lists else empty
    names = (*graph.constants, *graph.inputs, *(y for node in graph.nodes for y in node.outputs))
    pairs = {n: (empty[n].shape, full[n].shape) for n in names if n and n in empty and n in full}
    return {
        name: tuple(a if a == b else None for a, b in zip(*pair, strict=True))
        for name, pair in pairs.items()
        if len(pair[0]) == len(pair[1])
    }


def _results(model: Any, given: dict[str, Array], outs: dict[str, Array]) -> dict[str, Array]:
    results = model(given, out=outs)
    return results if isinstance(results, dict) else {model.graph.outputs[0]: results}


def _check_indices(bounds: Array, nodes: Sequence[Node]) -> None:
    for least, greatest, size, number in to_host(bounds).T.tolist():
        if least < -size or greatest >= size:
            reason = out_of_range(least if least < -size else greatest, size)
            raise ValueError(
                f"{nodes[number].op} {nodes[number].name} cannot take its data: {reason}"
            )


def _total(parts: Sequence[Memory]) -> Memory:
    """Each segment keeps an arena of its own."""
    tensors, scratch, live = zip(*parts, strict=True)
    return Memory(sum(tensors), sum(scratch), max(live))


@functools.cache
def _conversion(rank: int, dtype: str) -> transpose.Param:
    return transpose.Param(list(range(rank)), dtype=dtype)


def _cast(array: Array, dtype: str | None) -> Array:
    if dtype in (None, own := dtypes.of(array.dtype)) or not own.is_float:
        return array
    return transpose.op(
        array, _conversion(array.ndim, dtype), "reference" if "float64" in (dtype, own) else None
    )


def _delivered(result: Array, out: Array, first: Array, view: Array) -> Array:
    """Return a result in `out`, or else as the kind of array that the `first` input is."""
    home = discovery.home(view, "an input")
    result = move(result, discovery.home(result, "a result"), home, view)
    if out is None and not interop.any_foreign(first):
        return result
    shape, dtype = result.shape, dtypes.of(result.dtype)
    target = interop.empty(shape, dense_strides(shape), dtype, first) if out is None else out
    with home.selected():
        home.copy(result, interop.view(target, "out"))
    return interop.export_like(target, first) if out is None else out
