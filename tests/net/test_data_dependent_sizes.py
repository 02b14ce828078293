"""Detectors run whole with their NMS, and so do other graphs whose sizes depend on the data."""

import gc
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import opkernels
from opkernels import net
from opkernels._backends.cpu import compiler
from opkernels.net.execution import schedule_cache
from tests.net.onnx_text import parsed

# A head gives 64 boxes with three scores. The rest is spelled as PyTorch exports a mask, batched
# NMS, a limit on the detections, and their padding.
DETECTOR = """
    c = Conv (x, w) r = Reshape (c, rows) p = Transpose (r)
    centres, logs, logits = Split <axis = 1> (p, parts)
    low = Add (centres, anchors) e = Sigmoid (logs) sides = Mul (e, side) high = Add (low, sides)
    boxes = Concat <axis = 1> (low, high) all = Sigmoid (logits)
    scores = ReduceMax <keepdims = 0> (all, one) classes = ArgMax <axis = 1> (all)
    mask = Greater (scores, threshold)
    n1 = NonZero (mask) t1 = Transpose (n1) b = GatherND (boxes, t1)
    n2 = NonZero (mask) t2 = Transpose (n2) s = GatherND (scores, t2)
    k = Compress <axis = 0> (classes, mask) f = Cast <to = 1> (k)
    offsets = Mul (f, apart) moved = Add (b, offsets)
    b3 = Unsqueeze (moved, zero) s3 = Unsqueeze (s, both)
    found = NonMaxSuppression (b3, s3, unlimited, overlap)
    column = Gather <axis = 1> (found, two) flat = Squeeze (column, one)
    keep = Slice (flat, zero, most) s2 = Unsqueeze (s, one)
    table = Concat <axis = 1> (b, s2, f) detections = Gather (table, keep)
    count = Shape <end = 1> (detections) spare = Sub (most, count)
    pads = Concat <axis = 0> (zero, zero, spare, zero) padded = Pad (detections, pads)
"""


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    model = parsed(
        19, "(float[1, 3, 8, 8] x) => (float[n, 6] detections, float[20, 6] padded)", DETECTOR,
        w=np.abs(np.random.default_rng(0).standard_normal((7, 3, 1, 1), np.float32)),
        anchors=np.float32(np.indices((8, 8)).reshape(2, 64).T), rows=[7, 64], parts=[2, 2, 3],
        side=np.float32(6), threshold=np.float32(0.7), apart=np.float32(4096),
        overlap=np.float32([0.3]), unlimited=[2**63 - 1], most=[20],
        zero=[0], one=[1], two=[2], both=[0, 1],
    )  # fmt: skip
    onnx.save(model, path := tmp_path_factory.mktemp("detector") / "model.onnx")
    return path


def frame(seed, shift=0.0):
    return np.random.default_rng(seed).standard_normal((1, 3, 8, 8), np.float32) + np.float32(shift)


def assert_same(results, wanted, tolerance=1e-5):
    assert list(results) == list(wanted)
    for name, y in results.items():
        np.testing.assert_allclose(opkernels.to_host(y), wanted[name], 0, tolerance, strict=True)


def test_a_detector_with_none_some_and_too_many_boxes(path, oracle, any_device):
    model, counts = net.compile(net.load(path), any_device), []
    for shift in -9, -0.7, 0.7, -9:
        assert_same(results := model(x := frame(0, shift)), oracle(path, x))
        counts.append(len(results["detections"]))
    assert 0 == counts[0] < counts[1] < counts[2] == 20


def test_arrays_stay_on_their_device_and_go_into_out(path, oracle, device):
    model = net.compile(net.load(path), device)
    for x in frame(1), frame(1, -9):
        given, out = opkernels.to_device((x, np.ones((20, 6), np.float32)), device)
        results = model(given, out={"padded": out})
        assert results["padded"] is out
        assert type(results["detections"]) is type(given)
        assert_same(results, oracle(path, x))
    with pytest.raises(ValueError, match=r"detections.* must have shape \(0, 6\)"):
        model(given, out={"detections": out})


def test_tensors(path, oracle, device):
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(frame(1)).to("cuda" if device.startswith("cuda") else "cpu")
    results = net.compile(net.load(path), device)(x.to(memory_format=torch.channels_last))
    assert all(y.device == x.device for y in results.values())
    assert_same(results, oracle(path, frame(1)))


def test_a_16_bit_model_does_not_round_between_segments(tmp_path, device):
    body = "m = Mul (x, big) p = Greater (m, zero) c = Compress (m, p) y = Div (c, big)"
    constants = {"big": np.float32(1e6), "zero": np.float32(0)}
    onnx.save(parsed(19, "(float[n] x) => (float[m] y)", body, **constants), tmp_path / "m.onnx")
    model = net.compile(net.load(tmp_path / "m.onnx"), device, dtype="float16")
    for dtype in np.float16, np.float32:
        x = np.array([1.2345, -1, 3], dtype)
        np.testing.assert_allclose(model(x), x[::2], 1e-6, strict=True)


