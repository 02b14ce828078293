"""`net.Detector` reads each family's head, and refuses what it cannot be sure of."""

import dataclasses

import numpy as np
import pytest

import opkernels
from opkernels import ModelError, net
from opkernels.net.detection.candidates import Selector
from opkernels.net.graph import Input
from tests.detection.heads import (
    CENTRED,
    NAMES,
    SIZE,
    TOP_LEFT,
    ULTRALYTICS,
    cells,
    export,
    giving,
    table,
)  # fmt: skip

PICTURE = np.full((192, 192, 3), (200, 100, 0), np.uint8)
V8 = table("v8").T[None]


def detector(graph, **options):
    return net.Detector(graph, "reference", **options)


def check(found, boxes=CENTRED):
    assert found.classes.tolist() == [1, 0, 2]
    np.testing.assert_allclose(found.scores, [0.9, 0.6, 0.5], 1e-5)
    np.testing.assert_allclose(found.boxes, boxes, atol=1e-3)


@pytest.mark.parametrize(
    ("family", "head", "boxes"),
    [
        ("yolox", "yolox", TOP_LEFT),
        ("yolox_decoded", "yolox_decoded", TOP_LEFT),
        ("v5", "v5", CENTRED),
        ("v6", "v5", CENTRED),
        ("v8", "v8", CENTRED),
        ("end_to_end", "end_to_end", CENTRED),
    ],
)
def test_each_head_without_metadata(family, head, boxes, any_device):
    found = (detect := net.Detector(export(family), any_device))(PICTURE)
    check(found, boxes)
    assert (detect.head, found.labels, len(found)) == (head, [None] * 3, 3)
    assert (found.boxes.dtype, found.scores.dtype, found.classes.dtype) == ("f", "f", "int64")
    check(detect(opkernels.to_device(PICTURE, detect._model.device)), boxes)
    nothing = net.Detector(export(family), any_device, threshold=0.95)(PICTURE)
    assert (nothing.boxes.shape, nothing.labels) == ((0, 4), [])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bits(dtype):
    found = net.Detector(export("v8"), dtype=dtype)(PICTURE)
    assert (found.classes.tolist(), found.boxes.tolist()) == ([1, 0, 2], CENTRED.tolist())


@pytest.mark.parametrize(("head", "means"), [("yolox", (0, 100, 200)), ("v5", (200, 100, 0))])
def test_each_family_has_its_own_levels(head, means):
    rows, scale = table(head), 1 if head == "yolox" else 1 / 255
    rows[:, 4:], gains = 0, np.zeros((3, *rows.shape))
    for channel in range(3):  # Each channel's mean is the score of one class.
        rows[channel, 4], gains[channel, channel, 5 + channel] = 1, 1 / 255 / scale
    found = detector(giving(rows[None], gains=gains), threshold=0.1)(PICTURE)
    expected = (np.array(means) * 2 / 3 + 114 / 3) / 255
    np.testing.assert_allclose(found.scores[np.argsort(found.classes)], expected, 1e-5)


def test_suppression_and_its_options():
    def classes(**options):
        return detector(export("v8"), **options)(PICTURE).classes.tolist()

    assert classes(iou=0.95) == [1, 1, 0, 2]
    assert classes(agnostic=True) == [1, 2]
    assert classes(top=2) == [1, 0]
    assert classes(threshold=0.1) == [1, 0, 2, 0]
    # An end-to-end head has chosen already.
    assert len(detector(export("end_to_end"), iou=0.1, agnostic=True)(PICTURE)) == 3


@pytest.mark.parametrize("strides", [(4, 8, 16, 32), (16, 32)])
def test_other_pyramids(strides):
    rows = table("yolox", (4, 8, 16, 32))[-len(cells(strides=strides)) :]
    rows[:, 4], rows[-1] = 0, (0.5, 0.5, 0, 0, 1, 0, 0, 1)
    picture, side = np.zeros((*SIZE, 3), np.uint8), strides[-1]
    assert detector(giving(rows[None]))(picture).boxes.tolist() == [[96 - side, 64 - side, 96, 64]]


def test_one_class_is_not_taken_for_an_end_to_end_head():
    for head in "yolox", "v5":
        detect = detector(giving(np.delete(table(head), [5, 7], 1)[None]))
        assert (detect.head, detect(PICTURE).classes.tolist()) == (head, [0])


def test_an_ambiguous_output_is_settled_by_the_head_or_the_names():
    decoded, transposed = giving(table("yolox_decoded")[None]), giving(table("v8")[None])
    for graph, labels in (decoded, None), (decoded, NAMES), (transposed, None):
        with pytest.raises(ModelError, match=r"ambiguous.*--head"):
            detector(graph, labels=labels)
    check(detector(decoded, head="yolox_decoded")(PICTURE), TOP_LEFT)
    check(detector(transposed, head="v8")(PICTURE))
    check(detector(transposed, labels=NAMES)(PICTURE))
    # A background's name must not turn the objectness into a class.
    with pytest.raises(ModelError, match="4 labels, and tiny has 3 classes"):
        detector(export("yolox_decoded"), labels=["background", *NAMES])


