"""This module describes the processor that kernels are compiled for."""

import functools
import math
import os
from pathlib import Path
from typing import NamedTuple

LANES = {"avx512": 16, "avx2": 8, "neon": 4, "generic": 4}  # float32 values in a register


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
    return host().traits(threads)


@functools.cache
def streaming_bytes() -> float:
    """Return the size in bytes above which non-temporal stores pay off.

    That is the size of the largest cache, or a guess if the system does not report it.
    """
    # Non-temporal stores are slow on these cores.
    if host().cpu in ("skylake-avx512", "cascadelake", "cooperlake"):
        return math.inf
    try:
        files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        return max(int(file.read_text().strip().removesuffix("K")) for file in files) << 10
    except (OSError, ValueError):
        return 32 << 20
