"""This module gives a layer the same Param at every input shape, so that it is packed only once."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from opkernels._core.dtypes import DType


class ParamCache:
    """This finds the Params that a model has already met, for as long as something uses them."""

    def __init__(self) -> None:
        self._params: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()

    def fetch(self, param: Any, dtype: DType, gain: np.ndarray | None = None) -> Any:
        """Return a Param equal to `param` with each filter multiplied by its `gain`.

        `dtype` is the dtype of the convolution's source.
        """

        def make() -> Any:
            if gain is None:
                return param._replace()
            factors = gain.astype(np.promote_types(dtype, np.float32))
            shape = (-1, *[1] * (param.weight.ndim - 1))
            return param._replace(weight=param.weight * factors.reshape(shape))

        return self.converted(param, make, b"" if gain is None else gain.tobytes())

    def converted(self, param: Any, make: Callable[[], Any], way: Hashable = None) -> Any:
        """Return what `make` makes of `param`, which must depend only on that and on `way`."""
        weight, fields = param.weight, param.__getstate__().values()
        small = (a.tobytes() for a in fields if isinstance(a, np.ndarray) and a is not weight)
        key = weight.ctypes.data, weight.strides, repr(param), way, *small
        if (found := self._params.get(key)) is None:
            found = self._params[key] = make()
            vars(found)["_original"] = weight  # While this lives, no array can take its address.
        return found
