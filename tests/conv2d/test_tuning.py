import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from opkernels import cli, conv1d, conv2d, conv3d, net, testing
from opkernels._backends.host import CPU
from opkernels.conv2d import choice, tuning_file

SHAPE = (1, 12, 12, 16)
# What version 1 of the format holds. Every later release must read it.
VERSION_1 = """{"format": "opkernels tuning", "version": 1, "devices": {"cpu: MODEL": {
"float32 NHWC batch=1 size=12x12 in=16 out=16 groups=1 kernel=3x3 stride=1x1 dilation=1x1 \
padding=1,1,1,1 activation=relu precision=exact": {"kernel": "fft_2x", "seconds": 1e-05}}}}"""


@pytest.fixture
def param(rng):
    weight = rng.standard_normal((16, 16, 3, 3))
    return conv2d.Param(
        weight, rng.standard_normal(16), padding=1, activation="relu", layout="NHWC"
    )


@pytest.fixture
def file(tmp_path):
    yield tmp_path / "tuning.json"
    conv2d.use_tuning(None)


@pytest.fixture
def stored(file):
    file.write_text(VERSION_1.replace("MODEL", CPU.model))
    return file


def kernel(param, shape=SHAPE, device="cpu"):
    return conv2d.plan(shape, "float32", param, device).kernel


def test_the_winner_is_used_and_saved(device, param, file):
    times = conv2d.tune(SHAPE, "float32", param, device, file=file)
    assert len(times) > 1
    assert not param._packed  # the candidates' weights are gone
    assert list(times.values()) == sorted(times.values())
    assert kernel(param, device=device) == next(iter(times))
    assert list(tuning_file.load(file).values()) == [next(iter(times))]


def test_a_stored_file_overrules_the_cost_model(param, stored, threads):
    usual = kernel(param)
    assert conv2d.use_tuning(stored) == 1
    threads(3)
    assert kernel(param) == "fft_2x" != usual
    assert kernel(param, (2, 12, 12, 16)) != "fft_2x"
    conv2d.use_tuning(None)
    assert kernel(param) == usual


def test_a_later_run_finds_the_file(python, stored):
    program = """
import numpy as np
from opkernels import conv2d
param = conv2d.Param(np.ones((16, 16, 3, 3)), padding=1, activation="relu", layout="NHWC")
print(conv2d.plan((1, 12, 12, 16), "float32", param).kernel)
"""
    assert python(program, OPKERNELS_TUNING=str(stored)) == "fft_2x"


def test_the_default_file_is_in_the_cache_folder(monkeypatch, stored):
    monkeypatch.delenv("OPKERNELS_TUNING")
    monkeypatch.setenv("OPKERNELS_CACHE_DIR", str(stored.parent))
    monkeypatch.setattr(choice, "_tuning", None)
    assert list(choice.tuning().winners.values()) == ["fft_2x"]


@pytest.mark.parametrize(
    "change", [("fft_2x", "gone"), ("fft_2x", "winograd_2x2_5x5"), (CPU.model, "another")]
)
def test_a_winner_that_does_not_apply_is_passed_over_and_kept(param, stored, change):
    usual = kernel(param)
    stored.write_text(
        stored.read_text().replace(*change).replace('"version"', '"note": 7, "version"')
    )
    before = tuning_file.load(stored)
    conv2d.use_tuning(stored)
    assert kernel(param) == usual
    conv2d.tune((1, 5, 5, 16), "float32", param)
    assert before.items() < tuning_file.load(stored).items()
    assert json.loads(stored.read_text())["note"] == 7


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_windows_saved(stored, encoding):
    stored.write_bytes(stored.read_text().replace("\n", "\r\n").encode(encoding))
    assert conv2d.use_tuning(stored) == 1


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (VERSION_1[:90], "damaged"),
        ("\x89PNG\x00\xff", "not JSON"),
        ("[" * 10**5, "damaged"),
        ('{"name": "mine"}', "not a tuning file"),
        ("[1]", "not a tuning file"),
        (VERSION_1.replace('"version": 1', '"version": 2'), "version 2"),
        (VERSION_1.replace('"fft_2x"', "[]"), "names no kernel"),
        ('{"format": "opkernels tuning", "version": 1, "devices": {"cpu": 3}}', "damaged"),
    ],
    ids=lambda text: text[:12].encode().hex(),
)
def test_a_damaged_or_foreign_file_is_left_alone(param, file, content, reason):
    file.write_bytes(content.encode("latin-1"))
    with pytest.warns(UserWarning, match=reason):
        assert conv2d.use_tuning(file) == 0
    with pytest.warns(UserWarning, match="left alone"):
        times = conv2d.tune(SHAPE, "float32", param)
    assert kernel(param) == next(iter(times))
    assert file.read_bytes() == content.encode("latin-1")
    assert list(file.parent.iterdir()) == [file]


