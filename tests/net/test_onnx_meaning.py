"""The corners of ONNX's operators, and the inputs and forms that a model may have."""

import io
import pickle

import numpy as np
import onnx
import pytest

from opkernels import ModelError, cli, interpolate, net, pad, to_device, to_host
from opkernels.net.formats import onnx_writer
from tests.net.onnx_text import function, parsed

F = np.float32
IMAGES, VECTOR = "(float[N, C, H, W] x) => (float y)", "(float[N] x) => (float y)"
FLOOR = 'coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"'


def run(model, *inputs, device="reference"):
    return net.compile(net.load(model), device)(*inputs)


def ramp(width):
    return np.arange(width, dtype=F).reshape(1, 1, 1, -1)


def test_a_scale_of_a_third_takes_every_third_pixel(any_device):
    model = parsed(13, IMAGES, f"y = Resize <{FLOOR}> (x, , s)", s=F([1, 1, 1, 1 / 3]))
    assert run(model, ramp(60), device=any_device).ravel().tolist() == [*range(0, 60, 3)]
    for scale in 1 / 3, F(1 / 3):
        param = interpolate.Param(
            scale=(1, scale), method="nearest", coordinates="asymmetric", rounding="floor"
        )
        assert interpolate.op(ramp(60), param, any_device).ravel().tolist() == [*range(0, 60, 3)]


@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("mode", ["asymmetric", "half_pixel", "align_corners"])
def test_scales_pick_the_pixels_that_onnx_runtime_picks(mode, rounding, oracle):
    settings = f'coordinate_transformation_mode = "{mode}", nearest_mode = "{rounding}"'
    for scale in 1 / 3, 0.6, 0.7, 1.01, 1.1, 2 / 3, 1.2:
        constants = {"s": F([1, 1, 1, scale]), "c": ramp(90)}
        body = f"y = Resize <{settings}> (x, , s) z = Resize <{settings}> (c, , s)"
        model = parsed(13, "(float[N, C, H, W] x) => (float[] y, float[] z)", body, **constants)
        wanted = oracle(model.SerializeToString(), ramp(90))["y"].tolist()
        assert [y.tolist() for y in run(model, ramp(90)).values()] == [wanted] * 2


@pytest.mark.parametrize("fed", [False, True])
@pytest.mark.parametrize(
    ("scales", "wanted"), [((0.6, 0.6), [[1, 3]]), ((1.5, 0.6), [[1, 3], [1, 3], [5, 7]])]
)
def test_opset_10_rounds_up_where_it_shrinks(scales, wanted, fed, any_device):
    x, s = F([[[[1, 2, 3, 4], [5, 6, 7, 8]]]]), F([1, 1, *scales])
    signature = f"(float[1, 1, 2, 4] x{', float[4] s' * fed}) => (float y)"
    model = parsed(10, signature, "y = Resize (x, s)", **{} if fed else {"s": s})
    assert run(model, x, *[s] * fed, device=any_device)[0, 0].tolist() == wanted


@pytest.mark.parametrize(
    ("x", "widths", "wanted"),
    [([7], (1, -1), [0]), ([1, 2, 3], (1, -1), [0, 1, 2]), ([1, 2], (-3, 2), [0])],
)
def test_a_pad_may_crop_all_that_there_was(x, widths, wanted, any_device):
    assert pad.op(F(x), pad.Param([widths]), any_device).tolist() == wanted
    for body in "y = Pad (x, p)", "y = Pad (c, p)":
        model = parsed(13, VECTOR, body, p=widths, c=F(x))
        assert run(model, {"x": F(x)}, device=any_device).tolist() == wanted


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
def test_borders_of_any_width_are_those_of_numpy(mode):
    for size, before, after in np.ndindex(4, 9, 9):
        x, widths = np.arange(1, size + 3, dtype=F), (before - 1, after)
        wanted = np.pad(x[max(-widths[0], 0) :], np.maximum(widths, 0), mode)
        assert pad.op(x, pad.Param([widths], mode=mode), "reference").tolist() == wanted.tolist()


