"""This runs under QEMU: guest.py HOST_PYTHON EXAMPLES DTYPE:PATTERN ...

Compiling there takes minutes, so the host's Python builds each kernel for the guest's processor.
"""

import os
import pickle
import pkgutil
import re
import subprocess
import sys

import hypothesis
import numpy as np

from opkernels import conv_gemm, testing
from opkernels._backends.cpu import compiler, target
from opkernels._core import helpers

python, examples, *wanted = sys.argv[1:]
builder = subprocess.Popen(
    [python, "-c", helpers._SERVE], stdin=subprocess.PIPE, stdout=subprocess.PIPE,
    env={k: v for k, v in os.environ.items() if not k.startswith(("NUMBA_CPU", "PYTHONPATH"))},
)  # fmt: skip
builder.stdin.write(pickle.dumps(os.environ["HOST_PATH"].split(os.pathsep)))


class ObjectCode:
    """On the host, this is unpickled as the real `compiler.object_code`."""

    def __reduce__(self):
        return pkgutil.resolve_name, (f"{compiler.__name__}:object_code",)

    def __call__(self, *job):
        print("built", *job[:2], flush=True)
        builder.stdin.write(pickle.dumps((self, job)))
        builder.stdin.flush()
        return pickle.load(builder.stdout)


def explore(kernel, dtype):
    @hypothesis.settings(
        max_examples=int(examples), derandomize=True, deadline=None, database=None,
        phases=[hypothesis.Phase.generate], suppress_health_check=list(hypothesis.HealthCheck),
    )  # fmt: skip
    @hypothesis.given(testing.cases(kernel, "cpu").filter(lambda c: dtype in ("any", c.dtype)))
    def check(case):
        testing.Checker().check(kernel, "cpu", case)

    check()


compiler.object_code, compiler._cache_key = ObjectCode(), lambda *key: ("absent", key)
assert target.host().isa == "neon"
for dtype, pattern in (each.split(":") for each in wanted):
    for kernel in testing.kernels("cpu"):
        if re.fullmatch(pattern, kernel.name) and dtype in ("any", *kernel.dtypes):
            explore(kernel, dtype)
            print("passed", kernel.name, flush=True)

# Its weights fit int8, so a dot product takes it. The build is put off, and called through a stub.
compiler.MAX_HELPERS, rng = 0, np.random.default_rng(0)
x, weight = rng.integers(0, 256, (1, 9, 9, 20), "B"), rng.integers(-128, 128, (19, 20, 3, 3), "b")
layer = conv_gemm.Param(weight, layout="NHWC", quant=conv_gemm.Quant((1, 9), (5e-4, 0), (1, 128)))
with compiler.together(2):
    plan = conv_gemm.plan(x.shape, x.dtype, layer)
testing.assert_conv_close(plan(x), x, layer)
builder.communicate()
