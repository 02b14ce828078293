"""This module runs filters for the functions that carry SciPy's and OpenCV's names.

It takes any number of passes in any order, complex numbers, and a result that overlaps its source.
"""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opkernels._core import dtypes
from opkernels._core.dtypes import FLOAT32, FLOAT64, DType
from opkernels._core.errors import UnsupportedError
from opkernels._core.tensor import Array, Shape, TensorSpec
from opkernels._kernels.filter import DTYPES, OPERATOR, Param, Pass, Settings
from opkernels._kernels.filter.param import grouped
from opkernels._kernels.filter.problem import is_whole
from opkernels._runtime import discovery, interop
from opkernels._runtime.arrays import move, to_host

EXACT_BELOW = 2.0**53
MEASURED_ABOVE = 2.0**40  # If the dtype allows larger sums than this, the data is asked.
MAX_FUSED_PLANES = 5
SMALL_WEIGHTS = 1 << 16  # Fewer of the larger filters are kept, since each holds a spectrum.
_params = functools.lru_cache(64)(Param), functools.lru_cache(4)(Param)


def as_array(name: str, given: Any) -> Array:
    """Return a NumPy, CuPy or PyOpenCL view of an argument, if a filter takes its dtype."""
    if (array := interop.view(given, name)) is None:
        raise TypeError(f"{name} must be an array, not None")
    if isinstance(array, np.ndarray | np.generic) or not hasattr(array, "strides"):
        if isinstance(array, np.ndarray):
            discovery.home(array, name)  # This refuses a masked array by name.
        array = np.asarray(array)
        array = array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    checked_dtype(name, array.dtype)
    return array


def checked_dtype(name: str, dtype: np.dtype) -> np.dtype:
    if dtypes.of(dtype.newbyteorder("=") if not dtype.isnative else dtype) not in (
        *DTYPES,
        "complex64",
        "complex128",
    ):
        raise TypeError(
            f"{name} must hold booleans, integers, or real or complex floats of up to 64 bits each,"
            f" not {dtype}"
        )
    return dtype


def on_host(name: str, given: Any) -> np.ndarray:
    """Return weights as float64 or complex128. Weights on a device make the host wait for them."""
    array = to_host(as_array(name, interop.detached(given, name)))
    return array.astype(complex if array.dtype.kind == "c" else float)


def exported(result: Array, like: Any) -> Array:
    """Return the result as the same kind of array as the caller's."""
    if not interop.is_tensor(like):
        return interop.export_like(result, like)
    torch = sys.modules["torch"]
    tensor = torch.from_dlpack(dtypes.as_storage(result))
    return tensor.view(torch.bfloat16) if dtypes.is_bfloat16(result.dtype) else tensor


def empty(shape: Shape, dtype: np.dtype, like: Array) -> Array:
    with (home := discovery.home(like, "input")).selected():
        return home.result(shape, dtype, like)


def assign(out: Array, values: Array) -> Array:
    home = discovery.home(out, "output")
    values = move(values, discovery.home(values, "input"), home, out)
    with home.selected():
        home.copy(values, out)
    return out


def run(
    x: Array, passes: Sequence[Pass], settings: Settings, device: str | None, out: Array = None
) -> Array:
    """Apply passes to a real array. With none, only its dtype changes."""
    if not x.size or not x.ndim:
        out = empty(x.shape, settings.dtype.numpy, x) if out is None else out
        if not x.size:
            return out
        return assign(out, run(x.reshape(1), passes, settings, device).reshape(()))
    if out is not None and not _can_write(out, x):
        return assign(out, run(x, passes, settings, device))
    passes = passes or [Pass((x.ndim - 1,), (1,), ((0, 0),), "zeros")]
    *earlier, last = _launches(x, passes, settings) if len(passes) > 1 else [tuple(passes)]
    for each in earlier:
        x = _launch(x, each, settings._replace(dtype=_between(x, settings), delta=0.0), device)
    return _launch(x, last, settings, device, out)


def _can_write(out: Array, x: Array) -> bool:
    home = discovery.home(x, "input")
    return out.dtype.isnative and discovery.home(out, "output") is home and not home.overlap(x, out)


def _between(x: Array, settings: Settings) -> DType:
    if settings.is_wide or (settings.truncates and not settings.dtype.is_float):
        return settings.dtype
    sizes = (d.itemsize * (1 if d.is_float else 2) for d in (dtypes.of(x.dtype), settings.dtype))
    return FLOAT64 if max(sizes) > 4 else FLOAT32


