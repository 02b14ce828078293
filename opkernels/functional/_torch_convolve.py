"""This module turns a call of PyTorch's convolutions into the operators of _autograd.py."""

from typing import Any

import torch
from torch import Tensor, nn

from opkernels._core.cache import BoundedCache
from opkernels._core.geometry import checked_padding, explicit_padding
from opkernels._core.integers import per_axis, whole
from opkernels._runtime import interop, tracers
from opkernels.functional import _maps
from opkernels.functional._autograd import convolution, has_inputs_last, hashable, input_gradient
from opkernels.functional._torch_calls import Settings

_geometries: BoundedCache[Any] = BoundedCache(1024)


def convolve(
    x: Tensor, weight: Any, bias: Any, rank: int, given: dict[str, Any], method: str | None,
    device: str | None, as_module: bool = False,
) -> Tensor:  # fmt: skip
    """Run a convolution, or with an `output_padding` its transpose. `torch.compile` traces this."""
    if not isinstance(x, Tensor):
        if not tracers.is_symbolic(x):
            raise TypeError(f"input must be a tensor, not {x!r:.60}")
        arguments = x, weight, bias, rank, given, method, device, as_module
        return x.tracer.create_proxy("call_function", convolve, arguments, {})
    weight, bias = _as_tensor(weight, x), _as_tensor(bias, x)
    _maps.check_ranks(x, weight, rank)
    if x.dim() == rank + 1:
        return convolve(x[None], weight, bias, rank, given, method, device, as_module)[0]
    kind = x.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind) and x.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(kind)
        x = x if x.dtype == dtype else x.to(dtype)  # The weights are rounded as they are packed.
    is_traced = torch.compiler.is_compiling() or type(x) is not Tensor or torch._C._is_tracing()
    if is_traced or not (forms := interop.forms((x, weight))):
        s, size, missing = _geometry(x, weight, given, method, device, as_module)
    else:
        # A stride of 1.0 is invalid but equals 1, so the key holds the settings' repr. A module's
        # settings rarely change, so it saves the time that the repr takes.
        key = hashable(given.values()) if as_module else repr((given, method, device)), forms
        s, size, missing = _geometries.get(key) or _geometries.fetch(
            key, lambda: _geometry(x, weight, given, method, device, as_module)
        )
    if size is None:
        return convolution(x, weight, bias, *s)
    return input_gradient(
        nn.functional.pad(x, missing) if any(missing) else x, weight, bias, size, *s
    )


def _as_tensor(values: Any, x: Tensor) -> Any:
    is_ready = values is None or isinstance(values, Tensor)
    return values if is_ready else torch.tensor(values, device=x.device)


def _geometry(
    x: Tensor, weight: Tensor, given: dict[str, Any], method: str | None, device: str | None,
    as_module: bool,
) -> tuple[Settings, tuple[int, ...] | None, list[int]]:  # fmt: skip
    """Return the settings, and for a transpose its result's size and the padding that `x` needs."""
    rank, is_transposed = x.dim() - 2, "output_padding" in given
    stride, dilation = (per_axis(n, _maps.sizes(given[n]), 1, rank) for n in ("stride", "dilation"))
    windows = list(zip(x.shape[2:], weight.shape[2:], stride, dilation, strict=True))
    pairs = (explicit_padding if is_transposed else checked_padding)(
        _maps.sizes(given["padding"]), rank
    )
    if isinstance(pairs, str):
        pairs = tuple(_same(*window) for window in windows)
    channels_last = x.stride(1) == 1 and not x.is_contiguous()
    channels_last = channels_last or (as_module and has_inputs_last(weight))
    settings = Settings(
        stride, sum(pairs, ()), dilation, whole("groups", given["groups"], 1),
        given.get("padding_mode", "zeros"), channels_last, as_module, method, device,
    )  # fmt: skip
    if not is_transposed:
        return settings, None, []
    extras = per_axis("output_padding", _maps.sizes(given["output_padding"]), 0, rank)
    size = [
        (n - 1) * s + (taps - 1) * d + 1 - before - after + extra
        for (n, taps, s, d), (before, after), extra in zip(windows, pairs, extras, strict=True)
    ]
    # A convolution of that size has more results, if the output's padding reaches a whole stride.
    missing = [extra // s for extra, s in zip(extras, stride, strict=True)]
    return settings, tuple(size), [side for n in missing[::-1] for side in (0, n)]


def _same(size: int, taps: int, stride: int, dilation: int) -> tuple[int, int]:
    total = (taps - 1) * dilation
    total = torch.sym_max(total - (size - 1) % stride, 0) if stride > 1 else total
    return total // 2, total - total // 2
