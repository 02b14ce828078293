"""This module recognises PyTorch's tracers and transforms.

They follow PyTorch's own operators and cannot see a kernel of ours. A trace would replay only the
allocation of the result, and a derivative would leave the call out. So `functional`'s convolutions
go through operators that are registered with PyTorch, and any other call refuses such tensors.
"""

import sys
from collections.abc import Sequence
from typing import Any


def follow(x: Any, weight: Any, bias: Any) -> bool:
    """Return whether PyTorch must see this convolution. `torch.compile` traces this."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(x, torch.Tensor):
        return torch is not None and is_symbolic(x)
    if torch.compiler.is_compiling():
        return isinstance(weight, torch.Tensor)
    tensors = [each for each in (x, weight, bias) if isinstance(each, torch.Tensor)]
    return x.is_meta or torch._C._is_any_autocast_enabled() or _are_followed(torch, tensors)


def is_symbolic(x: Any) -> bool:
    """Return whether `x` stands for a tensor in a trace of `torch.fx`."""
    return (fx := sys.modules.get("torch.fx")) is not None and isinstance(x, fx.Proxy)


def is_transforming() -> bool:
    """Return whether `torch.func` or forward-mode differentiation is at work."""
    torch = sys.modules["torch"]
    return (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )


def are_unwatched(tensors: Sequence[Any]) -> bool:
    """Return whether these are ordinary tensors, whose calls nothing but autograd may record."""
    torch = sys.modules["torch"]
    core, kinds = torch._C, (torch.Tensor, torch.nn.Parameter)
    for tensor in tensors:
        if type(tensor) not in kinds or tensor.is_neg():
            return False
    has_mode = core._len_torch_dispatch_stack() or core._is_torch_function_mode_enabled()
    return not (has_mode or core._is_tracing() or is_transforming())


def are_plain(tensors: Sequence[Any], device: Any) -> bool:
    """Return whether the tensors are dense arrays on this device, which nothing follows."""
    torch = sys.modules["torch"]
    for tensor in tensors:
        if (
            tensor.device != device
            or tensor.is_neg()
            or tensor.layout != torch.strided
            or tensor.is_nested
        ):
            return False
    return not _are_followed(torch, tensors)


def _are_followed(torch: Any, tensors: Sequence[Any]) -> bool:
    core, plain = torch._C, torch.Tensor.__torch_dispatch__
    for tensor in tensors:
        if type(tensor).__torch_dispatch__ is not plain or (
            tensor.requires_grad and torch.is_grad_enabled()
        ):
            return True
    return bool(core._is_tracing() or _has_dispatch_mode(core) or is_transforming())


def _has_dispatch_mode(core: Any) -> bool:
    return bool(core._len_torch_dispatch_stack()) or (
        core._is_torch_function_mode_enabled()
        and core._dispatch_tls_is_dispatch_key_included(core.DispatchKey.PreDispatch)
    )


def check(tensor: Any, argument: str) -> None:
    """Raise an error if a tracer is active on this thread, or `tensor` is more than its memory."""
    torch = sys.modules["torch"]
    core, forward_ad = torch._C, torch.autograd.forward_ad
    if core._is_tracing():
        raise ValueError("torch.jit.trace cannot record opkernels, and its trace would be wrong")
    if _has_dispatch_mode(core):
        raise ValueError(
            "a dispatch mode, as in make_fx, torch.export or FakeTensorMode, cannot record"
            " opkernels, and its trace would be wrong: wrap the call in a torch.library.custom_op"
        )
    if core._are_functorch_transforms_active():
        raise TypeError(
            f"{argument} must be a tensor with memory of its own, outside the transforms of"
            " torch.func, which cannot follow opkernels"
        )
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(
            f"{argument} must be a tensor with memory of its own, not a {type(tensor).__name__}"
        )
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        raise ValueError(
            f"{argument} has a forward-mode tangent, which opkernels does not compute:"
            f" pass {argument}.detach()"
        )