def with_extra_columns(count, metadata=()):
    """A v8 head as it is exported: boxes, the sigmoid of the logits, and then more columns."""
    rows = np.concatenate([V8, np.full((1, count, V8.shape[2]), 0.78)], 1)
    rows[:, 4:7] = np.log(rows[:, 4:7] / (1 - rows[:, 4:7]))
    then = [("Slice", ["table", f"{n}0", f"{n}1", "axis"], n) for n in "abc"]
    then += [("Sigmoid", ["b"], "p"), ("Concat", ["a", "p"], "ap", {"axis": 1})]
    graph = giving(rows, metadata, [*then, ("Concat", ["ap", "c"], "y", {"axis": -2})])
    ends = {"a0": 0, "a1": 4, "b0": 4, "b1": 7, "c0": 7, "c1": 99, "axis": 1}
    constants = {name: np.int64([end]) for name, end in ends.items()}
    return dataclasses.replace(graph, constants={**graph.constants, **constants})


def test_segmentation_and_pose_give_their_boxes():
    def widened(head, count):
        return np.pad(table(head), [(0, 0), (0, count)], constant_values=7)[None]

    prototypes = [(1, 8, 16, 24)]
    for graph, extras in [
        (giving(widened("v8", 8).swapaxes(1, 2), others=prototypes), "masks"),
        (giving(widened("v5", 8), others=prototypes), "masks"),
        (giving(widened("end_to_end", 8), {"end2end": "True"}, others=prototypes), "masks"),
        (giving(widened("v8", 6).swapaxes(1, 2), ULTRALYTICS | {"task": "pose"}), "keypoints"),
        (giving(widened("end_to_end", 6), {"args": "{'nms': True}"}), "keypoints"),
        (with_extra_columns(6), "keypoints or masks"),
    ]:
        check((detect := detector(graph))(PICTURE))
        assert detect.notes[-1] == f"tiny also gives {extras}, which are left out"


def test_the_feature_maps_of_old_exports_are_ignored():
    check(detector(export("v5", others=[(1, 3, 2, 3, 8)] * 3))(PICTURE))


def changed(head, change, metadata=()):
    rows = table(head)
    rows[:, :4] = change(rows[:, :4])
    return giving((rows.T if head == "v8" else rows)[None], metadata)


@pytest.mark.parametrize(
    ("head", "metadata"), [("v8", {}), ("v8", ULTRALYTICS), ("end_to_end", ULTRALYTICS)]
)
def test_boxes_may_be_fractions_of_the_input(head, metadata):
    check(detector(changed(head, lambda b: b / np.tile(SIZE[::-1], 2), metadata))(PICTURE))


@pytest.mark.parametrize(
    ("graph", "head", "words"),
    [
        (export("v8", ULTRALYTICS | {"task": "obb"}), None, "oriented"),
        (with_extra_columns(1), None, "oriented"),
        (with_extra_columns(1), "v8", "oriented"),
        (giving(np.ones((1, 20, 7)), {"end2end": "True"}), None, "oriented"),
        (export("v8", ULTRALYTICS | {"task": "classify"}), None, "task is 'classify'"),
        (export("end_to_end", {"head": "RTDETRDecoder"}), None, "DETR"),
        (giving(np.ones((1, 1000))), None, r"shape \(1, 1000\), is not that of a YOLO head"),
        (giving(np.ones((1, 21, 16, 24))), None, "--output"),
        (giving(np.ones((1, 50, 4)), others=[(1, 50, 2)]), None, "y0 .*--output"),
        (giving(np.ones((1, 50, 9))), None, "not recognised.*--head"),
        (giving(V8 - np.c_[[0, 0, 0, 0, 3, 3, 3]]), None, "logits"),
        (giving(np.pad(V8, [(0, 0), (0, 6), (0, 0)], constant_values=40)), None, "pose"),
        (giving(V8 * np.nan), None, "not finite"),
        (changed("v8", lambda b: b[::-1] / 96), "v8", "in pixels"),
        (changed("v5", lambda b: b / 96), None, "in pixels"),
        (changed("end_to_end", lambda b: b / 96), None, "in pixels"),
        (changed("v8", lambda b: b @ np.kron([[1, 1], [-0.5, 0.5]], np.eye(2))), None, "corners"),
        (export("yolox"), "v5", "in pixels"),
        (export("yolox_decoded"), "yolox", "yolox_decoded"),
        (export("v5"), "yolox", "each cell"),
        (export("v8"), "end_to_end", "probabilities"),
        (export("v8", {"names": "{1: 'a', 2: 'b', 3: 'c'}"}), None, '"names".*--labels'),
        (export("v8", {"names": "__import__('os')"}), None, '"names".*--labels'),
        (export("v8", ULTRALYTICS | {"names": "['a']"}), None, "1 labels, and tiny has 3"),
    ],
)  # fmt: skip
def test_refusals(graph, head, words):
    with pytest.raises(ModelError, match=words):
        detector(graph, head=head)


