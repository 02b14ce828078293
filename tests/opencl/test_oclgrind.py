"""Kernels under Oclgrind, which finds races, and stray or misaligned accesses."""

import itertools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import opkernels
from opkernels import (
    conv2d,
    cumsum,
    elementwise,
    group_norm,
    layer_norm,
    lrn,
    matmul,
    pad,
    pool,
    preprocess,
    reduce,
    resize,
    softmax,
    testing,
    transpose,
    ufunc,
    unpool,
)
from opkernels._core import sources
from opkernels._core.tensor import Quantisation
from opkernels._kernels.strided import bytewise
from opkernels._runtime import discovery


def under_oclgrind(*arguments, options=()):
    """Runs this file as a program, and gives what it printed and what Oclgrind did."""
    if not shutil.which("oclgrind"):
        assert not os.environ.get("CI"), "CI must run Oclgrind"
        pytest.skip("needs Oclgrind")
    command = ["oclgrind", "--data-races", *options, sys.executable, __file__, *arguments]
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "PYOPENCL_NO_CACHE": "1"}
    done = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr[-3000:]
    # Its compiler ignores -w, and prints a count of its remarks on style.
    return done.stdout.split(), re.sub(r"(?m)^\d+ warnings? generated\.$", "", done.stderr)


@pytest.mark.long
@pytest.mark.parametrize("algorithm", ["gemm", "winograd", "fft", "direct"])
def test_no_race_or_stray_access(algorithm):
    ran, report = under_oclgrind(algorithm, options=["--local-mem-size", str(1 << 19)])
    assert not report.strip(), report[:3000]
    everything = (k for k in conv2d.choice.kernels() if k.device == "opencl")
    assert set(ran) == {k.name for k in everything if k.name.startswith(algorithm)} - set(SAME_CODE)


def test_deeper_paths():
    ran, report = under_oclgrind("deeper")
    assert not report.strip(), report[:3000]
    assert len(ran) == 5


def test_the_other_operators():
    ran, report = under_oclgrind("others")
    assert not report.strip(), report[:3000]
    assert set(ran) == {
        "strided_runs", "window_runs", "normalise_lines", "normalise_shared_lines",
        "layer_norm_teams", "group_norm_teams", "reduce_teams", "strided_ufunc_runs",
        "strided_byte_runs",
    }  # fmt: skip


def test_matrix_products():
    ran, report = under_oclgrind("products")
    assert not report.strip(), report[:3000]
    assert set(ran) == {"matmul_cpu_24x64", "matmul_gpu_64x64", "matmul_gpu_32x32"}


def test_resampling():
    ran, report = under_oclgrind("resampling")
    assert not report.strip(), report[:3000]
    assert set(ran) == {"resample_pixels", "resample_columns"}


def test_a_phones_limits_are_kept():
    options = ["--local-mem-size", "16384", "--max-wgsize", "64"]
    ran, report = under_oclgrind("gemm_gpu,gemm_cpu_6x16,fft_gpu,direct_gpu_4", options=options)
    assert not report.strip(), report[:3000]
    assert {"gemm_gpu_32x32_by_64", "fft_gpu_1024", "direct_gpu_4x1x1_by_256"} <= set(ran)


def test_planted_faults_are_found(tmp_path):
    (tmp_path / "kernels_cl").mkdir()
    (tmp_path / "kernels_cl/bad.cl").write_text(
        "kernel void bad(global int* a, long at) { a[0] = get_global_id(0), a[1] = a[99]; }"
    )
    _, report = under_oclgrind("planted", str(tmp_path))
    assert "data race" in report
    assert "Invalid read" in report


SAME_CODE = ["fft_cpu_16384", "fft_cpu_65536", "fft_gpu_8192"]  # as smaller ones, and slow here


