"""This module lets a model's schedules share their launches and packed weights.

A Param refers to them only weakly, so each lives exactly as long as some schedule uses it.
"""

import dataclasses
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from opkernels._core import footprint
from opkernels._core.device import Device
from opkernels._core.kernel import Kernel, Launch
from opkernels._core.param import BaseParam


@dataclasses.dataclass(eq=False)
class Packed:
    """This wraps packed weights of any type, so that they can be referenced weakly."""

    value: Any
    blocks: dict[int, int]  # See `footprint.blocks`.


@dataclasses.dataclass(eq=False)
class Prepared:
    """This is a kernel's launch, with all the weights that it may know only by their addresses."""

    kernel: Kernel
    launch: Launch
    weights: list[Packed]


class _Layer(NamedTuple):
    own: Packed  # the Param's own arrays
    packed: weakref.WeakValueDictionary[Hashable, Packed]
    prepared: weakref.WeakValueDictionary[Hashable, Prepared]


class _Borrowed(dict[Hashable, Any]):
    """This is a `_packed` for one launch. On a miss, it looks among the layer's other launches."""

    def __init__(self, layer: _Layer) -> None:
        self._shared, self.weights = layer.packed, [layer.own]

    def __contains__(self, key: object) -> bool:
        if not super().__contains__(key) and (packed := self._shared.get(key)):
            self._keep(key, packed)
        return super().__contains__(key)

    def setdefault(self, key: Hashable, value: Any = None) -> Any:
        self._keep(key, self._shared.setdefault(key, Packed(value, footprint.blocks(value))))
        return self[key]

    def _keep(self, key: Hashable, packed: Packed) -> None:
        self[key] = packed.value
        self.weights.append(packed)


def prepared(kernel: Kernel, problem: Any, param: BaseParam, device: Device) -> Prepared:
    """Prepare a kernel, unless another schedule has it ready."""
    layer = param._pack(_Layer, lambda: _new_layer(param))
    key = kernel, problem, device.traits
    if (found := layer.prepared.get(key)) is None:
        twin, borrowed = object.__new__(type(param)), _Borrowed(layer)
        vars(twin).update(vars(param), _packed=borrowed)
        found = Prepared(kernel, kernel.prepare(problem, twin, device), borrowed.weights)
        for packed in found.weights:
            if isinstance(packed.value, BaseParam):  # An inner layer has now packed its weights.
                packed.blocks = footprint.blocks(packed.value)
        layer.prepared[key] = found
    return found


def _new_layer(param: BaseParam) -> _Layer:
    fields = [value for value in vars(param).values() if isinstance(value, np.ndarray | BaseParam)]
    own = Packed(None, footprint.blocks(fields) if fields else {})
    return _Layer(own, weakref.WeakValueDictionary(), weakref.WeakValueDictionary())
