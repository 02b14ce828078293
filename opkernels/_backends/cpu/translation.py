"""This module translates Python to textual LLVM IR, using only Numba's front end.

By default, Numba would optimise each helper and generate machine code for it that nothing runs.
That is half of a build's time. Here a kernel and its helpers are linked first, and optimised once.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, compiler
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_lock import global_compiler_lock

from opkernels._backends.cpu.front_end import TARGET, Pipeline, narrowed

_features: frozenset[str] = frozenset()


def features() -> frozenset[str]:
    """Return the features of the processor that a kernel is being translated for."""
    return _features


def shared(factory: Callable[..., Any]) -> Callable[..., Any]:
    """Cache a factory's helpers for each processor, so that builds share their translations."""
    cached = functools.cache(lambda _, *args, **settings: factory(*args, **settings))
    return functools.wraps(factory)(lambda *args, **settings: cached(_features, *args, **settings))


@contextlib.contextmanager
def translating(processor_features: frozenset[str]) -> Iterator[None]:
    """Set `features` and narrow Numba's front end, while no other thread compiles."""
    global _features
    with global_compiler_lock, narrowed():
        _features = processor_features
        yield


class Function:
    """This wraps a kernel or a helper, and translates it once for each processor and signature."""

    def __init__(self, function: Callable[..., Any]) -> None:
        translations = functools.cache(lambda args, _: _translated(function, args))
        self._translated = lambda args: translations(args, features())

    def signature(self, args: Iterable[Any]) -> Any:
        """Return the signature for `args`. Literals decay, so all values share one translation."""
        return self._translated(tuple(map(types.unliteral, args))).signature

    def invoke(self, context: Any, builder: Any, call: Any, values: Sequence[Any]) -> Any:
        """Emit a call of the function. It cannot raise, so the returned status is ignored."""
        built = self._translated(call.args)
        context.add_linking_libs([built.library])
        return context.call_internal_no_propagate(builder, built.fndesc, call, values)[1]

    def modules(self, args: tuple[Any, ...], entry: str) -> list[str]:
        """Return the IR modules of a C wrapper named `entry`, this function and its callees."""
        built, context = self._translated(args), TARGET.target_context
        kind = ir.FunctionType(ir.VoidType(), [context.get_value_type(arg) for arg in args])
        wrapper = ir.Function(ir.Module(), kind, entry)
        builder = ir.IRBuilder(wrapper.append_basic_block())
        context.call_internal_no_propagate(builder, built.fndesc, built.signature, wrapper.args)
        builder.ret_void()
        return [str(wrapper.module), *dict.fromkeys(_texts(built.library))]


class _IrLibrary(JITCodeLibrary):
    """This code library records IR and dependencies, and compiles nothing."""

    def __init__(self, name: str) -> None:
        super().__init__(TARGET.target_context.codegen(), name)
        self.texts: list[str] = []
        self.needs: dict[Any, None] = {}

    def add_ir_module(self, module: ir.Module) -> None:
        self.texts.append(cgutils.normalize_ir_text(str(module)))

    def add_linking_library(self, library: Any) -> None:
        self.needs[library] = None


def _texts(library: Any) -> Iterator[str]:
    if not isinstance(library, _IrLibrary):  # This is one of Numba's own functions, such as `min`.
        yield str(library._get_module_for_linking())
        return
    yield from library.texts
    for other in library.needs:
        yield from _texts(other)


def _translated(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.forceinline = True
    flags.error_model, flags.boundscheck, flags.nrt = "numpy", False, False
    with global_compiler_lock:
        contexts = TARGET.typing_context, TARGET.target_context
        return compiler.compile_extra(
            *contexts, function, args, None, flags, {}, _IrLibrary(function.__name__), Pipeline
        )
