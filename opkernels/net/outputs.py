"""This module matches the `out` of a model's call to the graph's outputs, and checks its arrays."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from opkernels._backends.host import CPU
from opkernels._core.tensor import Array, TensorSpec
from opkernels._runtime import discovery, interop, signature
from opkernels.net.graph import nearest


def outs_by_name(outputs: Sequence[str], out: Any) -> dict[str, Array]:
    """Return the arrays of `out` by name. An output that is left out, or is None, has no entry."""
    if not isinstance(out, Mapping):
        if out is not None and len(outputs) > 1:
            raise TypeError(f"out must be a dict, since the outputs are {', '.join(outputs):.200}")
        out = {outputs[0]: out}
    if unknown := [name for name in out if name not in outputs]:
        raise ValueError(
            f"out names {unknown[0]!r}, which is no output{nearest(unknown[0], outputs)}"
        )
    return {name: array for name, array in out.items() if array is not None}


def check_outs(
    outs: Mapping[str, Array],
    specs: Mapping[str, TensorSpec],
    first: Array,
    inputs: Iterable[Array],
) -> None:
    """Check `outs` as an operator checks its `out`. They must be where the `first` input is."""
    home = CPU if first is None else discovery.home(first, "an input")
    others = {"an input": [x for x in inputs if discovery.home(x, "an input") is home]}
    for name, array in outs.items():
        argument = f"out[{name!r}]" if len(specs) > 1 else "out"
        view = interop.view(array, argument)
        if (found := signature.check_arrays(argument, [view], [specs[name]])) is not home:
            raise ValueError(
                f"{argument} must be on {home.name}, where the first input is, not on {found.name}"
            )
        if not home.same_context(view, first):
            raise ValueError(f"{argument} must be in the same OpenCL context as the first input")
        signature.check_writable(argument, view)
        for what, arrays in others.items():
            if any(home.overlap(view, other) for other in arrays):
                raise ValueError(f"{argument} must not share memory with {what}")
        others[argument] = [view]
    interop.note_written(*outs.values())
