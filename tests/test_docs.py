"""The examples in docstrings, the README and docs/ run, and their links and figures hold."""

import doctest
import importlib
import inspect
import os
import pkgutil
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from bench import pages, results

ROOT = Path(__file__).parents[1]
OTHER_PUBLIC = "opkernels", "functional", "signal", "ndimage", "torch", "net", "zoo", "testing"
MODULES = [
    path for path in sorted((ROOT / "opkernels").rglob("*.py")) if ">>> " in path.read_text("utf-8")
]
PAGES = [
    path
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in path.read_text("utf-8")
]


@pytest.mark.parametrize("path", MODULES, ids=lambda path: str(path.relative_to(ROOT)))
def test_docstrings(path):
    name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    module, runner = (
        importlib.import_module(name),
        doctest.DocTestRunner(optionflags=doctest.ELLIPSIS),
    )
    texts = re.findall(r'"""(.*?)"""', path.read_text("utf-8"), re.DOTALL)
    if any(
        "{rank}" in text for text in texts
    ):  # These are templates, which each function fills in.
        texts = [
            each.__doc__ or ""
            for each in vars(module).values()
            if inspect.isfunction(each) and each.__module__ == name
        ]
    for text in texts:
        names = {**vars(importlib.import_module("opkernels.conv2d")), **vars(module)}
        runner.run(doctest.DocTestParser().get_doctest(text, names, name, str(path), 0))
    assert runner.tries > runner.failures == 0


def test_every_public_name_has_an_example():
    names = [
        "",
        *(
            f".{each.name}"
            for each in pkgutil.iter_modules([ROOT / "opkernels"])
            if each.name[0] != "_"
        ),
        ".net.zoo",
    ]
    packages = [importlib.import_module(f"opkernels{name}") for name in names]
    public = [p for p in packages if "op" in vars(p) or p.__name__.split(".")[-1] in OTHER_PUBLIC]
    things = [*public, *(getattr(package, name) for package in public for name in package.__all__)]
    assert len(things) > 120
    assert not [thing for thing in things if ">>> " not in (thing.__doc__ or "")]


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_pages(path):
    exec("\n".join(re.findall(r"```python\n(.*?)```", path.read_text("utf-8"), re.DOTALL)), {})


USES_THE_ADDITIONS = """
import doctest, numpy as np, opkernels
from opkernels import net, reverse
from opkernels.net.graph import Graph, Input, Node

failed, attempted = doctest.testmod(reverse)
assert attempted > failed == 0
x = np.random.default_rng(0).random((3, 2, 3, 5), np.float32) - 0.5
nodes = [Node("Conv", "a", ("x", "w"), ("a",), {}), Node("Atanh", "b", ("a",), ("b",), {})]
nodes += [Node("ReverseSequence", "y", ("b", "n"), ("y",), {})]
constants = {"w": np.eye(2, dtype="f").reshape(2, 2, 1, 1), "n": np.int64([3, 2])}
graph = Graph("g", {"x": Input(x.shape)}, ("y",), tuple(nodes), constants)
for device in opkernels.devices():
    model = net.compile(graph, device)
    np.testing.assert_allclose(model(x), np.arctanh(x[[[2, 1], [1, 0], [0, 2]], [0, 1]]), 1e-5)
    assert "b" not in [row.layer for row in model.profile().rows]
"""


def test_a_function_and_an_operator_are_added_as_the_manual_says(tmp_path):
    for folder in "opkernels", "kernels_cl", "kernels_cuda":
        shutil.copytree(ROOT / folder, tmp_path / folder)
    page = (ROOT / "docs/adding-an-operator.md").read_text("utf-8")
    for file, code in re.findall(r"```py\n# (\S+)\n(.*?)```", page, re.DOTALL):
        with open(tmp_path / file, "a", encoding="utf-8") as source:
            source.write(code)
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    command = [sys.executable, "-c", USES_THE_ADDITIONS]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)


@pytest.mark.parametrize(
    "path", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_links(path):
    for file, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", path.read_text("utf-8")):
        target = path.parent / file if file else path
        assert target.is_file(), target
        titles = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8")) if anchor else []
        anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
        assert anchor in ["", *anchors], target


def test_the_figures_are_those_of_the_saved_results():
    boards = results.saved()
    assert boards
    for path, text in pages.drawn(boards).items():
        assert path.read_text("utf-8") == text, "run python -m bench --draw"