def _launches(x: Array, passes: Sequence[Pass], settings: Settings) -> list[tuple[Pass, ...]]:
    """Group the passes into launches, and sort them first if their order cannot matter."""
    axes = [each.axes[0] for each in passes]
    if axes != sorted(axes) and not settings.fill:
        is_modular = x.dtype.kind in "iu" and settings.dtype.kind in "iu"
        is_modular = is_modular and all(e.divisor == 1 and is_whole(e.weights) for e in passes)
        rounds = not settings.dtype.is_float or (settings.is_wide and settings.dtype != FLOAT64)
        passes = sorted(passes) if is_modular or not rounds else passes
    launches = [[passes[0]]]
    for each in passes[1:]:
        axes = [earlier.axes[0] for earlier in launches[-1]] + [each.axes[0]]
        # A pass along z reads its planes again for each output, so a long one goes on its own.
        is_slow = len(axes) == 3 and launches[-1][0].taps[0] > MAX_FUSED_PLANES
        if is_slow:
            launches[-1:] = launches[-1][:1], launches[-1][1:]
        if axes[-1] <= axes[-2] or len(grouped(x.shape, axes[is_slow:])) > 5:
            launches.append([])
        launches[-1].append(each)
    return list(map(tuple, launches))


def _launch(
    x: Array, passes: tuple[Pass, ...], settings: Settings, device: str | None, out: Array = None
) -> Array:
    cached = _params[len(passes[0].values) > 8 * SMALL_WEIGHTS]
    param = cached(passes, settings)
    if x.dtype.kind in "biu" and not settings.dtype.is_float:
        gain = param._pack("gain", lambda: _bound(param, x, 1.0))
        if gain * 256.0**x.dtype.itemsize > MEASURED_ABOVE:
            peak = _peak(x)
            # Equality is refused too, since 2**53 + 1 is rounded to 2**53.
            if (bound := _bound(param, x, peak)) >= EXACT_BELOW:
                raise UnsupportedError(
                    f"the sums could reach {bound:.3g}, and filters compute in float64, which holds"
                    " whole numbers exactly only up to 2**53: cast to float64 if that is enough"
                )
            param = cached(passes, settings._replace(peak=2.0 ** math.ceil(math.log2(peak or 1))))
    return OPERATOR.plan_for(x, param, device)._run(x, out)


def _bound(param: Param, x: Array, peak: float) -> float:
    return (
        param._replace(settings=param.settings._replace(peak=peak))._problem(TensorSpec.of(x)).bound
    )


def _peak(x: Array) -> float:
    values = x if hasattr(x, "max") else to_host(x)
    with discovery.home(values, "input").selected():
        return float(max(-int(values.min()), int(values.max())))


def with_complex(
    real: Callable[[Array, Any, float, DType, Array], Array],
    x: Array, weights: Any, fill: complex, dtype: np.dtype, out: Array = None,
) -> Array:  # fmt: skip
    """Compose a filter from calls of `real(x, weights, fill, dtype, out)`."""
    if dtype.kind != "c":
        return real(x, weights, np.real(fill), dtypes.of(dtype.name), out)
    part = dtypes.of(f"float{4 * dtype.itemsize}")
    if not x.size:
        return empty(x.shape, np.dtype(dtype.name), x) if out is None else out
    if x.dtype.kind == "c":
        xs = [(x.real, np.real(fill)), (x.imag, np.imag(fill))]
    else:
        xs = [(x, np.real(fill))]
        if np.imag(fill):  # Only the border has an imaginary part.
            zeros = assign(empty(x.shape, part.numpy, x), np.zeros(x.shape, part.numpy))
            xs.append((zeros, np.imag(fill)))
    ws = [weights.real, weights.imag] if np.iscomplexobj(weights) else [weights]
    sums: list[Any] = [None, None]
    home = discovery.home(x, "input")
    for i, (values, outside) in enumerate(xs):
        for j, factors in enumerate(ws):
            term, before = real(values, factors, outside, part, None), sums[(i + j) % 2]
            if before is not None:
                with home.selected():
                    term = before - term if i and j else before + term
            sums[(i + j) % 2] = term
    result = empty(sums[0].shape, np.dtype(dtype.name), x)
    for i, values in enumerate(sums):
        view = home.view(result, i * part.itemsize, result.shape, part.numpy, result.strides)
        assign(view, np.zeros(result.shape, part.numpy) if values is None else values)
    return result if out is None else assign(out, result)