def check(kernel, dtype, layout, channels, rng):
    """Each array is a whole buffer, so that Oclgrind knows its ends. A NaN brings in repairs."""
    needs, depthwise = kernel.needs, kernel.needs.get("depthwise")
    (rows, stride, _), (columns, _, _) = (needs.get(axis, (3, 1, 1)) for axis in "yx")
    deep = kernel.name.startswith("gemm")  # so that it takes several steps
    groups, ins, outs = (20, 1, 1) if depthwise else (1, channels * (1 + deep), 3 + 2 * deep)
    row = needs.get("row")
    shape = (21, 19, 1, 1) if row else (groups * outs, ins, rows or 2, columns or 2)
    ins = shape[1]
    quant = conv2d.Quant((1, 3), (0.1, 0), (1, 128)) if dtype == "uint8" else None
    weight = rng.integers(-9, 9, shape).astype(np.int8 if quant else float)
    param = conv2d.Param(
        weight, stride=stride, padding="same", groups=groups, layout=layout, quant=quant
    )
    sizes = {"N": 1, "C": groups * ins, "H": 8, "W": 9} | ({"H": 1, "W": 1} if row else {})
    x = rng.integers(0, 9, [sizes[axis] for axis in layout]).astype(dtype)
    if not quant:
        x.flat[5] = np.nan
    plan = conv2d.plan(x.shape, dtype, param, "opencl", kernel=kernel.name)
    extras = {} if quant else {"residual": np.ones(plan.out_shape, dtype)}
    y = plan(opkernels.to_device(x, "opencl"), **extras)
    testing.assert_conv_close(y, x, param, **extras, cancelling=True, kernel=kernel.name)


def check_deeper_paths(rng):
    """A second chunk or slab of the depth, groups, dilation, and tiles that miss the padding."""
    for kernel, shape, weight, settings in [
        ("gemm_cpu_6x16", (2, 60, 2, 2), (2, 30, 3, 3), {"groups": 2}),
        ("gemm_gpu_32x32_by_64", (2, 60, 2, 2), (2, 30, 3, 3), {"groups": 2, "dilation": 2}),
        ("winograd_cpu_2x2_3x3", (2, 66, 2, 2), (17, 66, 3, 3), {}),
        ("direct_cpu_3x8x4", (2, 2, 9, 20), (2, 1, 2, 2), {"groups": 2, "dilation": 2}),
        ("direct_cpu_7x8x1", (2, 1, 9, 35), (1, 1, 3, 3), {"stride": (2**30, 2)}),
    ]:
        x = rng.standard_normal(shape, np.float32)
        param = conv2d.Param(rng.standard_normal(weight), padding="same", **settings)
        y = conv2d.plan(shape, x.dtype, param, "opencl", kernel=kernel)(x)
        testing.assert_conv_close(y, x, param, kernel=kernel)
        print(kernel)


def check_the_other_operators(rng):
    x = rng.standard_normal((2, 3, 4, 7), np.float32)
    indices = pool.op(x, pool.Param("argmax", 2, layout="NHWC"), "reference")
    for operator, param, src, kernel in [
        (elementwise, elementwise.Param("multiply", "tanh"), (x, x[0, 0, 0].copy()), None),
        (transpose, transpose.Param((0, 3, 1, 2), dtype="float16"), x, None),
        (pad, pad.Param([(0, 0), (0, 0), (2, 1), (1, 2)], mode="reflect"), x, None),
        (pool, pool.Param("average", 3, stride=1, padding=1, layout="NHWC"), x, None),
        (pool, pool.Param("argmax", 2, ceil_mode=True), x, None),
        (unpool, unpool.Param(2, layout="NHWC"), (x[:, :1, :2].copy(), indices), None),
        (ufunc, ufunc.Param("less"), (x, x[0, 0, 0].copy()), None),
        (ufunc, ufunc.Param("cast", dtype="int64"), x, None),
        (lrn, lrn.Param(axis=-1), x, None),
        (layer_norm, layer_norm.Param(axis=2), x, "layer_norm_teams"),
        (group_norm, group_norm.Param(1, activation="silu"), x, "group_norm_teams"),
        (reduce, reduce.Param("l2", (0, 1, 3)), x, "reduce_teams"),
        (cumsum, cumsum.Param(0, reverse=True), x.reshape(-1, 3), "reduce_teams"),
        (softmax, softmax.Param(), x[:1, :1], "normalise_shared_lines"),
    ]:
        shape = [a.shape for a in src] if isinstance(src, tuple) else src.shape
        plan = operator.plan(shape, x.dtype, param, "opencl", kernel=kernel)
        y = opkernels.to_host(plan(opkernels.to_device(src, "opencl")))
        np.testing.assert_allclose(y, operator.op(src, param, "reference"), 1e-5, 1e-6)
        print(plan.kernel)
    plan = bytewise.OPERATOR.plan(
        x.shape, x.dtype, bytewise.quantise(Quantisation(0.02, 9)), "opencl", None
    )
    y = opkernels.to_host(plan(opkernels.to_device(x, "opencl")))
    assert np.array_equal(y, np.clip(np.rint(x / np.float32(0.02)) + 9, 0, 255))
    print(plan.kernel)


