"""This module gives a layer the same Param at every input shape, so that it is packed only once."""

import weakref
from collections.abc import Hashable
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
        weight, small = param.weight, (param.bias, getattr(param, "slope", None), gain)
        place = weight.ctypes.data, weight.strides
        key = place, repr(param), *(None if array is None else array.tobytes() for array in small)
        if (found := self._params.get(key)) is None:
            if gain is not None:
                factors = gain.astype(np.promote_types(dtype, np.float32))
                param = param._replace(
                    weight=weight * factors.reshape(-1, *[1] * (weight.ndim - 1))
                )
            found = self._params[key] = param._replace()
            vars(found)["_original"] = weight  # While this lives, no array can take its address.
        return found
