"""This module sets Numba's front end up for kernels, which use a small part of its language.

Numba's contexts belong to the whole program, so `narrowed` puts back all that it changes.
"""

import contextlib
import functools
import importlib
from collections.abc import Iterator
from typing import Any

from numba import types
from numba.core import compiler, config, cpu, errors, registry
from numba.core.runtime import rtsys

TARGET = registry.cpu_target
# These passes handle arrays, closures, overloads, `with` statements and reference counts, which
# kernels do not use.
_SKIPPED_PASSES = {
    "nopython_rewrites", "inline_closure_likes", "inline_inlinables", "inline_overloads",
    "with_lifting", "nopython_supported_feature_validation", "ir_legalization",
}  # fmt: skip
# These switches are for debugging a program's own functions. Kernels cannot run as Python, raise or
# call Numba's runtime, and their cached code must not depend on the switches.
_SWITCHES = (
    "DISABLE_JIT", "BOUNDSCHECK", "DEBUGINFO_DEFAULT", "EXTEND_VARIABLE_LIFETIMES", "DEBUG_JIT",
    "DEBUG_NRT", "JIT_COVERAGE",
)  # fmt: skip
_SCALAR_MODULES = "builtins", "iterators", "numbers", "rangeobj", "tupleobj"
_size_of = functools.cache(cpu.CPUContext.get_abi_sizeof)
_resolve = types.Function.get_call_type
_resolved: dict[tuple[Any, ...], tuple[Any, Any] | str] = {}


class Pipeline(compiler.CompilerBase):
    def define_pipelines(self) -> list[Any]:
        manager = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        manager.passes = [each for each in manager.passes if each[0].name() not in _SKIPPED_PASSES]
        return [manager]


@contextlib.contextmanager
def narrowed() -> Iterator[None]:
    """Turn off what kernels do not need. The caller must hold Numba's compiler lock."""
    config.reload_config()
    changes = [
        *((config, name, 0) for name in _SWITCHES if hasattr(config, name)),
        (cpu.CPUContext, "load_additional_registries", _load_scalar_operations),
        (cpu.CPUContext, "get_abi_sizeof", _size_of),
        (types.Function, "get_call_type", _resolve_once),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, value in changes:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


@functools.cache
def _load_scalar_operations(context: Any) -> None:
    """Numba would also load its arrays, its strings and SciPy, which takes as long as a build."""
    rtsys.initialize(context)
    for name in _SCALAR_MODULES:
        importlib.import_module(f"numba.cpython.{name}")
    context.install_registry(importlib.import_module("numba.cpython.mathimpl").registry)


def _resolve_once(function: Any, context: Any, args: Any, keywords: Any) -> Any:
    """Numba would try every overload of an operator at each use, and again as it emits the code."""
    key = function, context, tuple(args), tuple(dict(keywords).items())
    if (found := _resolved.get(key)) is None:
        try:
            signature = _resolve(function, context, args, keywords)
        except errors.TypingError as error:
            _resolved[key] = str(error)
            raise
        found = _resolved[key] = signature, function.get_impl_key(signature)
    if isinstance(found, str):
        raise errors.TypingError(found)
    signature, function._impl_keys[found[0].args] = found
    return signature
