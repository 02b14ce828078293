"""The kernel for each step: the usual choice, unless a hint or a limit on memory says otherwise."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from opkernels._core.device import Device
from opkernels._core.errors import UnsupportedError
from opkernels._core.kernel import Kernel, Launch, choose
from opkernels._core.param import one_of
from opkernels.conv2d import choice
from opkernels.net.graph import Graph, nearest
from opkernels.net.program import Step

FRUGAL = ("gemm", "direct")  # they need the least scratch memory


def methods_by_layer(method: Any, graph: Graph) -> dict[str, str]:
    """A layer may go by its own name or by its output's."""
    convolutions = [node for node in graph.nodes if node.op in ("Conv", "Gemm", "MatMul")]
    layers = {name: node.name for node in convolutions for name in (node.outputs[0], node.name)}
    given = method if isinstance(method, Mapping) else dict.fromkeys(layers, method)
    for value in given.values() if isinstance(method, Mapping) else [method]:
        one_of("method", value, (None, *choice.METHODS))
    if unknown := [name for name in given if name not in layers]:
        raise ValueError(
            f"method names {unknown[0]!r}, which is no convolution{nearest(unknown[0], layers)}"
        )
    return {layers[name]: value for name, value in given.items() if value}


def prepared(
    step: Step, problem: Any, device: Device, method: str | None, room: float
) -> tuple[Kernel, Launch]:
    """The first choice whose workspace fits in `room` bytes, or else the one with the least."""
    param, tried, packed = step.param, [], set(step.param._packed)
    while True:
        traits = device.traits
        try:
            for kernel in _choices(step, problem, device, method):
                launch = kernel.prepare(problem, param, device)
                if launch.workspace <= room:
                    return kernel, launch
                tried.append((launch.workspace, kernel))
                for key in set(param._packed) - packed:  # no launch that is kept points at these
                    del param._packed[key]
            kernel = min(tried, key=lambda item: item[0])[1]
            return kernel, kernel.prepare(problem, param, device)
        except UnsupportedError as error:
            if device.traits == traits:
                raise UnsupportedError(f"{step.layer}: {error}") from None
        # The build showed a limit of the device, which the choice now knows.


def _choices(step: Step, problem: Any, device: Device, method: str | None) -> Iterator[Kernel]:
    if step.operator is not choice.OPERATOR:
        yield step.operator.choose(problem, device)
        return
    for name in (*filter(None, [method]), None, *FRUGAL):
        if name is None:
            yield choice.OPERATOR.choose(problem, device)
            continue
        with contextlib.suppress(UnsupportedError):
            yield choose(choice.kernels(name), problem, device.kind, device.traits)
