"""Choices and tiles on small devices, from their descriptions."""

import numpy as np
import pytest

import opkernels
from bench import layers
from opkernels import conv2d, conv_direct, conv_fft, conv_gemm, conv_winograd, testing
from opkernels._backends.opencl.traits import Traits
from opkernels._core.kernel import choose, pin
from opkernels._runtime import discovery
from opkernels._runtime.registry import problem_of
from opkernels.conv2d.choice import kernels as conv_kernels

KIB, MIB = 1 << 10, 1 << 20
DEVICES = {
    "an old phone": Traits(False, 2, 4, 64, 16 * KIB, 64 * MIB),
    "a phone": Traits(False, 12, 4, 256, 32 * KIB, 256 * MIB),
    "a laptop's GPU": Traits(False, 24, 1, 256, 64 * KIB, 1024 * MIB),
    "an H100": Traits(False, 132, 1, 1024, 48 * KIB, 20_000 * MIB),
    "a CPU with little local memory": Traits(True, 4, 8, 8192, 32 * KIB, 512 * MIB),
    "a CPU with groups of one": Traits(True, 8, 4, 1, 32 * KIB, 512 * MIB),
    "a CPU with AVX-512": Traits(True, 16, 16, 4096, 2048 * KIB, 8192 * MIB),
}
H100, PHONE, SERVER = DEVICES["an H100"], DEVICES["an old phone"], DEVICES["a CPU with AVX-512"]


def problem(shape, weight, **settings):
    groups = shape[3] // weight[1]
    param = conv2d.Param(np.zeros(weight, "e"), groups=groups, layout="NHWC", **settings)
    return problem_of(param, shape, "f")


