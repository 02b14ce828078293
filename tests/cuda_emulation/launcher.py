"""Launches a kernel on the emulator, and refuses what a driver would."""

import ctypes
from ctypes import byref, c_char_p, c_size_t

from tests.cuda_emulation import compiler, memory

MAX_BLOCKS, MAX_THREADS = 2**31 - 1, 1024


class KernelFault(AssertionError):
    """A kernel or its launch did what a card forbids."""


def launch(
    kernel: ctypes.PyDLL, blocks: int, threads: int, shared_bytes: int, argument: bytes
) -> None:
    if not (0 < blocks <= MAX_BLOCKS and 0 < threads <= MAX_THREADS):
        raise KernelFault(f"a grid cannot have {blocks} blocks of {threads} threads")
    if len(argument) != (size := kernel.emulator_argument_size()):
        raise KernelFault(f"the kernel takes {size} bytes, but was given {len(argument)}")
    start, end = (c_size_t * 2).in_dll(kernel, "emulator_image")
    image, arrays, offset = (c_size_t * 2)(start, end - start), memory.allocations(), c_size_t()
    run = compiler.emulator().emulator_launch
    run.restype = c_char_p
    if message := run(
        kernel.emulator_entry, image, int(blocks), int(threads), c_size_t(shared_bytes),
        argument, c_size_t(size), arrays.ctypes, len(arrays), byref(offset),
    ):  # fmt: skip
        raise KernelFault(f"{message.decode()}, at {compiler.place(kernel, offset.value)}")
