"""The matrix unit is used where the system allows it, and shared with the rest of a process."""

import numpy as np
import pytest

from opkernels import conv2d
from opkernels._backends.cpu import compiler, target
from opkernels._backends.host import CPU
from opkernels._core import activations, dtypes
from opkernels._core.kernel import choose
from opkernels._kernels.conv.cpu.tile_formats import format_of
from opkernels._runtime.registry import problem_of
from opkernels.cli import main
from opkernels.conv2d.choice import kernels as conv_kernels
from opkernels.conv_gemm.cpu import amx

XEON = target.Target(
    "x86_64-unknown-linux-gnu",
    "sapphirerapids",
    "+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512vnni,+avx512bf16,+amx-tile,+amx-bf16,+amx-int8",
)
PRELUDE = """
import numpy as np
from opkernels import conv2d
x, param = np.ones((1, 20, 20, 64), "f"), conv2d.Param(np.ones((64, 64, 3, 3)), layout="NHWC")
def works():
    return bool((conv2d.plan(x.shape, x.dtype, param, kernel="gemm_amx")(x) == 576).all())
"""


@pytest.mark.parametrize(
    ("variable", "granted", "wanted"),
    [
        ("", True, "AMX"),
        ("", False, None),
        (" OFF", True, None),
        ("0", True, None),
        ("emulated", False, "emulated AMX"),
    ],
)
def test_the_system_and_the_variable_decide(monkeypatch, variable, granted, wanted):
    monkeypatch.setattr(target, "host", lambda: XEON)
    monkeypatch.setattr(target, "_request_tiles", lambda: granted)
    monkeypatch.setenv("OPKERNELS_AMX", variable)
    traits = target.Traits("avx512", 1, target._usable_features.__wrapped__())
    param = conv2d.Param(np.zeros((64, 64, 1, 1)), layout="NHWC")
    kernel = choose(
        conv_kernels(), problem_of(param, (1, 56, 56, 64), dtypes.BFLOAT16), "cpu", traits
    )
    assert (traits.matrix_unit, "amx" in kernel.name) == (wanted, bool(wanted))


def test_a_misspelt_variable_is_refused(monkeypatch):
    monkeypatch.setenv("OPKERNELS_AMX", "emulate")
    with pytest.raises(ValueError, match="must be on, off or emulated, not 'emulate'"):
        target._usable_features.__wrapped__()


def test_a_pinned_kernel_says_what_it_needs(with_features):
    with_features(remove=[*target.AMX, target.EMULATED_AMX])
    with pytest.raises(ValueError, match="needs the matrix unit"):
        conv2d.plan((1, 1, 3, 3), "float32", conv2d.Param(np.ones((1, 1, 1, 1))), kernel="gemm_amx")


def test_an_emulation_has_tunings_of_its_own(with_features):
    with_features(remove=[target.EMULATED_AMX])
    plain = CPU.model
    with_features(add=[target.EMULATED_AMX])
    assert "AMX" not in plain
    assert CPU.model == f"{plain} and emulated AMX"


def test_the_command_names_the_unit(emulated, capsys):
    assert main(["devices"]) == 0
    assert " and emulated AMX, " in capsys.readouterr().out.splitlines()[0]