def test_writers_lose_nothing_and_readers_see_whole_files(python, file, recwarn):
    program = """
import os, pathlib
from opkernels.conv2d import tuning_file
for i in range(25):
    assert tuning_file.save(pathlib.Path(os.environ["FILE"]), ("d", f"{os.getpid()} {i}"), "k", 1)
"""
    done = threading.Event()

    def read():
        seen = 0
        while not done.wait(0.001):
            assert seen <= (seen := len(tuning_file.load(file)))

    with ThreadPoolExecutor(5) as pool:
        reader = pool.submit(read)
        try:
            list(pool.map(lambda _: python(program, FILE=str(file)), range(4)))
        finally:
            done.set()
        reader.result()
    assert len(tuning_file.load(file)) == 100
    assert not recwarn


def test_a_failed_write_keeps_the_old_file(monkeypatch, stored):
    def full(_):
        raise OSError(28, "No space left on device")

    before = stored.read_bytes()
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match=r"not saved .* No space"):
        tuning_file.save(stored, ("d", "p"), "k", 1)
    assert stored.read_bytes() == before


@pytest.mark.parametrize("fault", ["a wrong corner", "nothing written"])
def test_a_wrong_kernel_cannot_win(monkeypatch, param, file, fault):
    (wrong,) = (k for k in testing.kernels("cpu", "conv") if k.name == "winograd_2x2_3x3")
    prepare = type(wrong).prepare

    def faulty(self, problem, param, device):
        launch = prepare(self, problem, param, device)

        def bind(src, dst, *rest):
            if fault == "a wrong corner":
                launch.bind(src, dst, *rest)()
                dst[-1, -1, -1, -1] += 0.1
            return lambda: None

        return launch._replace(bind=bind) if self == wrong else launch

    monkeypatch.setattr(type(wrong), "prepare", faulty)
    with pytest.warns(UserWarning, match="winograd_2x2_3x3 is left out"):
        assert wrong.name not in conv2d.tune(SHAPE, "float32", param, file=file)


def test_wide_padding_does_not_fail_right_kernels(rng, recwarn, file):
    param = conv2d.Param(rng.standard_normal((128, 128, 3, 3)), padding=40, layout="NHWC")
    assert "winograd_2x2_3x3" in conv2d.tune((1, 4, 4, 128), "float32", param, file=file)
    assert not recwarn


def test_bad_arguments(param, file):
    with pytest.raises(ValueError, match="nothing to tune"):
        conv2d.tune(SHAPE, "float32", param, "reference", file=file)
    with pytest.raises(ValueError, match="nothing to tune"):
        conv2d.tune((0, 12, 12, 16), "float32", param, file=file)
    with pytest.raises(TypeError, match="param must be made by"):
        conv2d.tune(SHAPE, "float32", None, file=file)
    with pytest.raises(TypeError, match="file must be a path"):
        conv2d.use_tuning(3)
    assert not file.exists()


