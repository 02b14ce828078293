"""This pytest plugin adds the `--benchmark` option, its filters and the closing summary."""

import json
from pathlib import Path

import pytest

from bench import report
from opkernels import conv2d

FOLDER = Path(__file__).parent
ROWS = pytest.StashKey()
FILTERS = {
    "device": "cpu, opencl or cuda (default: every one found)",
    "dtype": "float32, float16, bfloat16, uint8 or uint16 (default: all that a device takes)",
    "batch": "batch sizes (default: 1 for conv2d; 1, 4 and 8 for an algorithm; 1 and 2 for colour)",
    "net": "networks of conv_layers.csv or of networks.py, such as vgg16 (default: all)",
    "suite": "suites of conv_layers.csv: gemm, winograd, fft, extra, held_out; or first, the rows"
    " with one group and up to 4 input channels (default: all)",
    "layout": "NHWC or NCHW (default: NHWC)",
    "activation": "relu or none (default: relu for conv2d, both for an algorithm)",
}


def pytest_addoption(parser):
    group = parser.getgroup("opkernels")
    group.addoption("--benchmark", action="store_true", help="run bench/ instead of the tests")
    for name, meaning in FILTERS.items():
        group.addoption(
            f"--{name}", type=lambda text: text.split(","), help=f"{meaning}; use commas"
        )
    group.addoption(
        "--best-kernel",
        action="store_true",
        help="time the kernels that the tuner would, and report the fastest",
    )
    group.addoption(
        "--precision", default="exact", help="or fast, which allows TF32, for peers too"
    )
    group.addoption("--kernel", help="choose among our kernels whose names start with this")
    group.addoption("--versus", help="compare with our best kernel whose name starts with this")
    group.addoption("--no-peers", action="store_true", help="time our own convolutions alone")
    group.addoption("--rows", metavar="FILE", help="add each row to this file, as a line of JSON")


def pytest_configure(config):
    config.stash[ROWS] = []
    if config.getoption("benchmark"):
        config.option.benchmark_quiet = True
        conv2d.use_tuning(None)


def pytest_ignore_collect(collection_path, config):
    if collection_path.is_file() and collection_path.is_relative_to(FOLDER):
        return None if config.getoption("benchmark") else True
    return (
        True
        if config.getoption("benchmark") and collection_path.is_relative_to(FOLDER.parent / "tests")
        else None
    )


def pytest_terminal_summary(terminalreporter, config):
    if rows := config.stash[ROWS]:
        terminalreporter.section("speed, and its ratio to each peer (above 1 we are faster)")
        for line in report.lines(rows):
            terminalreporter.line(line)


@pytest.fixture
def record(benchmark, request):
    """Return a function that records a `report.Row` and the call that was timed.

    The row goes to the summary, and both go to pytest-benchmark.
    """
    recorded = []

    def add(row, call):
        request.config.stash[ROWS].append(row)
        if path := request.config.getoption("rows"):
            with open(path, "a") as file:
                print(json.dumps(row), file=file)
        recorded.append(row)
        if len(recorded) > 1:  # pytest-benchmark takes only one call from each test.
            return
        benchmark.group = f"{row.device}: {row.group}"
        benchmark.extra_info.update(row._asdict(), rate=row.rate, ratios=row.ratios)
        benchmark.pedantic(call, rounds=1)

    return add
