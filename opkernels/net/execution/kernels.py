"""Choose each step's kernel: the default, unless a method hint or memory limit overrides it."""

from collections.abc import Iterator, Mapping
from typing import Any

from opkernels._core.device import Device
from opkernels._core.errors import UnsupportedError
from opkernels._core.kernel import Kernel
from opkernels._core.param import one_of
from opkernels.conv2d import choice
from opkernels.net import branches
from opkernels.net.execution import shortlist
from opkernels.net.execution.sharing import Prepared, prepared
from opkernels.net.graph import Graph, nearest
from opkernels.net.program import Step

LOW_MEMORY_METHODS = ("gemm", "direct")  # These need the least scratch memory.


def methods_by_layer(method: Any, graph: Graph) -> dict[str, str]:
    """Return the method hints by layer. A hint may name the layer or the layer's output."""
    nodes = branches.flattened(graph.nodes)
    convolutions = [node for node in nodes if node.op in ("Conv", "Gemm", "MatMul")]
    layers = {name: node.name for node in convolutions for name in (node.outputs[0], node.name)}
    given = method if isinstance(method, Mapping) else dict.fromkeys(layers, method)
    for value in given.values() if isinstance(method, Mapping) else [method]:
        one_of("method", value, (None, *choice.METHODS))
    if unknown := [name for name in given if name not in layers]:
        raise ValueError(
            f"method names {unknown[0]!r}, which is no convolution{nearest(unknown[0], layers)}"
        )
    return {layers[name]: value for name, value in given.items() if value}


def prepare_kernel(
    step: Step, problem: Any, device: Device, method: str | None, budget: float, any_size: bool
) -> Prepared:
    """Prepare the first candidate kernel whose workspace fits in `budget` bytes.

    If none fits, prepare the candidate with the smallest workspace. `any_size` says that the
    image's size may change, so the packed weights should suit other sizes too.
    """
    tried = []
    while True:
        traits = device.traits
        try:
            for kernel in _choices(step, problem, device, method, any_size):
                ready = prepared(kernel, problem, step.param, device)
                if ready.launch.workspace <= budget:
                    return ready
                tried.append((ready.launch.workspace, kernel))
                del ready  # This frees the rejected kernel's packed weights.
            kernel = min(tried, key=lambda item: item[0])[1]
            return prepared(kernel, problem, step.param, device)
        except UnsupportedError as error:
            if device.traits == traits:
                raise UnsupportedError(f"{step.layer}: {error}") from None
        # The failed build revealed a device limit and updated the traits, so choose again.


def _choices(
    step: Step, problem: Any, device: Device, method: str | None, any_size: bool
) -> Iterator[Kernel]:
    if step.operator is not choice.OPERATOR:
        yield step.operator.choose(problem, device)
        return
    if method:
        yield choice.BY_METHOD[method].choose(problem, device)
    yield (
        choice.tuned(problem, device)
        or shortlist.cheapest(problem, device.kind, device.traits, any_size)
        or choice.OPERATOR.choose(problem, device)
    )
    for name in LOW_MEMORY_METHODS:
        yield choice.BY_METHOD[name].choose(problem, device)