@pytest.mark.parametrize(
    "body",
    [
        "y = Slice (x, zero, n)",
        "s = Concat <axis = 0> (n, rest) y = Reshape (x, s)",
        "s = Squeeze (n) r = Range (first, s, step) y = Gather (x, r)",
        "c = ConstantOfShape (n) y = Concat <axis = 0> (x, c)",
        "t = Tile (x, n) i = NonZero (t) y = Cast <to = 1> (i)",
    ],
)
def test_settings_that_depend_on_the_data(tmp_path, oracle, device, body):
    body = f"m = ReduceMax (x) n = Cast <to = 7> (m) {body}"
    model = parsed(19, "(float[12] x) => (float[] y)", body, zero=[0], rest=[-1], first=0, step=1)
    onnx.save(model, path := tmp_path / "model.onnx")
    compiled = net.compile(net.load(path), device)
    for most in 3, 4, 3:
        x = np.float32(np.arange(12) % (most + 1))
        assert_same({"y": compiled(x)}, oracle(path, x))


@pytest.mark.parametrize("centred", [0, 1])
def test_nms_of_several_images_and_classes(tmp_path, oracle, any_device, rng, centred):
    body = f"y = NonMaxSuppression <center_point_box = {centred}> (b, s, most, overlap, least)"
    settings = {"most": [90], "overlap": np.float32([0.2]), "least": np.float32([0.5])}
    signature = "(float[2, n, 4] b, float[2, 3, n] s) => (int64[m, 3] y)"
    onnx.save(parsed(19, signature, body, **settings), path := tmp_path / "model.onnx")
    model = net.compile(net.load(path), any_device)
    for count in 600, 1, 0:
        boxes = rng.integers(0, 30, (2, count, 4)).astype(np.float32)
        scores = rng.integers(0, 20, (2, 3, count)).astype(np.float32) / 20
        assert_same({"y": model(boxes, scores)}, oracle(path, boxes, scores))


def test_shapes_memory_profile_pickling_and_saving(path, oracle, tmp_path):
    graph, x = net.load(path), frame(2)
    shapes = net.shapes(graph)
    assert [shapes[n] for n in ("boxes", "detections", "padded")] == [(64, 4), (None, 6), (20, 6)]
    model = pickle.loads(pickle.dumps(net.compile(graph)))
    assert_same(model(x), oracle(path, x))
    assert_same(model(x), oracle(graph, x))
    needed = model.memory(x).total
    assert needed > net.compile(graph, outputs="mask").memory().total
    assert_same(net.compile(graph, memory_limit=needed)(x), model(x))
    with pytest.raises(opkernels.UnsupportedError, match="memory_limit"):
        net.compile(graph, memory_limit=needed - 1)(x)
    operators = [row.operator for row in model.profile().rows]
    assert (operators.count("nms"), operators.count("compact")) == (1, 2)


def test_threads_share_a_detector(path, oracle, device):
    model, frames = net.compile(net.load(path), device), [frame(seed, -0.5) for seed in range(12)]
    with ThreadPoolExecutor(4) as pool:
        for x, results in zip(frames, pool.map(model, frames), strict=True):
            assert_same(results, oracle(path, x))


def test_capture_in_a_cuda_graph_is_refused(path, cuda):
    torch = pytest.importorskip("torch")
    model, x = net.compile(net.load(path), cuda), torch.from_numpy(frame(0)).cuda()
    model(x)
    refusal = pytest.raises(opkernels.UnsupportedError, match="CUDA graph")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), refusal:
        model(x + 1)


def test_new_counts_compile_nothing_and_keep_memory_level(tmp_path, monkeypatch):
    monkeypatch.setattr(schedule_cache, "MAX_SCHEDULES", 8)
    body = "p = Greater (x, zero) c = Compress (x, p) y = Add (c, c)"
    onnx.save(
        parsed(19, "(float[n] x) => (float[m] y)", body, zero=np.float32(0)), tmp_path / "m.onnx"
    )
    model = net.compile(net.load(tmp_path / "m.onnx"))

    def memory_after(counts):
        for count in counts:
            assert len(model(np.float32(np.arange(2000) < count))) == count
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    memory_after([2, 1999])
    kernels, turnover = len(compiler._loaded), 24
    tracemalloc.start()
    try:
        before, after = (memory_after(range(i, i + turnover)) for i in (3, 3 + turnover))
    finally:
        tracemalloc.stop()
    assert after < 1.25 * before
    assert len(compiler._loaded) == kernels


def test_nms_in_a_branch_as_torchvision_exports_batched_nms(tmp_path, oracle, device, rng):
    body = """
        mask = Greater (s, least) boxes = Compress <axis = 0> (b, mask) scores = Compress (s, mask)
        count = Size (boxes) none = Equal (count, nought)
        keep = If (none) <
            then_branch = a () => (int64[0] e) { e = Slice (zero, zero, zero) },
            else_branch = b () => (int64[k] flat) {
                top = ReduceMax (boxes) scaled = Div (boxes, top)
                b3 = Unsqueeze (scaled, zero) s3 = Unsqueeze (scores, both)
                found = NonMaxSuppression (b3, s3, most, overlap)
                flat = Gather <axis = 1> (found, two)
            }>
        y = Gather (boxes, keep)
    """
    model = parsed(
        19, "(float[n, 4] b, float[n] s) => (float[m, 4] y, int64[m] keep)", body,
        least=np.float32(0.5), overlap=np.float32([0.2]), nought=0, two=2, zero=[0], both=[0, 1],
        most=[99],
    )  # fmt: skip
    onnx.save(model, path := tmp_path / "model.onnx")
    compiled = net.compile(net.load(path), device)
    for scale in 1, 0, 2:
        boxes, scores = rng.random((50, 4), np.float32), scale * rng.random(50, np.float32)
        assert_same(compiled(boxes, scores), oracle(path, boxes, scores))
    assert_same(compiled(boxes, scores), oracle(compiled.graph, boxes, scores))
