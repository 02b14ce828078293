"""Builds the emulator and the kernels with g++, by way of the disk cache, and loads them."""

import ctypes
import functools
import hashlib
import subprocess
import tempfile
from pathlib import Path

from opkernels._core import cache
from tests.cuda_emulation.translator import translate

HERE = Path(__file__).parent
_OPTIONS = (
    "-std=c++17", "-shared", "-fPIC", "-pipe", "-fvisibility=hidden", "-fno-exceptions",
    "-fno-strict-aliasing", "-fwrapv", "-fsigned-char", "-ffp-contract=off",
)  # fmt: skip
# A fortified longjmp refuses to switch stacks.
_EMULATOR_OPTIONS = "-O2", "-U_FORTIFY_SOURCE", "-Wl,-soname,libcuda_emulator.so"
# With -nostdlib, the sanitizers call the hooks in memory.cpp and not their own libraries.
_KERNEL_OPTIONS = (
    "-Og", "-gdwarf-4", "-g1", "-w", "-nostdlib", "-Wl,-z,defs",
    "-fsanitize=thread,alignment,bounds,integer-divide-by-zero", "-fno-sanitize-recover=all",
)  # fmt: skip
# The linker's two symbols span the library's code and tables.
_ENTRY = """
extern "C" __attribute__((visibility("hidden"))) char __ehdr_start, __bss_start;
template <typename T> T emulator_parameter(void (*)(T));
using EmulatorArgument = decltype(emulator_parameter(KERNEL));
#pragma GCC visibility push(default)
extern "C" void emulator_entry(const EmulatorArgument* bytes) { KERNEL(*bytes); }
extern "C" size_t emulator_argument_size() { return sizeof(EmulatorArgument); }
extern "C" const char* const emulator_image[] = {&__ehdr_start, &__bss_start};
"""


@functools.cache
def emulator() -> ctypes.PyDLL:
    """It keeps the GIL while it runs, since it can do only one launch at a time."""
    files = sorted(HERE.glob("*.cpp"))
    return _load("emulator", (), lambda: _build(*_EMULATOR_OPTIONS, *files))


@functools.cache
def kernel(text: str, function: str, capability: int) -> ctypes.PyDLL:
    """The library of a CUDA program, with the three symbols of `_ENTRY`."""
    library = emulator()

    def build() -> bytes:
        plain = _gxx("-E", f"-D__CUDA_ARCH__={10 * capability}", "-xc++", "-", text=text)
        program = translate(plain, lambda name: hasattr(library, name))
        return _build(
            *_KERNEL_OPTIONS, "-include", HERE / "builtins.h", "-xc++", "-",
            "-xnone", library._name, "-lm", "-lc", "-lgcc",
            text=program + _ENTRY.replace("KERNEL", function),
        )  # fmt: skip

    return _load(f"{function}.emulated_sm_{capability}", text, build)


def place(library: ctypes.PyDLL, offset: int) -> str:
    """The file and line of the code at `offset`, and then those that it is inlined into."""
    command = ["addr2line", "--inlines", "--basenames", "-e", library._name, hex(offset)]
    lines = subprocess.run(command, capture_output=True, text=True, check=False).stdout.splitlines()
    return ", from ".join(line.split()[0] for line in lines)


def _load(name, text, build) -> ctypes.PyDLL:
    code = cache.compiled(name, (text, _tools()), build)
    path = Path(_folder().name, f"{hashlib.sha256(code).hexdigest()}.so")
    if not path.exists():
        path.write_bytes(code)
    return ctypes.PyDLL(str(path))


def _build(*arguments, text="") -> bytes:
    output = Path(_folder().name, "output.so")
    _gxx(*_OPTIONS, *arguments, "-o", output, text=text)
    return output.read_bytes()


def _gxx(*arguments, text="") -> str:
    command = ["g++", *arguments]
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"g++ failed:\n{done.stderr[:4000]}")
    return done.stdout


@functools.cache
def _tools() -> list[str]:
    """All that shapes a build, apart from the kernel."""
    files = [*HERE.glob("*.cpp"), *HERE.glob("*.h"), HERE / "translator.py", Path(__file__)]
    return [_gxx("--version"), _gxx("-dumpmachine"), *(f.read_text() for f in sorted(files))]


@functools.cache
def _folder() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(prefix="cuda-emulation-")
