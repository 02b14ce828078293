"""`functional.nms` gives torchvision's results on every kind of array."""

import numpy as np
import pytest

import opkernels
from opkernels import functional


def greedy(boxes, scores, threshold):
    """This is torchvision's CPU algorithm, in the boxes' own precision."""
    kept, areas = [], (boxes[:, 2:] - boxes[:, :2]).prod(1)
    for i in np.argsort(-scores, kind="stable"):
        sides = np.minimum(boxes[kept, 2:], boxes[i, 2:]) - np.maximum(
            boxes[kept, :2], boxes[i, :2]
        )
        shared = sides.clip(0).prod(1)
        with np.errstate(invalid="ignore"):
            if not (np.float64(shared / (areas[kept] + areas[i] - shared)) > threshold).any():
                kept.append(i)
    return np.array(kept, np.int64)


def random_boxes(rng, count, dtype="float32"):
    low, sides = rng.integers(0, 60, (count, 2)), rng.integers(0, 20, (count, 2))
    return np.hstack([low, low + sides]).astype(dtype), rng.integers(-50, 50, count).astype(dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("count", "threshold"), [(0, 0.5), (1, 0.5), (700, 0.3), (2500, 0.5), (99, 0)]
)
def test_random_boxes(any_device, rng, dtype, count, threshold):
    boxes, scores = random_boxes(rng, count, dtype)
    wanted = greedy(boxes, scores, threshold)
    result = functional.nms(boxes, scores, threshold, device=any_device)
    np.testing.assert_array_equal(result, wanted, strict=True)
    placed = opkernels.to_device((boxes, scores), any_device)
    result = functional.nms(*placed, iou_threshold=threshold)
    assert type(result) is type(placed[0])
    np.testing.assert_array_equal(opkernels.to_host(result), wanted, strict=True)


def test_areas_do_not_overflow_in_float16(any_device):
    boxes, scores = np.float16([[0, 0, 400, 400], [0, 0, 400, 360]]), np.float16([0.9, 0.8])
    assert functional.nms(boxes, scores, 0.5, device=any_device).tolist() == [0]


def test_columns_of_a_table(device, rng):
    boxes, scores = random_boxes(rng, 80)
    table = opkernels.to_device(np.column_stack([boxes, scores]), device)
    result = opkernels.to_host(functional.nms(table[:, :4], table[:, 4], 0.2))
    np.testing.assert_array_equal(result, greedy(boxes, scores, 0.2))


def test_tensors_that_require_gradients(device, rng):
    torch, arrays = pytest.importorskip("torch"), random_boxes(rng, 80)
    where = "cuda" if device.startswith("cuda") else "cpu"
    boxes, scores = (torch.tensor(a, device=where, requires_grad=True) for a in arrays)
    result = functional.nms(boxes, scores, 0.2, device=device)
    assert (result.device, result.dtype) == (boxes.device, torch.int64)
    assert result.tolist() == greedy(*arrays, 0.2).tolist()
    assert functional.nms(boxes[:0], scores[:0], 0.2, device=device).shape == (0,)


def test_bad_arguments_raise_torchvisions_type():
    for boxes, scores in ((3, 5), (3,)), ((3, 4), (2,)), ((4,), (1,)), ((3, 4), (3, 1)):
        with pytest.raises(RuntimeError, match=r"must be \(N, 4\) and \(N,\)"):
            functional.nms(np.ones(boxes), np.ones(scores), 0.5)
    with pytest.raises(RuntimeError, match="boxes must have dtype"):
        functional.nms(np.ones((3, 4), int), np.ones(3), 0.5)
    with pytest.raises(ValueError, match="iou_threshold must be from 0 to 1, not 50"):
        functional.nms(np.ones((3, 4)), np.ones(3), 50)
    with pytest.raises(TypeError, match="iou_threshold must be a number"):
        functional.nms(np.ones((3, 4)), np.ones(3), "0.5")
