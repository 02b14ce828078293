"""This module says whether a card, its driver and NVRTC can work together."""

from collections.abc import Collection

MIN_CAPABILITY, MIN_NVRTC = 75, (12, 0)
# This is the first NVRTC to know each capability that MIN_NVRTC does not.
_FIRST_NVRTC = {100: (12, 8), 101: (12, 8), 120: (12, 8), 103: (12, 9), 121: (12, 9), 110: (13, 0)}


def refusal(
    capability: int, nvrtc: tuple[int, int], known: Collection[int], driver: int
) -> str | None:
    """Return what is too old and what to install, or None if the card will work.

    `known` holds the capabilities that NVRTC compiles for. `driver` is 12040 for CUDA 12.4.
    """
    card, found = "compute capability {}.{}".format(*divmod(capability, 10)), _dotted(nvrtc)
    if capability < MIN_CAPABILITY:
        return (
            f"the card is too old: it has {card}, and the kernels need 7.5 (Turing) or later;"
            ' install the "opencl" extra to use it through OpenCL'
        )
    needed = _FIRST_NVRTC.get(capability, MIN_NVRTC)
    if nvrtc < needed or capability not in known:
        wanted = f"NVRTC {_dotted(needed)} or later" if nvrtc < needed else "a later NVRTC"
        package = "nvidia-cuda-nvrtc" + "-cu12" * (max(nvrtc, needed) < (13, 0))
        return (
            f"NVRTC {found} is too old for {card}, which needs {wanted}:"
            f" pip install --upgrade {package}"
        )
    if driver // 1000 < nvrtc[0]:
        return (
            f"the driver is too old: it runs CUDA {driver // 1000}.{driver % 1000 // 10}, and NVRTC"
            f" is {found}; install an NVIDIA driver for CUDA {nvrtc[0]}"
            + ', or the "cuda12" extra'
            * (driver // 1000 == 12)
        )
    return None


def _dotted(version: tuple[int, int]) -> str:
    return "{}.{}".format(*version)
