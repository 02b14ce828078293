"""A network's kernels are compiled on several cores, and nothing depends on the helpers."""

import os
import sys
import time

import pytest

from opkernels._core import helpers

JOBS = [(os.getpid(), n) for n in range(12)]


def square(parent, n):
    time.sleep(0.02)
    return n * n, os.getpid() != parent


def dying(parent, n):
    return square(parent, n) if os.getpid() == parent else os._exit(1)


def refusing(parent, n):
    raise ValueError(n)


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.syspath_prepend(os.path.dirname(os.path.dirname(os.path.dirname(__file__))))


def by_helpers(function):
    """Checks every job's result, and counts those that a helper gave."""
    results = dict(helpers.shared_out(function, JOBS, 2))
    assert {job: value for job, (value, _) in results.items()} == {j: j[1] ** 2 for j in JOBS}
    return sum(elsewhere for _, elsewhere in results.values())


def test_helpers_take_a_share():
    assert 0 < by_helpers(square) < len(JOBS)


def test_the_job_of_a_helper_that_dies_is_done_here():
    assert by_helpers(dying) == 0


def test_a_jobs_error_is_raised_here():
    with pytest.raises(ValueError, match="0"):
        by_helpers(refusing)


@pytest.mark.parametrize(
    ("name", "value"),
    [("frozen", True), ("executable", "/bin/true"), ("executable", "/absent/python")],
)
def test_a_program_that_cannot_start_python(monkeypatch, name, value):
    monkeypatch.setattr(sys, name, value, raising=False)
    assert by_helpers(square) == 0


def test_a_network_survives_an_interrupt_among_its_builds(python, tmp_path):
    """The launches that were prepared stay cached, with stubs for code that does not exist yet."""
    program = """
import numpy as np, opkernels
from opkernels import net
from opkernels._backends.cpu import compiler
opkernels.set_num_threads(2)
compiler.BUILDS_PER_HELPER, install, builds = 1, compiler._install, []
def interrupted(key, code):
    builds.append(key)
    if len(builds) == 1:
        raise KeyboardInterrupt
    install(key, code)
compiler._install = interrupted
builder = net.Builder("small")
graph = builder.graph(builder.input("x", (1, 3, 9, 9)).conv("a", 8, 3).max_pool(2))
model, x = net.compile(graph), np.random.default_rng(0).random((1, 3, 9, 9), "f")
try:
    model(x)
except KeyboardInterrupt:
    print(len(compiler._promised) > 2)
print(np.allclose(model(x), net.compile(graph, "reference")(x), atol=1e-5), compiler._promised)
"""
    assert python(program, OPKERNELS_CACHE_DIR=str(tmp_path)) == "True\nTrue {}"
