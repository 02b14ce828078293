import os
import shutil
import sys

import pytest

from tests.cuda_emulation.device import emulated


@pytest.fixture
def card(request):
    """An emulated card, which "cuda" then names. It is sm_80 unless the test gives another."""
    if sys.platform != "linux" or not shutil.which("g++"):
        assert not os.environ.get("CI"), "CI must run the CUDA emulation, which needs g++"
        pytest.skip("needs g++ on Linux")
    if "cupyx" in sys.modules:
        pytest.skip("the real CuPy imports lazily, and would find the emulation's stand-in")
    with emulated(getattr(request, "param", 80)) as device:
        yield device