def check_products(rng):
    a, b = (rng.integers(-9, 9, shape).astype("f") for shape in ((2, 7, 19), (19, 17)))
    for kernel, flip in itertools.product(testing.kernels("opencl", "gemm"), (False, True)):
        src = tuple(x.swapaxes(-1, -2).copy() if flip else x for x in (a, b))
        param = matmul.Param(transpose_a=flip, transpose_b=flip)
        plan = matmul.plan([x.shape for x in src], "f", param, "opencl", kernel=kernel.name)
        assert np.array_equal(opkernels.to_host(plan(opkernels.to_device(src, "opencl"))), a @ b)
        print(kernel)


def check_resampling(rng):
    """Words are read at both ends of each plane."""
    device = discovery.find("opencl")
    device._traits = device._traits._replace(is_cpu=True)  # or it is not offered the CPUs' kernel
    for kernel in testing.kernels("opencl", "resample"):
        for operator, param, shape in [
            (resize, resize.Param((3, 19), method="cubic"), (4, 9, 3)),
            (preprocess, preprocess.Param((5, 17), source="I420", fit="letterbox"), (6, 8)),
        ]:
            x = rng.integers(0, 256, shape, np.uint8)
            y = operator.plan(shape, x.dtype, param, "opencl", kernel=kernel.name)(x)
            np.testing.assert_allclose(y.astype(float), operator.op(x, param, "reference"), atol=1)
        print(kernel)


def main(names):
    rng = np.random.default_rng(0)
    kernels = [k for k in testing.kernels("opencl", "conv") if k.name.startswith(names)]
    for i, kernel in enumerate(k for k in kernels if k.name not in SAME_CODE):
        forms = [("NHWC", 4), ("NCHW", 1)][: 2 - ("packs" in kernel.needs)]
        if kernel.needs.get("depthwise") and "packs" not in kernel.needs:
            forms = forms[1:]
        if kernel.name.startswith("winograd"):  # they are many, and differ only in their matrices
            forms = [forms[i // 2 % 2]]
        for j, form in enumerate(forms):
            check(kernel, kernel.dtypes[(i + j) % len(kernel.dtypes)], *form, rng)
        print(kernel)


if __name__ == "__main__" and sys.argv[1] == "planted":
    sources.PACKAGE, device = Path(sys.argv[2]), discovery.find("opencl")
    array = opkernels.to_device(np.zeros(2, np.int32), "opencl")
    device.launcher(sources.Source.of("bad.cl"), 64)(array.queue, [array], [])
    device.synchronize()
elif __name__ == "__main__" and sys.argv[1] == "deeper":
    check_deeper_paths(np.random.default_rng(0))
elif __name__ == "__main__" and sys.argv[1] == "others":
    check_the_other_operators(np.random.default_rng(0))
elif __name__ == "__main__" and sys.argv[1] == "products":
    check_products(np.random.default_rng(0))
elif __name__ == "__main__" and sys.argv[1] == "resampling":
    check_resampling(np.random.default_rng(0))
elif __name__ == "__main__":
    main(tuple(sys.argv[1].split(",")))