@pytest.mark.parametrize("name", DEVICES)
def test_every_layer_finds_room_in_the_devices_own_schedule(name):
    traits = DEVICES[name]
    for layer in layers.load()[::7]:
        weight = (layer.c_out, layer.c_in // layer.groups, layer.kh, layer.kw)
        p = problem((4, layer.h, layer.w, layer.c_in), weight, padding=layer.padding)
        kernel = choose(conv_kernels(), p, "opencl", traits)
        assert kernel.name.split("_")[1] == ("cpu" if traits.is_cpu else "gpu"), layer.name


@pytest.mark.parametrize("traits", [H100, PHONE, SERVER], ids=["H100", "phone", "CPU"])
@pytest.mark.parametrize(
    ("shape", "weight", "settings", "algorithm"),
    [
        ((8, 48, 48, 256), (256, 256, 3, 3), {}, "winograd"),
        ((8, 48, 48, 128), (128, 128, 3, 3), {"stride": 2}, "gemm"),
        ((8, 48, 48, 96), (96, 1, 3, 3), {}, "direct_.pu_depthwise_3s1"),
        ((1, 3000, 3000, 1), (1, 1, 3, 3), {}, "direct"),
        ((1, 3000, 3000, 1), (1, 1, 31, 31), {}, "fft"),
    ],
)
def test_each_algorithm_wins_on_its_own_ground(traits, shape, weight, settings, algorithm):
    name = choose(conv_kernels(), problem(shape, weight, **settings), "opencl", traits).name
    assert name.startswith(algorithm.replace(".", "c" if traits.is_cpu else "g"))


def test_winograds_masks_count_towards_its_workspace():
    param = conv2d.Param(np.ones((16, 16, 3, 3, 3)), padding=1, layout="NDHWC")
    p = problem_of(param, (1, 512, 512, 512, 16), "f")
    kernel = pin("winograd_gpu_4x4_3x3", conv_kernels(), p, "opencl", H100)
    assert 200 * MIB < kernel.largest_buffer(p.as_planes(), H100) <= 256 * MIB


def test_a_cpus_choice_does_not_depend_on_its_cores():
    for layer in layers.load()[::11]:
        p = problem((1, layer.h, layer.w, 48), (layer.c_out, 48, layer.kh, layer.kw))
        cpus = (SERVER._replace(processors=n) for n in (1, 3, 64))
        assert len({choose(conv_kernels(), p, "opencl", cpu) for cpu in cpus}) == 1


@pytest.mark.parametrize(
    ("kernel", "limits", "reason"),
    [
        ("gemm_gpu_16x16_by_256", {}, "work-groups of 256, and the limit is 64"),
        ("gemm_gpu_128x128_by_256", {"max_group_size": 256}, "lacks the registers"),
        ("fft_gpu_8192", {}, "32800 bytes of local memory, of 16384"),
        ("winograd_gpu_4x4_3x3", {"max_group_size": 32}, "work-groups of 64"),
        ("winograd_gpu_4x4_3x3", {"buffer_bytes": 8 * MIB}, "a buffer of 9437184 bytes"),
    ],
)
def test_refusals_name_the_limit(kernel, limits, reason):
    p = problem((1, 20, 20, 256), (256, 256, 3, 3))
    with pytest.raises(opkernels.UnsupportedError, match=reason):
        pin(kernel, conv_kernels(), p, "opencl", PHONE._replace(**limits))


@pytest.fixture
def described(opencl, monkeypatch):
    """Makes the device at hand report other limits."""
    device = discovery.find(opencl)
    return lambda **limits: monkeypatch.setattr(device, "_traits", device.traits._replace(**limits))


@pytest.mark.parametrize("package", [conv_winograd, conv_fft], ids=["winograd", "fft"])
def test_tiles_go_in_batches_that_fit_a_buffer(opencl, described, plans, rng, package):
    described(buffer_bytes=MIB)
    x, residual = (rng.standard_normal((3, n, 101, 150), np.float32) for n in (4, 2))
    param = package.Param(rng.standard_normal((2, 4, 3, 3)), padding=1)
    for plan in plans(x, param, opencl, package.__name__.split("_")[1]):
        assert plan.workspace <= MIB
        y = plan(x, residual=residual)
        testing.assert_conv_close(y, x, param, residual, kernel=plan.kernel)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_a_cpus_blocks_change_no_bit(opencl, described, plans, rng, layout):
    sizes = {"N": 2, "C": 150, "H": 23, "W": 19}
    x = rng.standard_normal([sizes[axis] for axis in layout], np.float32)
    param = conv2d.Param(rng.standard_normal((70, 150, 3, 3)), padding=1, layout=layout)
    results, room = [], discovery.find(opencl).traits.local_bytes
    for processors, local_bytes in (1, room), (5, room), (64, min(room, 32 * KIB)):
        described(processors=processors, local_bytes=local_bytes)
        found = plans(x, param, opencl, ("gemm_cpu", "winograd_cpu_4x4"))
        results.append([plan(x).tobytes() for plan in found])
    assert results[0] == results[1] == results[2]
    testing.assert_conv_close(found[-1](x), x, param)


def test_a_build_that_allows_only_small_groups_leads_to_another(
    opencl, described, monkeypatch, rng
):
    """As on a phone, whose limit for a kernel falls as it needs more registers."""
    device = discovery.find(opencl)
    described(**H100._asdict())
    x = rng.standard_normal((1, 7, 7, 512), np.float32)
    param = conv2d.Param(rng.standard_normal((32, 512, 1, 1)), layout="NHWC")
    greedy = conv_gemm.plan(x.shape, x.dtype, param, opencl).kernel
    assert not greedy.endswith("by_64")
    build = device._program

    def limited(source):
        monkeypatch.setattr(program := build(source), "max_group_size", 64)
        return program

    monkeypatch.setattr(device, "_program", limited)
    for operator in (conv2d, conv_direct):
        testing.assert_conv_close(operator.op(x, param, opencl), x, param)
    with pytest.raises(opkernels.UnsupportedError, match="lacks the registers"):
        conv2d.plan(x.shape, x.dtype, param, opencl, kernel=greedy)


def test_a_plan_for_more_than_2_to_the_31_pixels(opencl):
    param = conv2d.Param(np.ones((1, 1, 1, 1)), layout="NHWC")
    shape = (3, 30000, 30000, 1)
    assert conv_gemm.plan(shape, "float32", param, opencl).out_shape == shape


@pytest.mark.exhaustive
@pytest.mark.xdist_group("memory")
@pytest.mark.parametrize(
    ("kernel", "layout", "channels"),
    [
        ("gemm_cpu_6x16", "NCHW", 1), ("gemm_gpu_32x32_by_128", "NHWC", 1),
        ("gemm_gpu_32x32_by_128", "NCHW", 1024), ("winograd_cpu_4x4_3x3", "NHWC", 1),
        ("winograd_gpu_4x4_3x3", "NHWC", 1024), ("fft_cpu_4096", "NCHW", 1),
        ("fft_gpu_4096", "NHWC", 1), ("direct_cpu_3s1_7x8x1", "NCHW", 1024),
        ("direct_gpu_2x1x4_by_64", "NCHW", 1), ("direct_cpu_depthwise_3s1_7x8", "NHWC", 1024),
        ("direct_gpu_depthwise_3s1_4x4", "NHWC", 1024),
    ],
)  # fmt: skip
def test_more_than_2_to_the_31_elements(opencl, much_memory, kernel, layout, channels):
    """With many input channels, the source is as large, and the layer is in groups."""
    batch, outs, side, dtype = 33, 1024, 256, "float32" if kernel.startswith("fft") else "float16"
    devices = (discovery.find(name) for name in opkernels.devices() if name.startswith(opencl))
    roomy = [
        d for d in devices if d.traits.is_cpu == ("cpu" in kernel) and d.traits.buffer_bytes > 9e9
    ]
    if not roomy:
        pytest.skip("needs a device of that kind with buffers of 9 GB")
    groups = 1 if channels == 1 else 1024 if kernel.startswith("direct") else 128
    weight = np.zeros((outs, channels // groups, 3, 3))
    weight[:, -1, 1, 1] = np.arange(outs) - 512
    param = conv2d.Param(weight, padding=1, groups=groups, layout=layout)
    images = (np.arange(batch * side * side) % 3).reshape(batch, side, side).astype(dtype)
    sizes = {"N": batch, "C": channels, "H": side, "W": side}
    x = np.zeros([sizes[axis] for axis in layout], dtype)
    x[-1] = np.expand_dims(images, layout.index("C"))[-1]
    plan = conv2d.plan(x.shape, dtype, param, roomy[0].name, kernel=kernel)
    last = plan(opkernels.to_device(x, plan.device))[-1].get()
    last = last if layout == "NHWC" else last.transpose(1, 2, 0)
    assert np.abs(last[-8:] - images[-1, -8:, :, None] * weight[:, -1, 1, 1]).max() < 0.01
