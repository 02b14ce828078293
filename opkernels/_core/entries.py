"""This module has the decorator for the functions through which a program enters the library."""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

from opkernels._core import exits

Function = TypeVar("Function", bound=Callable[..., Any])
_OWN_FRAMES = "opkernels.", "torch._dynamo."


def entry(function: Function) -> Function:
    """Hide `function` and its callees from `torch.compile`, and stop daemon threads here at exit.

    The compiler breaks its graph at the call. It may be imported at any time, so each call looks.
    """
    modules, hidden = sys.modules, None

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal hidden
        if exits.exiting_thread:
            exits.checkpoint()
        if "torch._dynamo" not in modules:
            return function(*args, **kwargs)
        if hidden is None:
            # All entries share this frame's code, which would be recompiled for each of them.
            modules["torch"].compiler.disable(_skip_frames)(call)
            hidden = modules["torch"].compiler.disable(function)
        return hidden(*args, **kwargs)

    vars(call)["_torchdynamo_disable"] = True  # This keeps the compiler from inlining the call.
    return cast(Function, call)


def _skip_frames(function: Callable[..., Any]) -> None:
    sys.modules["torch._dynamo.eval_frame"].skip_code(function.__code__)


def warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the program's own line. How many frames lie between depends on `entry`."""
    frame: Any = sys._getframe(1)
    level = 2
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_OWN_FRAMES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
