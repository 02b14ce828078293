"""This module matches the arguments of a model's call to the graph's inputs."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from opkernels._core import dtypes
from opkernels._core.dtypes import ALL_FLOATS, FLOATS
from opkernels._core.integers import wholes
from opkernels._core.tensor import Array
from opkernels._runtime import interop
from opkernels._runtime.arrays import to_host
from opkernels.net.graph import Graph, Input, nearest
from opkernels.net.lowering import default_inputs


def by_name(graph: Graph, given: Sequence[Any]) -> dict[str, Any]:
    """Return the arguments by name, in the graph's order.

    Inputs that are unread or were pruned may be given too, by name or in their places.
    """
    if len(given) == 1 and isinstance(given[0], Mapping):
        named = _named(graph, given[0])
        if missing := [name for name in graph.inputs if name not in named]:
            raise ValueError(
                f"the inputs must include {', '.join(missing)}, not only {list(given[0])}"
            )
        for name in named.keys() & graph.assumed.keys() - graph.inputs.keys():
            _check_assumed(name, named[name], graph.assumed[name])
        known = {*graph.inputs, *graph.defaults, *graph.signature, *graph.assumed}
        if unknown := [name for name in named if name not in known]:
            raise ValueError(
                f"the model has no input {unknown[0]!r}{nearest(unknown[0], known)}; it takes"
                f" {', '.join(graph.inputs)}, and `inputs=` at load makes any tensor an input"
            )
        return {name: named[name] for name in graph.inputs}
    if len(given) != len(graph.inputs):
        if len(given) == len(graph.signature) and set(graph.inputs) <= set(graph.signature):
            return by_name(graph, [dict(zip(graph.signature, given, strict=True))])
        names = ", ".join(graph.inputs)
        raise TypeError(f"the model takes {len(graph.inputs)} inputs ({names}), not {len(given)}")
    return dict(zip(graph.inputs, given, strict=True))


def _check_assumed(name: str, given: Any, assumed: Any) -> None:
    values = to_host(given) if np.ndim(given) and hasattr(given, "dtype") else given
    if not np.array_equal(np.asarray(values, np.asarray(assumed).dtype), assumed):
        raise ValueError(
            f"the model was read with {name} fixed at {assumed!s:.60}; unless it chooses a branch,"
            " `inputs=` at load makes it an input"
        )


def fed_defaults(graph: Graph, given: Sequence[Any]) -> tuple[str, ...]:
    """Return the names of the constants that the arguments replace."""
    if not (graph.defaults and len(given) == 1 and isinstance(given[0], Mapping)):
        return ()
    names = _named(graph, given[0])
    return tuple(sorted(n for n in names if n in graph.defaults and n in graph.constants))


def _named(graph: Graph, given: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return the arguments under the graph's names. TensorFlow's NAME:0 means NAME."""
    own = {*graph.inputs, *graph.signature}
    return {
        name if name in own or name in graph.defaults else str(name).removesuffix(":0"): x
        for name, x in given.items()
    }


def example_arrays(
    graph: Graph, given: Sequence[Any], settings: Collection[str], random: bool = False
) -> dict[str, Array]:
    """Return the inputs by name, with each shape replaced by an array.

    The array is a broadcast zero that takes no memory or, with `random`, holds random floats.
    """
    if not given:
        if (usual := default_inputs(graph)) is None:
            declared = ", ".join(f"{name} {value.shape}" for name, value in graph.inputs.items())
            raise ValueError(f"the graph leaves sizes free, in {declared}: give the shapes")
        given = [operand.shape for operand in usual.values()]
    arrays, rng = by_name(graph, given), np.random.default_rng(0)
    for name, value in arrays.items():
        if hasattr(value, "dtype"):
            arrays[name] = interop.view(value, name)
            continue
        if name in settings:
            raise ValueError(f"{name} holds weights or sizes, so give an array for it, not a shape")
        shape, declared = wholes(f"the shape of {name}", value, 0), graph.inputs[name].dtype
        arrays[name] = np.broadcast_to(
            np.zeros((), np.float32 if "float" in declared else declared), shape
        )
        if random and "float" in declared:
            arrays[name] = np.asarray(rng.standard_normal(shape, np.float32))
    return arrays


def check(name: str, array: Array, declared: Input, allow_float64: bool) -> None:
    floats = ALL_FLOATS if allow_float64 else FLOATS
    allowed = floats if "float" in declared.dtype else (declared.dtype,)
    if dtypes.of(array.dtype) not in allowed:
        raise TypeError(f"{name} must have dtype {' or '.join(allowed)}, not {array.dtype}")
    if not declared.admits(array.shape):
        raise ValueError(
            f"{name} must have shape {declared.shape}, not {array.shape}; net.load's inputs= gives"
            " an input another shape"
        )


def image_input(graph: Graph) -> tuple[str, str, dict[str, Any]]:
    """Return the name, the layout and the sizes of the graph's single image input.

    The sizes are keyed by "N", "C", "H" and "W", and None is a free size.
    """
    shapes = {
        name: given.shape or (None,) * 4 * (given.shape is None)
        for name, given in graph.inputs.items()
    }
    if [len(shape) for shape in shapes.values()] != [4]:
        given = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise ValueError(f"{graph.name} must take one batch of images, not {given}")
    ((name, shape),) = shapes.items()
    guess = "NHWC" if shape[3] in (1, 3, 4) and shape[1] not in (1, 3, 4) else "NCHW"
    layout = graph.preprocessing.get("layout", guess)
    return name, layout, dict(zip(layout, shape, strict=True))
