import os
import pickle
import subprocess
import sys

import pytest

from opkernels import net

_SERVER = """
import os, pickle, sys
answers = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
import cv2
assert cv2.__version__.startswith("4.")
while request := pickle.load(sys.stdin.buffer):
    files, x, names = request
    try:
        network = cv2.dnn.readNet(*files)
        network.setInput(x)
        answer = list(network.forward(names)) if names else network.forward()
    except cv2.error as error:
        answer = str(error)
    pickle.dump(answer, answers)
    answers.flush()
"""


@pytest.fixture(scope="session")
def opencv4():
    """Runs a model's files in OpenCV 4, which cannot share a process with OpenCV 5."""
    if not (folder := os.environ.get("OPKERNELS_TEST_OPENCV4")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs OPKERNELS_TEST_OPENCV4")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    variables = os.environ | {"PYTHONPATH": folder}
    with subprocess.Popen([sys.executable, "-c", _SERVER], env=variables, **pipes) as server:

        def run(files, x, names=()):
            pickle.dump((list(map(str, files)), x, list(names)), server.stdin)
            server.stdin.flush()
            answer = pickle.load(server.stdout)
            assert not isinstance(answer, str), answer
            return answer

        yield run
        pickle.dump(None, server.stdin)


@pytest.fixture(scope="session")
def openvino(peer):
    sys.modules.setdefault("openvino_telemetry", None)  # Otherwise the import sends telemetry.
    peer("openvino")
    from bench.cpu_runtimes import openvino_call

    return lambda files, x: openvino_call(files[0], x)().copy()


@pytest.fixture
def agrees(error, oracle):
    """Checks a model's files, and their export under ONNX Runtime, against a result."""

    def check(files, x, wanted, device="reference", **options):
        graph = net.load(files, **options)
        assert error(net.compile(graph, device)(x), wanted) < 1e-5
        (exported,) = oracle(graph, x).values()
        assert error(exported, wanted) < 1e-5
        return graph

    return check
