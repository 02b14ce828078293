"""This module refuses the tensors of PyTorch's tracers and transforms.

They follow PyTorch's own operators and cannot see a kernel of ours. A trace would replay only the
allocation of the result, and a derivative would leave the call out.
"""

import sys
from typing import Any


def check(tensor: Any, argument: str) -> None:
    """Raise an error if a tracer is active on this thread, or `tensor` is more than its memory."""
    torch = sys.modules["torch"]
    core, forward_ad = torch._C, torch.autograd.forward_ad
    if core._is_tracing():
        raise ValueError("torch.jit.trace cannot record opkernels, and its trace would be wrong")
    if core._len_torch_dispatch_stack() or (
        core._is_torch_function_mode_enabled()
        and core._dispatch_tls_is_dispatch_key_included(core.DispatchKey.PreDispatch)
    ):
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
