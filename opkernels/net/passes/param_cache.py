"""This module lets a model's schedules share their folded and packed weights.

Each schedule has Params of its own, which hold just the packed weights that its kernels read. What
they share is referenced weakly, so it lives exactly as long as some schedule uses it.
"""

import dataclasses
import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np

from opkernels._core.dtypes import DType


@dataclasses.dataclass
class _Held:
    """This wraps packed weights of any type, so that they can be referenced weakly."""

    value: Any


class _Layer:
    def __init__(self, original: np.ndarray, param: Any) -> None:
        self.original = original  # While this lives, no other array can take its address.
        self.param = param
        self.packed: weakref.WeakValueDictionary[Hashable, _Held] = weakref.WeakValueDictionary()


class _SharedPacked(dict[Hashable, Any]):
    """This is one Param's `_packed`. On a miss it looks among the layer's other Params."""

    def __init__(self, layer: _Layer) -> None:
        self._layer, self._held = layer, dict[Hashable, _Held]()

    def __contains__(self, key: object) -> bool:
        if held := self._layer.packed.get(key):
            self.setdefault(key, held.value)
        return super().__contains__(key)

    def setdefault(self, key: Hashable, value: Any = None) -> Any:
        self._held[key] = self._layer.packed.setdefault(key, _Held(value))
        return super().setdefault(key, self._held[key].value)

    def __delitem__(self, key: Hashable) -> None:
        super().__delitem__(key)
        del self._held[key]


class ParamCache:
    """This finds the layers that a model has already met, so that a new shape packs little."""

    def __init__(self) -> None:
        self._layers: weakref.WeakValueDictionary[Hashable, _Layer] = weakref.WeakValueDictionary()

    def fetch(self, param: Any, dtype: DType, gain: np.ndarray | None = None) -> Any:
        """Return a Param equal to `param` with each filter multiplied by its `gain`.

        `dtype` is the dtype of the convolution's source.
        """
        weight, small = param.weight, (param.bias, getattr(param, "slope", None), gain)
        place = weight.ctypes.data, weight.strides
        key = place, repr(param), *(None if array is None else array.tobytes() for array in small)
        if (layer := self._layers.get(key)) is None:
            if gain is not None:
                factors = gain.astype(np.promote_types(dtype, np.float32))
                param = param._replace(weight=weight * factors[:, None, None, None])
            layer = self._layers[key] = _Layer(weight, param)
        own = layer.param._replace()
        vars(own)["_packed"] = _SharedPacked(layer)
        return own