@pytest.mark.parametrize(
    ("shape", "weight", "dtype", "wanted"),
    [
        ((1, 28, 28, 128), (128, 128, 3, 3), "bfloat16", "gemm_amx"),
        ((1, 224, 224, 3), (32, 3, 3, 3), "bfloat16", "gemm_amx"),
        ((1, 28, 28, 40), (72, 40, 1, 1), "bfloat16", "gemm_amx"),
        ((1, 28, 28, 256), (512, 256, 1, 1), "float32", "gemm_amx"),
        ((1, 28, 28, 256), (512, 256, 1, 1), "float16", "gemm_amx"),
        ((1, 224, 224, 3), (32, 3, 3, 3), "float32", "gemm_avx512"),  # Splitting costs too much.
        ((1, 28, 28, 96), (96, 1, 3, 3), "bfloat16", "direct_depthwise"),
    ],
)
def test_the_cost_model_chooses_between_the_units(shape, weight, dtype, wanted):
    param = conv2d.Param(np.zeros(weight), groups=shape[3] // weight[1], layout="NHWC")
    p = problem_of(param, shape, dtype)
    (kernel,) = {choose(conv_kernels(), p, "cpu", XEON.traits(threads)) for threads in (1, 16)}
    assert kernel.name.startswith(wanted)


@pytest.mark.parametrize(
    ("dtype", "wanted"), [("float32", "gemm_avx512"), ("bfloat16", "gemm_amx")]
)
def test_hyperthreads_keep_float32_off_the_unit(monkeypatch, dtype, wanted):
    monkeypatch.setattr(target, "host", lambda: XEON)
    monkeypatch.setattr(target, "_request_tiles", lambda: True)
    monkeypatch.setattr(target, "_has_hyperthreads", lambda: True)
    monkeypatch.delenv("OPKERNELS_AMX", raising=False)
    traits = target.Traits("avx512", 1, target._usable_features.__wrapped__())
    param = conv2d.Param(np.zeros((512, 256, 1, 1)), layout="NHWC")
    p = problem_of(param, (1, 28, 28, 256), dtype)
    assert choose(conv_kernels(), p, "cpu", traits).name.startswith(wanted)


@pytest.mark.parametrize(
    ("active", "flags", "processors", "wanted"),
    [
        ("1", "amx_tile", 2, True),
        ("0", "amx_tile", 64, False),
        ("0", "hypervisor amx_tile", 2, False),
        ("0", "hypervisor amx_tile", 16, True),
        (None, "amx_tile", 16, False),
    ],
)
def test_which_machines_count_as_having_hyperthreads(tmp_path, active, flags, processors, wanted):
    for folder in "proc", "sys/devices/system/cpu/smt":
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "proc/cpuinfo").write_text(f"flags\t\t: fpu {flags}\n\n" * processors)
    if active:
        (tmp_path / "sys/devices/system/cpu/smt/active").write_text(f"{active}\n")
    assert target._has_hyperthreads(tmp_path) == wanted


@pytest.mark.parametrize(
    ("dtype", "instruction"),
    [
        (dtypes.BFLOAT16, "tdpbf16ps"),
        pytest.param(dtypes.UINT8, "tdpbusd", marks=pytest.mark.exhaustive),
    ],
)
def test_the_real_instructions_compile_anywhere(dtype, instruction):
    constants = "avx512", dtype, format_of(dtype, "exact"), activations.BASIC, False
    text = compiler.assembly(amx.FACTORY, constants, XEON)
    assert all(name in text for name in (instruction, "sttilecfg", "tileloadd", "tilestored"))


def test_earlier_threads_and_forked_children(hardware, python):
    program = """
import os, threading
from concurrent.futures import ThreadPoolExecutor
earlier = ThreadPoolExecutor(1)
earlier.submit(int).result()
"""
    rest = """
print(works(), earlier.submit(works).result(), flush=True)
if not (child := os.fork()):
    os._exit(7 * works())
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
    assert python(program + PRELUDE + rest).split() == ["True", "True", "7"]


def test_beside_pytorch_and_openvino(hardware, python):
    """oneDNN gives its tiles other shapes than ours, in the same thread."""
    for library in "torch", "openvino":
        pytest.importorskip(library)
    rest = """
import torch
from bench import cpu_runtimes
torch.set_num_threads(1)
images = np.ones((1, 40, 7, 7), "f")
layer = conv2d.Param(np.ones((24, 40, 1, 1), "f"), np.zeros(24, "f"))
model = cpu_runtimes._float_model(images.shape, layer)
peer = cpu_runtimes.openvino_call(model, images, precision=None)
a, b = torch.ones(70, 40, dtype=torch.bfloat16), torch.ones(40, 24, dtype=torch.bfloat16)
print(all(works() and (a @ b == 40).all() and works() and (peer() == 40).all() for _ in range(20)))
"""
    assert python(PRELUDE + rest) == "True"
