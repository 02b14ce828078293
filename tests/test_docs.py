"""The examples in docstrings, the README and docs/ run."""

import doctest
import importlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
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
    module, runner = importlib.import_module(name), doctest.DocTestRunner()
    for text in re.findall(r'"""(.*?)"""', path.read_text("utf-8"), re.DOTALL):
        names = {**vars(importlib.import_module("opkernels.conv2d")), **vars(module)}
        runner.run(doctest.DocTestParser().get_doctest(text, names, name, str(path), 0))
    assert runner.tries > runner.failures == 0


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_pages(path):
    exec("\n".join(re.findall(r"```python\n(.*?)```", path.read_text("utf-8"), re.DOTALL)), {})
