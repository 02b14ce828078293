"""This module compiles a kernel's Python source to a native function, through the disk cache.

Numba's own cache misses edits to helpers in other files, and cannot hold closures. So the object
code is cached here, under a hash of every module that the kernel imports. A warm start then needs
only LLVM's loader, and never imports Numba.
"""

import contextlib
import contextvars
import ctypes
import functools
import gc
import hashlib
import importlib
import importlib.util
import logging  # noqa: F401  # The comment on `lock` explains this import.
import os
import re
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from opkernels._backends.cpu import target
from opkernels._backends.cpu.abi import C_FUNCTIONS
from opkernels._core import cache, exits, helpers, interrupts
from opkernels._core.garbage import collection_paused
from opkernels._core.sources import PACKAGE, read

ENTRY = "opkernels_entry"
# A helper takes as long to start as two builds do, and about 250 MB.
BUILDS_PER_HELPER, MAX_HELPERS = 4, 7
_STUB = """
@target = global void (...)* null
define void @stub(...) "thunk" {
  %function = load void (...)*, void (...)** @target
  musttail call void (...) %function(...)
  ret void
}
"""
# Parsing every module would take a tenth of a warm start.
_IMPORT = re.compile(r"^(?:from|import) (opkernels[\w.]*)(?: import (\((?s:.*?)\n\)|.*))?", re.M)

# A fork waits for a compile to end, or the child would inherit Numba's and LLVM's locks held.
# Fork hooks run in reverse order, so logging must register its hook first. Otherwise the fork would
# hold logging's lock while it waits, and Numba needs that lock to finish compiling.
lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
_Key = tuple[str, tuple[object, ...]]
_loaded: dict[_Key, int] = {}
_promised: dict[_Key, tuple[int, int]] = {}  # the addresses of a stub, and of its target's pointer
deferring = contextvars.ContextVar("deferring", default=False)


def function(factory: str, *constants: object) -> int:
    """Return the address of the kernel that `factory` ("module:function") makes of `constants`.

    Within `together`, the address may be a stub, which can be called only after `finish`.
    """
    key = (factory, constants)
    if key not in _loaded:
        with lock:
            if key not in _loaded and deferring.get():
                if code := cache.stored(*_cache_key(*key, target.host())):
                    _install(key, code)
                else:
                    return (_promised.get(key) or _promised.setdefault(key, _stub()))[0]
            if key not in _loaded:
                _install(key, object_code(*key, target.host()))
    return _loaded[key]


def function_now(factory: str, *constants: object) -> int:
    """Return `function`'s address, and never a stub."""
    return contextvars.Context().run(function, factory, *constants)


@contextlib.contextmanager
def together(cores: int) -> Iterator[None]:
    """Put off the builds that the block asks for, and then share them among the cores."""
    token = deferring.set(cores > 1)
    try:
        yield
    finally:
        deferring.reset(token)
    finish(cores)