@pytest.mark.parametrize(
    ("opset", "body", "shape", "constants"),
    [
        (13, "y = Pow (x, e)", (3,), {"e": F([[2]])}),
        (13, "y = ReduceSum (x, a)", (), {"a": [0]}),
        (11, "y = ReduceMean <axes = [-1]> (x)", (), {}),
        (13, "y = Squeeze (x, a)", (1, 3), {"a": np.int64([])}),
        (11, "y = Softmax (x)", (2, 0, 3), {}),
        (13, 'y = Resize <mode = "linear"> (x, , s)', (2, 3, 5), {"s": F([1, 1, 2])}),
        (13, 'y = Resize <mode = "linear"> (x, , s)', (1, 1, 2, 9), {"s": F([1, 1, 1, 1.05])}),
        (13, "y = Slice (x, a, b, , c)", (4,), {"a": [-9], "b": [-9], "c": [-1]}),
        (13, 'y = MaxPool <kernel_shape = [2, 2], auto_pad = "SAME_LOWER"> (x)', (1, 2, 3, 4), {}),
        (13, "y = Conv (x, w)", (1, 2, 3, 4), {"w": np.ones((3, 2, 2, 2), F)}),
        (13, "y = LRN <size = 3, alpha = 1.0> (x)", (1, 4, 2, 2), {}),
    ],
)
def test_data_and_constants_agree_with_onnx_runtime(opset, body, shape, constants, oracle, rng):
    x = np.asarray(rng.standard_normal(shape), F)
    model = parsed(opset, "(float[] x) => (float[] y)", body, **constants)
    wanted = oracle(model.SerializeToString(), x)["y"]
    folded = parsed(opset, "() => (float[] y)", body, x=x, **constants)
    for result in run(model, x), run(folded):
        np.testing.assert_allclose(result, wanted, 1e-5, 1e-6, strict=True)


@pytest.mark.parametrize(
    ("opset", "body", "cause"),
    [
        (18, "y = ReduceMean <axes = [1]> (x)", "ReduceMean with the attribute axes at opset 18"),
        (13, "y = Relu <alpha = 0.5> (x)", "Relu with the attribute alpha"),
        (9, "y = Clip (x, c, c)", "Clip with 3 inputs"),
        (13, "y = Sub (x, )", "Sub with"),
        (13, "y = LRN (x)", "LRN without the attribute size"),
        (13, "y = Softmax <axis = 1.5> (x)", "axis that is not of type INT"),
        (13, "y = Flatten <axis = 5> (x)", "no axis 5"),
        (13, 'y = Conv <auto_pad = "SAME"> (x, c)', "auto_pad must be one of"),
        (13, "y = Conv <kernel_shape = [2, 2]> (x, c)", "kernel_shape is"),
        (18, "y, z = Split <axis = 2, num_outputs = 4> (x)", "4 parts for 2 outputs"),
        (13, "c = Relu (x) y = Relu (c)", "'c' is both given and computed"),
    ],
)
def test_what_breaks_a_definition_is_refused_by_name(opset, body, cause):
    c = np.ones((1, 1, 1, 1), F)
    with pytest.raises(ModelError, match=cause):
        net.load(parsed(opset, "(float[1, 1, 4, 4] x) => (float y)", body, c=c))


def test_a_function_has_its_default_attributes():
    leaky = function("f", "b = LeakyRelu <alpha: float = @slope> (a)", "<slope: float = 0.5>")
    assert run(parsed(19, VECTOR, "y = local.f (x)", leaky), F([-2])).tolist() == [-1]


def test_an_input_replaces_its_default(any_device, tmp_path):
    signature = "(float[1] x, float[1] w) => (float y)"
    net.save(net.load(parsed(13, signature, "y = Mul (x, w)", w=F([2]))), tmp_path / "m.onnx")
    graph, x = net.load(tmp_path / "m.onnx"), F([1])
    assert (list(graph.inputs), list(graph.defaults)) == (["x"], ["w"])
    model = pickle.loads(pickle.dumps(net.compile(graph, any_device)))
    calls = x, {"x": x, "w": F([5])}, {"x": x}, {"x": x, "w": F([7])}, x
    assert [model(given).item() for given in calls] == [2, 5, 2, 7, 2]
    with pytest.raises(ValueError, match="no input 'W'"):
        model({"x": x, "W": x})
    with pytest.raises(ValueError, match=r"w must have shape \(1,\)"):
        model({"x": x, "w": F([1, 2])})