@pytest.mark.parametrize("dtype", ["float32", "float16", "uint8"])
def test_the_command(capsys, file, dtype):
    line = "tune --src 2x9x9x8 --weight 8,4,3,3 --layout NHWC --groups 2"
    line += " --padding 0,1,2,3 --stride 2x1"
    assert cli.main([*line.split(), "--dtype", dtype, "--file", str(file)]) == 0
    (((_, problem), winner),) = tuning_file.load(file).items()
    assert capsys.readouterr().out.split()[0] == winner
    assert problem.startswith(f"{dtype} NHWC batch=2 size=9x9 in=8 out=8 groups=2 kernel=3x3")
    assert "stride=2x1 dilation=1x1 padding=0,1,2,3" in problem


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("1x4x30 --weight 4x4x3 --padding 2,0", "dilation=1 padding=2,0 "),
        ("1x4x9x9 --weight 4x4x3x3 --padding 2,0", "padding=2,2,0,0 "),
        ("1x4x5x6x4 --weight 4x4x3x3x3 --padding 1x0x2 --layout NDHWC", "padding=1,1,0,0,2,2 "),
        ("1x4x9x9 --weight 4x4x3x3 --padding 1 --padding-mode reflect", "padding_mode=reflect"),
    ],
)
def test_the_command_takes_every_rank_and_border(file, line, words):
    assert cli.main(["tune", "--src", *line.split(), "--file", str(file)]) == 0
    ((_, problem),) = tuning_file.load(file)
    assert words in problem


def test_int8_is_tuned(rng, file):
    quant = conv2d.Quant(src=(0.02, 3), weight=(0.004, 0), dst=(0.05, 0))
    param = conv2d.Param(rng.integers(-99, 99, (8, 8, 3, 3), np.int8), quant=quant)
    times = conv2d.tune((1, 8, 9, 9), "int8", param, file=file)
    assert conv2d.plan((1, 8, 9, 9), "int8", param).kernel == min(times, key=times.get)


def test_a_quantised_model_with_a_table_and_a_residual_is_tuned(rng, file):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 19]> g (float[1, 8, 9, 9] x) => (y) {
            a = Conv(x, w) s = Sigmoid(a) b = Mul(a, s) c = Conv(b, w) d = Add(c, b)
            y = Conv(d, w)
        }
    """)
    weight = rng.standard_normal((8, 8, 1, 1), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    x = rng.standard_normal((1, 8, 9, 9), np.float32)
    before = (quantised := net.compile(net.quantize(net.load(model), [x], max_error=np.inf)))(x)
    assert len(quantised.tune(file=file)) == 3
    assert any(problem.startswith("uint8") for _, problem in tuning_file.load(file))
    np.testing.assert_allclose(quantised(x), before, 0, 1e-5 * before.max())  # It ends in float.


def test_the_command_names_what_is_wrong(capsys, file):
    line = ["tune", "--src", "1x4x9x9", "--file", str(file), "--weight"]
    assert cli.main([*line, "8x3x3x3"]) == 1
    assert "must have 3 channels" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        cli.main([*line, "8x4"])
    assert "'8x4' is not 3 or 4 or 5 whole numbers" in capsys.readouterr().err
    file.write_text("mine")
    assert cli.main([*line, "8x4x3x3"]) == 1
    assert "left alone" in capsys.readouterr().err
    assert file.read_text() == "mine"


@pytest.mark.parametrize(("conv", "sizes"), [(conv1d, (40,)), (conv3d, (4, 9, 9))])
def test_the_other_ranks_are_tuned(rng, file, conv, sizes):
    weight, shape = rng.standard_normal((4, 4, *[3] * len(sizes)), np.float32), (1, 4, *sizes)
    times = conv.tune(shape, "float32", param := conv.Param(weight), file=file)
    assert conv.use_tuning(file) == 1
    assert conv.plan(shape, "float32", param).kernel == min(times, key=times.get)
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : 19]>
        g (float{list(shape)} x) => (y) {{ y = Conv(x, w) }}
    """)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    assert len(net.compile(net.load(model)).tune(file=file)) == 1
