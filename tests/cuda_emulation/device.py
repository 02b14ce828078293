"""A CUDA device that runs the real kernels on the host, slowly, and checks each access.

    with emulated(80) as device:
        testing.Checker().explore(testing.kernels("cuda")[0], "cuda")

It emulates Turing and Ampere, but not Hopper's wgmma, TMA, clusters or dependent launch.
"""

import contextlib
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from opkernels._backends.cuda import driver
from opkernels._backends.cuda.traits import Traits
from opkernels._core.device import Device
from opkernels._runtime import discovery
from tests.cuda_emulation import compiler
from tests.cuda_emulation.launcher import KernelFault, launch
from tests.cuda_emulation.memory import Array

# With few processors, a small problem is enough to make a block take several tiles.
CARDS = {75: Traits(75, 2, 64 << 10), 80: Traits(80, 2, 163 << 10)}
_CUPY = SimpleNamespace(ndarray=Array)


def _real_class() -> type:
    """Its module is run and not imported, without `pinned`, so that no module keeps a fake CuPy."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", _CUPY)
        patch.setattr(sys.modules[driver.__package__], "pinned", SimpleNamespace(Ring=None), False)
        return runpy.run_path(str(Path(driver.__file__).with_name("device.py")))["CudaDevice"]


class EmulatedDevice(_real_class()):
    """`launched` collects the `Source` of each kernel that has run."""

    index, name, description, traits = 0, "cuda:0", "emulated card", None
    # There are no contexts, streams or graphs.
    selected, stream, record = Device.selected, Device.stream, Device.record
    new_stream, fence, read = Device.new_stream, Device.fence, Device.read
    can_wait = Device.can_wait
    seconds, fast_path, side_by_side = Device.seconds, Device.fast_path, Device.side_by_side

    def __init__(self, traits: Traits) -> None:
        self.traits, self.launched = traits, set()

    def empty(self, shape, dtype, like=None):
        return Array.empty(shape, dtype)

    def upload(self, host, like=None):
        self.write(host, array := Array.empty(host.shape, host.dtype))
        return array

    constant = upload

    def write(self, host, array):
        np.copyto(array.host, host)

    def download(self, array):
        return array.host.copy()

    def copy(self, src, dst):
        np.copyto(dst.host, src.host)

    def view(self, raw, offset, shape, dtype, strides):
        return raw.part(offset, shape, dtype, strides)

    def synchronize(self):
        """A launch has ended when it returns."""

    def text(self, source) -> str:
        """A test can replace this to plant a fault."""
        return source.text()

    def launcher(self, source, blocks, threads, shared_bytes=0, dependent=False, cluster=1):
        if shared_bytes > self.traits.shared_bytes or cluster > 1:
            raise KernelFault(f"the card has too little shared memory or no clusters for {source}")
        kernel = compiler.kernel(self.text(source), source.function, self.traits.capability)

        def run(argument: bytes) -> None:
            self.launched.add(source)
            launch(kernel, blocks, threads, shared_bytes, argument)

        return run


@contextlib.contextmanager
def emulated(capability: int = 80) -> Iterator[EmulatedDevice]:
    """Within this, "cuda" names an emulated card, and its arrays pass for CuPy's."""
    device, real = EmulatedDevice(CARDS[capability]), discovery.backend
    backend = SimpleNamespace(
        ARRAY=Array, devices=lambda: [device], default=lambda: device, home=lambda array: device
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(discovery, "backend", lambda kind: backend if kind == "cuda" else real(kind))
        patch.setitem(sys.modules, "cupy", _CUPY)
        yield device
