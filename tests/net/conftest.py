import numpy as np
import onnxruntime
import pytest

import opkernels
from opkernels import net


@pytest.fixture(scope="session")
def error():
    """The relative L2 error."""

    def relative(result, exact):
        result, exact = opkernels.to_host(result), np.asarray(exact, float)
        assert result.shape == exact.shape
        return np.linalg.norm(result - exact) / np.linalg.norm(exact)

    return relative


@pytest.fixture(scope="session")
def oracle(tmp_path_factory):
    """ONNX Runtime's outputs by name, for a file or for a graph that is saved first."""

    def run(model, *inputs):
        path = model
        if isinstance(model, net.Graph):
            net.save(model, path := tmp_path_factory.mktemp("oracle") / "model.onnx")
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(path, options)
        if path is not model:
            path.unlink()
        results = session.run(
            None, {i.name: x for i, x in zip(session.get_inputs(), inputs, strict=True)}
        )
        return {output.name: y for output, y in zip(session.get_outputs(), results, strict=True)}

    return run


@pytest.fixture
def small():
    """A graph with a residual block, a concatenation and a dense layer."""
    builder = net.Builder("small")
    x = builder.input("x", (None, 3, 20, 24)).conv("stem", 16, 3, padding=1).batch_norm().relu("a")
    x = (x.conv("inner", 16, 3, padding=1).batch_norm() + x).relu("b")
    x = x.conv("left", 16).relu().concat(x.max_pool(3, 1, padding=1), name="joined")
    return builder.graph(x.global_average_pool().dense("logits", 10).softmax("prob"))