def test_a_default_may_be_weights_or_a_shape():
    signature = "(float[1, 2] x, float[2, 2] w, int64[2] s) => (float y)"
    body = "t = Transpose (w) m = MatMul (x, t) y = Reshape (m, s)"
    graph = net.load(parsed(13, signature, body, w=np.eye(2, dtype=F), s=[1, 2]))
    given = {"x": F([[1, 2]]), "w": F([[0, 1], [3, 0]]), "s": np.int64([2, 1])}
    assert net.compile(graph, "reference")(given).tolist() == [[2], [3]]
    assert net.shapes(graph, given)["y"] == (2, 1)


def test_unread_and_pruned_inputs_may_be_given(any_device, tmp_path):
    signature = "(seq(float) unread, float[1] x, float[1] v) => (float y, float z)"
    graph, x = net.load(parsed(13, signature, "y = Neg (x) z = Neg (v)"), outputs="y"), F([3])
    net.save(graph, tmp_path / "m.onnx")
    for same in graph, net.load(tmp_path / "m.onnx"):
        model = net.compile(same, any_device)
        results = model(x), model(None, x, x + 1), model({"unread": 0, "x": x, "v": x})
        assert [y.item() for y in results] == [-3] * 3


@pytest.mark.parametrize("dtype", ["int32", "int64", "int8", "uint16", "bool"])
def test_integers_are_cast_on_the_way_in(dtype, device):
    body = "t = Transpose (x) f = Cast <to = 1> (t) y = Div (f, two)"
    graph = net.load(parsed(13, f"({dtype}[1, 3] x) => (float y)", body, two=F(2)))
    model, x = net.compile(graph, device), np.array([[0, 3, -70_001]]).astype(dtype)
    for given in x, x, *[to_device(x, device)] * (dtype == "int32"):
        np.testing.assert_array_equal(to_host(model(given)), x.T.astype(F) / 2, strict=True)


def test_int32_is_widened_and_is_not_mixed_with_floats():
    signature = "(int32[2] x) => (int64 y)"
    y = run(parsed(13, signature, "y = Cast <to = 7> (x)"), np.int32([1, -2]))
    np.testing.assert_array_equal(y, np.int64([1, -2]), strict=True)
    with pytest.raises(ModelError, match="only floats, not int32"):
        net.load(parsed(13, signature, "f = Cast <to = 1> (x) d = Div (x, x) y = Add (f, d)"))


def test_metadata_is_kept(tmp_path):
    model, kept = parsed(13, VECTOR, "y = Relu (x)"), {"names": "{0: 'cät'}", "stride": "32"}
    onnx.helper.set_model_props(model, kept)
    onnx.save(model, tmp_path / "a.onnx")
    assert cli.main(["export", str(tmp_path / "a.onnx"), str(tmp_path / "b.onnx")]) == 0
    assert net.load(tmp_path / "b.onnx").select("y").metadata == kept
    assert kept.items() < {(p.key, p.value) for p in onnx.load(tmp_path / "b.onnx").metadata_props}


def test_every_form_of_a_model(tmp_path):
    model = parsed(13, VECTOR, "y = Neg (x)")
    (path := tmp_path / "m.pb").write_bytes(content := model.SerializeToString())
    with path.open("rb") as file:
        for form in path, content, memoryview(content), io.BytesIO(content), file, model:
            assert run(form, F([1])).tolist() == [-1]
    with path.open() as file, pytest.raises(TypeError, match="binary mode"):
        net.load(file)
    with pytest.raises(ModelError, match="in memory: it is cut short"):
        net.load(content[:-3])


def test_external_data_behind_links(small, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_writer, "MAX_INLINE", 0)
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    blobs.mkdir(), snapshot.mkdir(parents=True)
    net.save(small, model := snapshot / "m.onnx")
    for file, blob in (model, "1a"), (data := snapshot / "m.onnx.data", "2b"):
        file.rename(blobs / blob)
        file.symlink_to(f"../../blobs/{blob}")
    loaded = net.load(model).constants
    assert all(np.array_equal(loaded[name], array) for name, array in small.constants.items())
    with pytest.raises(ModelError, match="give its path"):
        net.load(model.read_bytes())
    (blobs / "2b").rename(tmp_path / "outside")
    data.unlink(), data.symlink_to(tmp_path / "outside")
    with pytest.raises(ModelError, match="outside the model's folder"):
        net.load(model)