def finish(cores: int = 1) -> None:
    """Build what every stub stands for. Those that an interrupt leaves wait for the next call."""
    if _promised:
        with lock:
            # One factory's builds share translations, so they should meet in one process.
            jobs = [(*key, target.host()) for key in sorted(_promised, key=lambda key: key[0])]
            # If this process has yet to import Numba, a helper starts no later than it does.
            each = BUILDS_PER_HELPER * (2 if "numba" in sys.modules else 1)
            count = min(cores - 1, len(jobs) // each, MAX_HELPERS)
            with contextlib.closing(helpers.shared_out(object_code, jobs, count)) as results:
                for job, code in results:
                    _install(job[:2], code)


def object_code(factory: str, constants: tuple[object, ...], processor: target.Target) -> bytes:
    # An interrupt would leave Numba half imported or half initialised.
    with interrupts.deferred():
        exits.checkpoint()
        return cache.compiled(
            *_cache_key(factory, constants, processor),
            lambda: _machine(processor).emit_object(_llvm_module(factory, constants, processor)),
        )


def _cache_key(
    factory: str, constants: tuple[object, ...], processor: target.Target
) -> tuple[str, object]:
    module = factory.partition(":")[0]
    digests = sorted((imported_files(module) | imported_files(__name__)).values())
    return module.removeprefix("opkernels."), (factory, constants, processor, _versions(), digests)


@functools.cache
def _versions() -> tuple[str, bytes]:
    import llvmlite

    numba = importlib.util.find_spec("numba")
    numba_version = Path(str(numba and numba.origin)).with_name("_version.py").read_bytes()
    return llvmlite.__version__, numba_version


def assembly(factory: str, constants: tuple[object, ...], processor: target.Target) -> str:
    """Return the kernel's assembly code for `processor`, which need not be the host."""
    return _machine(processor).emit_assembly(_llvm_module(factory, constants, processor))


@functools.cache
def imported_files(module: str) -> dict[Path, str]:
    """Return a digest of `module`'s file, and of each of ours that it imports, transitively."""
    files, pending, seen = {}, {module}, set[str]()
    while pending:
        seen.add(name := pending.pop())
        if source := _source(name):
            files[source.path] = source.digest
            pending |= source.imports - seen
    return files


class _Source(NamedTuple):
    path: Path
    digest: str
    imports: set[str]  # Some of these names are not modules.


@functools.cache
def _source(module: str) -> _Source | None:
    stem = PACKAGE.joinpath(*module.split(".")[1:])
    for path in (stem / "__init__.py", stem.with_suffix(".py")):
        if (text := read(path)) is not None:
            imports = {
                name
                for package, names in _IMPORT.findall(text.decode().replace("\r", ""))
                for name in (package, *(f"{package}.{x}" for x in re.findall(r"\w+", names)))
            }
            return _Source(path, hashlib.sha256(text).hexdigest(), imports)
    return None


def _machine(processor: target.Target) -> Any:
    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    # Without this feature, LLVM splits vpdpwssd in two to shorten its latency. A tile's many
    # accumulators hide that latency anyway.
    unsplit = ",+fast-dpwssd" * (processor.traits().vnni and binding.llvm_version_info >= (19,))
    return binding.Target.from_triple(processor.triple).create_target_machine(
        processor.cpu, processor.features + unsplit, opt=3, jit=True
    )


def _llvm_module(factory: str, constants: tuple[object, ...], processor: target.Target) -> Any:
    from llvmlite import binding

    module_name, _, name = factory.partition(":")
    with _collecting_afterwards():
        from opkernels._backends.cpu import jit, translation

        with translation.translating(processor.enabled):
            kernel = getattr(importlib.import_module(module_name), name)(*constants)
            texts = jit.to_llvm(kernel, ENTRY)
    # Use LLVM's global context: the garbage collector could free a private one before its module.
    machine, (module, *parts) = _machine(processor), map(binding.parse_assembly, texts)
    for part in (module, *parts):
        part.triple, part.data_layout = processor.triple, str(machine.target_data)
    for part in parts:
        module.link_in(part)
    for other in (*module.functions, *module.global_variables):
        if not other.is_declaration and other.name != ENTRY:
            other.linkage = "internal"
    _optimise(module, machine)
    for other in module.functions:
        if other.is_declaration and not (
            other.name.startswith("llvm.") or other.name in C_FUNCTIONS
        ):
            raise RuntimeError(f"{factory} calls {other.name}: kernels may not raise or allocate")
    return module


@contextlib.contextmanager
def _collecting_afterwards() -> Iterator[None]:
    """Pause the garbage collector during a compile, and collect once at the end.

    Some of Numba's cycles hold the callers' frames, and so would keep a plan and a Param alive.
    """
    with collection_paused():
        try:
            yield
        finally:
            gc.collect(0)


def _optimise(module: Any, machine: Any) -> None:
    """Optimise each function before the module, so loops unroll before their calls are inlined."""
    from llvmlite import binding

    def passes() -> Any:
        return binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(3))

    for part in module.functions:
        if not part.is_declaration:
            (builder := passes()).getFunctionPassManager().run(part, builder)
    (builder := passes()).getModulePassManager().run(module, builder)


def _install(key: _Key, code: bytes) -> None:
    from llvmlite import binding

    with _engine("") as engine:
        engine.add_object_file(binding.ObjectFileRef.from_data(code))
        engine.finalize_object()
        _loaded[key] = engine.get_function_address(ENTRY)
        if key in _promised:
            ctypes.c_void_p.from_address(_promised[key][1]).value = _loaded[key]
            del _promised[key]


def _stub() -> tuple[int, int]:
    """Return the addresses of a function that jumps through a pointer, and of that pointer."""
    with _engine(_STUB) as engine:
        engine.finalize_object()
        return engine.get_function_address("stub"), engine.get_global_value_address("target")


@contextlib.contextmanager
def _engine(text: str) -> Iterator[Any]:
    """Its code is never unloaded, since the workers and daemon threads outlive the interpreter."""
    with interrupts.deferred():
        from llvmlite import binding

        module, machine = binding.parse_assembly(text), _machine(target.host())
        yield (engine := binding.create_mcjit_compiler(module, machine))
        engine.detach()
