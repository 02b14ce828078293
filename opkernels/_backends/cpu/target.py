"""This module describes the processor that kernels are compiled for."""

import ctypes
import functools
import os
import sys
from pathlib import Path
from typing import NamedTuple

from opkernels._core.dtypes import INT8, UINT8, DType

LANES = {"avx512": 16, "avx2": 8, "neon": 4, "generic": 4}  # float32 values in a register
TILE_ROWS, TILE_ROW_BYTES, TILE_BYTES = 16, 64, 1024  # the size of a register of the matrix unit
AMX = frozenset({"amx-tile", "amx-bf16", "amx-int8"})
# These are features of our own, which LLVM never sees. The second says that two hyperthreads share
# each core's matrix unit.
EMULATED_AMX, SHARED_AMX = "emulated-amx", "shared-amx"
_SMALL_MACHINE = 4  # processors


class Target(NamedTuple):
    """A target names a processor by LLVM's triple, CPU name and feature string."""

    triple: str
    cpu: str
    features: str

    @property
    def enabled(self) -> frozenset[str]:
        return frozenset(name[1:] for name in self.features.split(",") if name.startswith("+"))

    @property
    def isa(self) -> str:
        features = self.enabled
        if {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= features:
            return "avx512"
        if {"avx2", "fma", "f16c"} <= features:
            return "avx2"
        return "neon" if self.triple.startswith(("aarch64", "arm64")) else "generic"

    def traits(self, threads: int = 1) -> "Traits":
        return Traits(self.isa, threads, self.enabled)


class Traits(NamedTuple):
    """These are the properties of a CPU that a kernel's support and cost may depend on."""

    isa: str
    threads: int
    features: frozenset[str] = frozenset()  # These have LLVM's names, such as "amx-bf16".

    @property
    def vnni(self) -> bool:
        """Return whether one instruction multiplies pairs of integers and accumulates them."""
        return {"avx512": "avx512vnni", "avx2": "avxvnni"}.get(self.isa) in self.features

    @property
    def byte_dot(self) -> DType | None:
        """Return the inputs' dtype in the processor's four-byte dot product, or None.

        The weights are int8 in each: x86's `vpdpbusd`, and Arm's `usdot` and `sdot`.
        """
        if self.vnni or "i8mm" in self.features:
            return UINT8
        return INT8 if "dotprod" in self.features else None

    @property
    def bfloat16_dot(self) -> bool:
        """Return whether a dot product of bfloat16 pairs is faster than two multiply-adds.

        That holds on AMD's cores, which SSE4a identifies. On Intel's, `vdpbf16ps` is too slow.
        """
        return self.isa == "avx512" and self.features >= {"avx512bf16", "sse4a"}

    @property
    def matrix_unit(self) -> str | None:
        """Return the name of the matrix unit that kernels may use, or None."""
        if EMULATED_AMX in self.features:
            return "emulated AMX"
        return "AMX" if self.isa == "avx512" and self.features >= AMX else None

    @property
    def lacks_matrix_unit(self) -> str | None:
        """Return why a kernel for the matrix unit is unavailable, or None."""
        reason = "it needs the matrix unit, AMX, or OPKERNELS_AMX=emulated"
        return None if self.matrix_unit else reason

    @property
    def emulates_tiles(self) -> bool:
        return EMULATED_AMX in self.features


@functools.cache
def host() -> Target:
    """Return the host processor, after NUMBA_CPU_NAME, NUMBA_CPU_FEATURES and NUMBA_ENABLE_AVX."""
    from llvmlite import binding

    cpu = os.environ.get("NUMBA_CPU_NAME") or binding.get_host_cpu_name()
    features = os.environ.get("NUMBA_CPU_FEATURES")
    if features is None:
        try:
            features = "" if cpu == "generic" else binding.get_host_cpu_features().flatten()
        except RuntimeError:  # LLVM cannot list the features on every system.
            features = ""
    triple = binding.get_process_triple()
    if triple.startswith("x86") and os.environ.get("NUMBA_ENABLE_AVX", "").strip() == "0":
        # A final "-avx" also turns off all that builds on AVX, such as FMA.
        features = ",".join([*filter(None, features.replace("+avx", "-avx").split(",")), "-avx"])
    return Target(triple, cpu, features)


@functools.cache
def traits(threads: int) -> Traits:
    return Traits(host().isa, threads, _usable_features())


@functools.cache
def _usable_features() -> frozenset[str]:
    """Return the host's features, with AMX only if OPKERNELS_AMX and the system allow it."""
    choice, features = os.environ.get("OPKERNELS_AMX", "").strip().lower(), host().enabled
    if choice in ("", "on", "1"):
        if not (features >= AMX and _request_tiles()):
            return features - AMX
        return features | {SHARED_AMX} if _has_hyperthreads() else features
    if choice in ("off", "0", "emulated"):
        return features - AMX | ({EMULATED_AMX} if choice == "emulated" else set())
    raise ValueError(f"OPKERNELS_AMX must be on, off or emulated, not {choice!r}")


def _request_tiles() -> bool:
    """Ask Linux for the tiles. It grants them to all the process's threads, and to its forks."""
    arch_prctl, request_permission, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
    return (
        sys.platform == "linux"
        and ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0
    )


def _has_hyperthreads(root: Path = Path("/")) -> bool:
    """Return whether cores are shared. A large virtual machine's usually are, but may hide it."""
    if _words_in(root / "sys/devices/system/cpu/smt/active") == ["1"]:
        return True
    virtual_processors = _words_in(root / "proc/cpuinfo").count("hypervisor")
    return virtual_processors > _SMALL_MACHINE


def _words_in(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def streams(read: float, written: float) -> bool:
    """Return whether non-temporal stores pay off in a kernel that moves so many bytes.

    They do once the arrays overflow the cache. A small result costs little to stream, so it is
    streamed sooner, which leaves more of a shared cache to the source.
    """
    if host().cpu in ("skylake-avx512", "cascadelake", "cooperlake"):  # They are slow on these.
        return False
    return read + written > _cache_bytes() * (0.5 if 2 * written < read else 1)


@functools.cache
def _cache_bytes() -> float:
    """Return the size of the largest cache, or a guess if the system does not report it."""
    try:
        files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        return max(int(file.read_text().strip().removesuffix("K")) for file in files) << 10
    except (OSError, ValueError):
        return 32 << 20
