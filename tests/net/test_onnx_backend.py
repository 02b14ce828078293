"""ONNX's own tests of single nodes, for every operator that has a rule."""

import functools
import os
import re
import warnings

import numpy as np
import onnx
import pytest

from opkernels import net
from opkernels._core.dtypes import BOOL, INTEGERS
from opkernels.net.lowering.context import RULES
from opkernels.net.lowering.segments import COUNTING_OPS

OPERATORS = {op for op in RULES if "." not in op} - {"Cast", "CastLike"}  # Theirs change types.
OPERATORS |= {*COUNTING_OPS, "Scatter", "Upsample", "Swish", "Gelu", "RMSNormalization"}
OPERATORS |= {"QLinearConv", "QLinearMatMul"}
OF_EVERY_DTYPE = {
    op
    for op in RULES
    if RULES[op].lower.__module__.endswith(
        ("arithmetic", "logic", "shapes", "reductions", "indexing", "quantised")
    )
} | {*COUNTING_OPS, "QLinearConv", "QLinearMatMul"}
# The limits that docs/models.md lists. Each of these must be refused, not answered wrongly.
BEYOND_THE_LIMITS = re.compile(
    r"test_(\w*training|dropout\w*mask"
    r"|gridsample_volumetric|maxunpool_export_4d|quantizelinear_(e\dm|u?int[24]$|float4))"
)
# Before version 1.24, onnx itself has wrong results for these.
CORRECTED = re.compile(
    r"test_(maxunpool_export_with_output_shape|resize_downsample_scales_\w+_align_corners)$"
)
# Here ONNX's stored result differs from ONNX Runtime's and PyTorch's, which we follow.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
UNCORRECTED = tuple(map(int, onnx.__version__.split(".")[:2])) < (1, 24)


@functools.cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        from onnx.backend.test.case.node import collect_testcases

        every = collect_testcases()
    floats = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)
    exact = tuple(onnx.helper.np_dtype_to_tensor_dtype(each.numpy) for each in (*INTEGERS, BOOL))
    return [
        case
        for case in every
        if [node.op_type in OPERATORS for node in case.model.graph.node] == [True]
        and case.model.graph.input[0].type.tensor_type.elem_type
        in floats
        + exact * (case.model.graph.node[0].op_type in OF_EVERY_DTYPE)
        + (onnx.TensorProto.DOUBLE,) * (case.model.graph.node[0].op_type == "Einsum")
        and not (UNCORRECTED and CORRECTED.match(case.name))
    ]


def narrowed(x):
    """Einsum's cases are in float64, which only the reference device has."""
    x = onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x
    return np.asarray(x, np.float32 if np.asarray(x).dtype == np.float64 else None)


def passes(case, device, path):
    onnx.save(case.model, path)
    model = net.compile(net.load(path), device)
    for inputs, outputs in case.data_sets:
        names = (value.name for value in case.model.graph.input)
        results = model(dict(zip(names, map(narrowed, inputs), strict=True)))
        results = results.values() if isinstance(results, dict) else [results]
        for result, wanted in zip(results, outputs, strict=True):
            np.testing.assert_allclose(result, narrowed(wanted), case.rtol, case.atol, strict=True)


@pytest.mark.xdist_group("backend")
def test_every_case(any_device, tmp_path, oracle):
    wrong, passed = {}, set()
    every = cases()
    if any_device == "opencl" and not os.environ.get("OPKERNELS_TEST_ALL"):
        firsts = {case.model.graph.node[0].op_type: case for case in reversed(every)}
        wanted = {"Conv", "Add", *sorted(firsts)[::5]}
        every = [
            firsts[op] for op in sorted(wanted) if not BEYOND_THE_LIMITS.match(firsts[op].name)
        ]
    for case in every:
        if BEYOND_THE_LIMITS.match(case.name):
            with pytest.raises(ValueError, match=f"{case.model.graph.node[0].op_type}|int[24],"):
                passes(case, any_device, tmp_path / "model.onnx")
            continue
        if case.name == DISPUTED:
            (inputs, _), *_ = case.data_sets
            case.data_sets = [(inputs, list(oracle(net.load(case.model), *inputs).values()))]
        try:
            passes(case, any_device, tmp_path / "model.onnx")
            passed.add(case.model.graph.node[0].op_type)
        except (AssertionError, ValueError) as error:
            wrong[case.name] = error
    assert not wrong
    assert passed >= (OPERATORS if every is cases() else {"Conv", "Add"})