def test_names():
    for names in "{2: 'cup', 0: 'cat', 1: \"dog\"}", str(NAMES), '{"0":"cat","1":"dog","2":"cup"}':
        assert detector(export("v5", {"names": names}))(PICTURE).labels == ["dog", "cat", "cup"]
    for metadata in ULTRALYTICS, {"names": "{"}:
        assert detector(export("v8", metadata), labels=list("abc"))(PICTURE).labels == list("bac")
    with pytest.raises(ModelError, match="2 labels, and tiny found class 2"):
        detector(export("end_to_end"), labels=NAMES[:2])(PICTURE)


def test_an_output_that_stops_being_finite():
    gains = np.zeros((3, *table("yolox").shape))
    gains[2, 40, 2] = 8  # The logarithm of a width passes 700 only on a picture.
    with pytest.raises(ModelError, match="not finite"):
        detector(giving(table("yolox")[None], gains=gains))(PICTURE)
    layout, output = detector(export("v8"))._layout, np.float32(V8)
    output[0, 5, 7] = np.nan
    assert 7 in Selector(layout, "cpu")(output, 0.25).rows


def test_sizes_and_batches():
    free = export("v8", shape=(None, 3, None, None))
    check(detector(free, size=SIZE)(PICTURE))
    check(detector(export("v8", shape=(3, 3, *SIZE)))(PICTURE))
    assert "assuming --size 640x640" in detector(free, head="v8").notes[0]
    with pytest.raises(ModelError, match="exported for 96x64"):
        detector(export("v8"), size=SIZE[::-1])
    # Ultralytics does not pad a square picture for a model of free size.
    stated = dataclasses.replace(free, metadata=ULTRALYTICS | {"imgsz": str(list(SIZE))})
    check((detect := detector(stated))(PICTURE), TOP_LEFT)
    assert not detect.notes
    square = dataclasses.replace(free, preprocessing={"size": 96})
    assert detector(square, head="v8").preprocessing["size"] == (96, 96)


def test_a_free_size_follows_the_rotated_picture():
    free = export("v8", shape=(None, 3, None, None))
    free = dataclasses.replace(free, metadata=ULTRALYTICS | {"imgsz": "[96, 96]"})
    picture = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)
    rotated = detector(free, preprocessing={"rotate": 90})._feed(picture)
    upright = detector(free)._feed(np.rot90(picture, -1).copy())
    assert rotated.size == (96, 64)
    np.testing.assert_array_equal(rotated.input, upright.input)


def test_other_inputs():
    last = [("Transpose", "t", ("image",), ("x",), {"perm": (0, 3, 1, 2)})]
    last = [("Cast", "c", ("bytes",), ("image",), {"to": 1}), *last]
    graph = export("v8")
    nodes = (*(type(graph.nodes[0])(*node) for node in last), *graph.nodes)
    graph = dataclasses.replace(graph, nodes=nodes, inputs={"bytes": Input((1, *SIZE, 3), "uint8")})
    check(detector(graph)(PICTURE))
    stretched = detector(export("yolox"), preprocessing={"fit": "stretch"})(PICTURE)
    np.testing.assert_allclose(stretched.boxes[0], [60, 48, 100, 132], atol=1e-3)
    nv12 = detector(export("v8"), preprocessing={"source": "NV12"})
    check(nv12(np.zeros((288, 192), np.uint8)))
    check(nv12((np.zeros((192, 192), np.uint8), np.zeros((96, 96, 2), np.uint8))))


def test_bad_arguments():
    graph = export("v8")
    for options, error in [
        ({"threshold": 25}, ValueError), ({"iou": np.nan}, ValueError), ({"top": 0}, ValueError),
        ({"head": "v9"}, ValueError), ({"labels": "coco.txt"}, TypeError),
    ]:  # fmt: skip
        with pytest.raises(error, match=next(iter(options))):
            detector(graph, **options)
    with pytest.raises(TypeError, match="uint8"):
        detector(graph)(PICTURE / np.float32(255))
    with pytest.raises(ValueError, match="one picture"):
        detector(graph)(np.stack([PICTURE] * 2))
    with pytest.raises(TypeError, match="picture must be an array, not str"):
        detector(graph)("street.jpg")
    with pytest.raises(ValueError, match=r"picture must have shape \(H, W, 3\)"):
        detector(graph)(PICTURE[..., 0])


def test_drawing():
    found = detector(export("v8", ULTRALYTICS), top=1)(PICTURE)
    changed = (found.draw(PICTURE) != PICTURE).any(2)
    x0, y0, x1, y1 = CENTRED[0]
    assert changed[y0:y1, [x0, x1 - 1]].all()
    assert changed[y0 - 8, x0 : x0 + 40].all()  # This is the caption.
    assert not changed[y0 + 2 : y1 - 2, x0 + 2 : x1 - 2].any()
    assert not changed[y1:].any()
    assert (PICTURE == (200, 100, 0)).all()
