"""Choose each step's kernel: the default, unless a method hint or memory limit overrides it."""

from collections.abc import Iterator, Mapping
from typing import Any

from opkernels._core.device import Device
from opkernels._core.errors import UnsupportedError
from opkernels._core.kernel import Kernel, Launch
from opkernels._core.param import one_of
from opkernels.conv2d import choice
from opkernels.net.graph import Graph, nearest
from opkernels.net.program import Step

LOW_MEMORY_METHODS = ("gemm", "direct")  # These need the least scratch memory.


def methods_by_layer(method: Any, graph: Graph) -> dict[str, str]:
    """Return the method hints by layer. A hint may name the layer or the layer's output."""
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


def prepare_kernel(
    step: Step, problem: Any, device: Device, method: str | None, budget: float
) -> tuple[Kernel, Launch]:
    """Prepare the first candidate kernel whose workspace fits in `budget` bytes.

    If none fits, prepare the candidate with the smallest workspace.
    """
    param, tried, packed = step.param, [], set(step.param._packed)
    while True:
        traits = device.traits
        try:
            for kernel in _choices(step, problem, device, method):
                launch = kernel.prepare(problem, param, device)
                if launch.workspace <= budget:
                    return kernel, launch
                tried.append((launch.workspace, kernel))
                # Free the rejected kernel's packed weights, which no surviving launch refers to.
                for key in set(param._packed) - packed:
                    del param._packed[key]
            kernel = min(tried, key=lambda item: item[0])[1]
            return kernel, kernel.prepare(problem, param, device)
        except UnsupportedError as error:
            if device.traits == traits:
                raise UnsupportedError(f"{step.layer}: {error}") from None
        # The failed build revealed a device limit and updated the traits, so choose again.


def _choices(step: Step, problem: Any, device: Device, method: str | None) -> Iterator[Kernel]:
    if step.operator is not choice.OPERATOR:
        yield step.operator.choose(problem, device)
        return
    for name in dict.fromkeys([method, None, *LOW_MEMORY_METHODS]):
        yield choice.BY_METHOD[name].choose(problem, device)
