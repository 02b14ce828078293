"""Random ONNX graphs give the same results as in ONNX Runtime.

The passes meet combinations here that no hand-written graph has. To see one graph again, print
`RandomGraph(seed)`.
"""

import os

import numpy as np
import onnx
import pytest

from opkernels import net
from tests.net.random_graphs import RandomGraph, session_of

# Each device has a usual number of graphs, and one for OPKERNELS_TEST_ALL. The reference runs every
# pass and compiles nothing, so it takes the most.
GRAPHS = {"reference": (120, 3000), "cpu": (8, 150), "opencl": (6, 150), "cuda": (12, 150)}
TOLERANCE = 1e-4  # It bounds each error, relative to the largest result or to 1.


def compare(graph, device, file):
    """Call one model at each shape, and then at the first again."""
    onnx.save(graph.model, file)
    model, session = net.compile(net.load(file), device), session_of(graph.model)
    names = [output.name for output in graph.model.graph.output]
    calls = [{name: graph.values[name][i] for name in graph.inputs} for i in (0, 1, 2, 0)]
    expected = [session.run(names, inputs) for inputs in calls]
    # All calls come before any check, which shows a result that a later call overwrites.
    results = [model(inputs) for inputs in calls]
    results = [result if len(names) > 1 else {names[0]: result} for result in results]
    for call, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        assert list(result) == names
        for name, exact in zip(names, wanted, strict=True):
            bound = TOLERANCE * max(np.abs(exact).max(), 1)
            np.testing.assert_allclose(
                result[name], exact, 0, bound, err_msg=f"{name}, in call {call}", strict=True
            )
    for name in names:
        np.testing.assert_array_equal(results[-1][name], results[0][name], err_msg=name)


@pytest.mark.long
def test_random_graphs_agree_with_onnx_runtime(any_device, tmp_path):
    usual, every = GRAPHS[any_device]
    for seed in range(every if os.environ.get("OPKERNELS_TEST_ALL") else usual):
        graph = RandomGraph(seed)
        try:
            compare(graph, any_device, tmp_path / "random.onnx")
        except Exception as error:
            error.add_note(f"The seed is {seed}. {graph}")
            raise
