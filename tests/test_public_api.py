"""Code that was written for a release keeps working.

Each file in tests/releases holds one release's public API. Later versions may only add to it.
To record a release, run `python tests/test_public_api.py VERSION` on its commit.
"""

import argparse
import dataclasses
import functools
import importlib
import inspect
import json
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

import opkernels
from opkernels import conv2d, net, preprocess, testing
from opkernels.cli import main

RELEASES = Path(__file__).with_name("releases")
MAPS, PICTURE, WEIGHT = (1, 4, 8, 8), (8, 8, 3), np.ones((4, 4, 3, 3))
# Each operator has the arguments of a Param, and the shape of a source that suits it.
OPERATORS = {
    "concat": ([1], (MAPS, MAPS)),
    "conv1d": ([WEIGHT[..., 0]], MAPS[:3]),
    "conv2d": ([WEIGHT], MAPS),
    "conv3d": ([WEIGHT[..., None]], (*MAPS, 8)),
    "conv_direct": ([WEIGHT], MAPS),
    "conv_fft": ([WEIGHT], MAPS),
    "conv_gemm": ([WEIGHT], MAPS),
    "conv_grad_bias": ([], MAPS),
    "conv_grad_input": ([WEIGHT, 10], MAPS),
    "conv_grad_weight": ([1], (MAPS, MAPS)),
    "conv_transpose": ([WEIGHT], MAPS),
    "conv_winograd": ([WEIGHT], MAPS),
    "cvt_color": (["RGB2GRAY"], PICTURE),
    "dense": ([np.ones((2, 8))], (1, 8)),
    "depth_to_space": ([2], MAPS),
    "elementwise": (["relu"], MAPS),
    "interpolate": ([(4, 4)], MAPS),
    "lrn": ([], MAPS),
    "matmul": ([], (MAPS, MAPS)),
    "pad": ([[(1, 1)] * 4], MAPS),
    "pool": (["max"], MAPS),
    "preprocess": ([(4, 4)], PICTURE),
    "resize": ([(4, 4)], PICTURE),
    "slice": ([np.s_[:, :2]], MAPS),
    "softmax": ([], MAPS),
    "transpose": ([(0, 2, 3, 1)], MAPS),
    "unpool": ([2], (MAPS, MAPS)),
}
MODULES = ["opkernels"] + [
    f"opkernels.{name}"
    for name in (
        *OPERATORS,
        "functional",
        "signal",
        "ndimage",
        "torch",
        "net",
        "net.zoo",
        "testing",
    )
]
KERNEL_ATTRIBUTES = ["device", "dtypes", "family", "name", "tile"]
SPECIAL_METHODS = ["__add__", "__call__", "__mul__"]


# Describing the API. A description maps the name of each thing to a dict of facts about it.


def parameters(function):
    """The signature as Python writes it, without annotations, with one item for each parameter."""
    items = []
    for p in inspect.signature(function).parameters.values():
        if p.kind is p.KEYWORD_ONLY and not any(item.startswith("*") for item in items):
            items.append("*")
        item = str(p.replace(annotation=p.empty))
        if p.kind is p.POSITIONAL_ONLY:
            items = [*items[:-1], item, "/"]
        else:
            items.append(item)
    return items


def describe(name, value):
    """Describe a function or a class. Of a constant or a module, only the name is recorded."""
    if inspect.isclass(value) and issubclass(value, BaseException):
        public = (b for b in value.__mro__[1:-1] if not b.__name__.startswith("_"))
        return {name: {"bases": [base.__name__ for base in public]}}
    return {name: {"parameters": parameters(value)}} if callable(value) else {}


def describe_object(name, value):
    """Describe an instance, since a class does not show the attributes that `__init__` sets."""
    inherited = dir(tuple) if isinstance(value, tuple) else ()
    names = [n for n in dir(value) if not n.startswith("_") or n in SPECIAL_METHODS]
    names = [n for n in names if n not in inherited]
    methods = [n for n in names if inspect.isroutine(getattr(value, n))]
    facts = {"attributes": [n for n in names if n not in methods]}
    if isinstance(value, tuple):
        facts["tuple"] = list(value._fields)
    if dataclasses.is_dataclass(value):
        facts["fields"] = [field.name for field in dataclasses.fields(value)]
    found = {name: facts}
    for method in methods:
        found |= describe(f"{name}.{method}", getattr(value, method))
    return found


def objects():
    """One of each object that users make or get back, named by how they get it."""
    found = {}
    for name, (arguments, shape) in OPERATORS.items():
        operator = importlib.import_module(f"opkernels.{name}")
        param = found[f"{name}.Param()"] = operator.Param(*arguments)
        dtype = "uint8" if shape == PICTURE else "float32"
        found[f"{name}.plan()"] = operator.plan(shape, dtype, param, "reference")
    builder = net.Builder()
    layer = builder.input("x", MAPS).relu()
    graph = builder.graph(layer)
    model = net.compile(graph, "reference")
    profile = model.profile()
    made = {
        "conv2d.Quant()": (conv2d.Quant((1.0, 0), (1.0, 0), (1.0, 0)), conv2d.Quant),
        "preprocess.Mapping()": (found["preprocess.plan()"].mapping(), preprocess.Mapping),
        "net.Builder()": (builder, net.Builder),
        "net.Layer()": (layer, net.Layer),
        "net.Graph()": (graph, net.Graph),
        "net.Model()": (model, net.Model),
        "net.Memory()": (model.memory(), net.Memory),
        "net.Profile()": (profile, net.Profile),
    }
    for name, (value, kind) in made.items():
        assert isinstance(value, kind), name
        found[name] = value
    return found | {
        "net.Graph().inputs[name]": graph.inputs["x"],
        "net.Graph().nodes[i]": graph.nodes[0],
        "net.Profile().rows[i]": profile.rows[0],
        "testing.Case()": testing.Case(found["conv2d.Param()"], MAPS, "float32"),
        "testing.Checker()": testing.Checker(),
    }


def describe_kernels():
    kernels = testing.kernels("reference") + testing.kernels("cpu")
    shared = [name for name in KERNEL_ATTRIBUTES if all(hasattr(k, name) for k in kernels)]
    families = [f for f in sorted({k.family for k in kernels}) if testing.kernels("cpu", f)]
    return {"opkernels.testing.kernels()[i]": {"attributes": shared, "families": families}}


def command_parser():
    """The parser that `main` builds, caught before it parses anything."""
    with (
        mock.patch.object(
            argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit
        ) as parse,
        pytest.raises(SystemExit),
    ):
        main([])
    return parse.call_args.args[0]


def describe_command(name, parser):
    """A positional argument is recorded under its position, and a flag under each spelling."""
    required, found, position = [], {}, 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, inner in action.choices.items():
                found |= describe_command(f"{name} {command}", inner)
            continue
        facts = {"nargs": action.nargs, "default": action.default}
        if isinstance(action.default, Path):
            facts["default"] = action.default.as_posix()
        if action.choices is not None:
            facts["choices"] = list(action.choices)
        if isinstance(action, argparse._AppendAction):
            facts["repeats"] = True
        if not (spellings := action.option_strings):
            position += 1
            spellings, facts["metavar"] = [f"<argument {position}>"], action.metavar or action.dest
        if action.required and action.nargs != "*":
            required.append(spellings)
        found |= {f"{name} {spelling}": facts for spelling in spellings}
    return {name: {"required": required}} | found


@functools.cache
def current_api():
    api = {}
    for name in MODULES:
        module = importlib.import_module(name)
        api[name] = {"names": sorted(module.__all__)}
        for member in module.__all__:
            api |= describe(f"{name}.{member}", getattr(module, member))
    for name, value in objects().items():
        api |= describe_object(f"opkernels.{name}", value)
    api |= describe("opkernels.cli.main", main) | describe_kernels()
    api |= describe_command("$ opkernels", command_parser())
    return json.loads(json.dumps(api))


# Comparing two descriptions.


class Parameter(NamedTuple):
    position: int | None
    by_keyword: bool
    default: str | None


def parsed(items):
    """The parameters by name. No caller sees the names of *args and **kwargs, so they have none."""
    found, positional = {}, True
    for item in items:
        name, _, default = item.partition("=")
        if name == "/":
            found = {name: p._replace(by_keyword=False) for name, p in found.items()}
        elif name == "*":
            positional = False
        elif name.startswith("**"):
            found["**kwargs"] = Parameter(None, False, "{}")
        elif name.startswith("*"):
            found["*args"], positional = Parameter(len(found), False, "()"), False
        else:
            found[name] = Parameter(len(found) if positional else None, True, default or None)
    return found


def parameter_breaks(old, new):
    old, new = parsed(old), parsed(new)
    for name, was in old.items():
        if (now := new.get(name)) is None:
            yield f"parameter {name} was removed or renamed"
            continue
        if was.position is not None and now.position is None:
            yield f"parameter {name} became keyword-only"
        elif was.position not in (None, now.position):
            yield f"parameter {name} moved from position {was.position} to {now.position}"
        if was.by_keyword and not now.by_keyword:
            yield f"parameter {name} became positional-only"
        if was.default is not None and now.default is None:
            yield f"parameter {name} became required"
        elif was.default not in (None, now.default):
            yield f"the default of {name} changed from {was.default} to {now.default}"
    for name, now in new.items():
        if name not in old and now.default is None:
            yield f"the new parameter {name} is required"


def fact_breaks(old, new):
    if "choices" in new and "choices" not in old:
        yield f"it took any value, and now only {new['choices']}"
    for fact, was in old.items():
        now = new.get(fact)
        if fact == "parameters":
            yield from parameter_breaks(was, now or [])
        elif fact == "choices" and now is None:
            continue
        elif fact in ("names", "attributes", "bases", "families", "choices"):
            yield from (f"its {fact} lost {item}" for item in was if item not in (now or []))
        elif fact == "required":
            before = {spelling for spellings in was for spelling in spellings}
            yield from (f"{s[-1]} became required" for s in now if before.isdisjoint(s))
        elif fact == "fields":
            if (now or [])[: len(was)] != was:
                yield f"its fields changed from {was} to {now}"
        elif now != was:  # Even a longer tuple is a break, since callers unpack it.
            yield f"its {fact} changed from {was!r} to {now!r}"


def breaks(old, new):
    """What would stop code that was written for `old` from working with `new`."""
    found = []
    for name, facts in old.items():
        reasons = fact_breaks(facts, new[name]) if name in new else ["it was removed or renamed"]
        found += [f"{name}: {reason}" for reason in reasons]
    return found


@pytest.mark.parametrize("file", sorted(RELEASES.glob("*.json")), ids=lambda file: file.stem)
def test_nothing_in_a_release_is_broken(file):
    found = breaks(json.loads(file.read_text()), current_api())
    assert not found, "\n".join([f"These break code that was written for {file.stem}:", *found])


def test_the_first_release_is_recorded():
    assert (RELEASES / "0.1.0.json").is_file()


def check(old, new, message):
    """The message is part of the first break, or None if there must be no break."""
    found = breaks(old, new)
    assert message in found[0] if message else not found


@pytest.mark.parametrize(
    ("new", "message"),
    [
        (lambda a, b=1, *, c=2: 0, None),
        (lambda a, b=1, d=0, *, e=0, c=2: 0, None),
        (lambda a=0, b=1, c=2, *more, **others: 0, None),
        (lambda a, b=1: 0, "f: parameter c was removed"),
        (lambda x, b=1, *, c=2: 0, "a was removed or renamed"),
        (lambda a, d=0, b=1, *, c=2: 0, "b moved from position 1 to 2"),
        (lambda a, *, b=1, c=2: 0, "b became keyword-only"),
        (lambda a, /, b=1, *, c=2: 0, "a became positional-only"),
        (lambda a, b, *, c=2: 0, "b became required"),
        (lambda a, b=1, *, c=3: 0, "default of c changed from 2 to 3"),
        (lambda a, b=1, *, c=2, d: 0, "new parameter d is required"),
    ],
)
def test_changes_to_a_signature(new, message):
    check(describe("f", lambda a, b=1, *, c=2: 0), describe("f", new), message)


@pytest.mark.parametrize(
    ("flags", "settings", "message"),
    [
        (["-m", "--mode"], {}, None),
        (["-m", "--mode", "--kind"], {"choices": ["c", "b", "a"]}, None),
        (["-m", "--mode"], {"choices": None}, None),
        (["--mode"], {}, "run -m: it was removed"),
        (["-m", "--mode"], {"choices": ["a"]}, "its choices lost b"),
        (["-m", "--mode"], {"default": "b"}, "its default changed from 'a' to 'b'"),
        (["-m", "--mode"], {"nargs": 2}, "its nargs changed"),
        (["-m", "--mode"], {"required": True}, "--mode became required"),
    ],
)
def test_changes_to_a_command(flags, settings, message):
    def command(*flags, **settings):
        parser = argparse.ArgumentParser()
        parser.add_argument(*flags, **{"choices": ["a", "b"], "default": "a"} | settings)
        return describe_command("run", parser)

    check(command("-m", "--mode"), command(*flags, **settings), message)


@pytest.mark.parametrize(
    ("owner", "name", "value", "message"),
    [
        (net.Model, "warm", lambda self: 0, None),
        (net, "__all__", net.__all__[1:], f"opkernels.net: its names lost {net.__all__[0]}"),
        (net.Layer, "tanh", lambda self: 0, "Layer().tanh: parameter name was removed"),
        (net.Model, "tune", None, "Model().tune: it was removed"),
        (net.Memory, "total", lambda self: 0, "Memory(): its attributes lost total"),
        (net.Memory, "_fields", ("live", "scratch", "tensors"), "Memory(): its tuple changed"),
        (opkernels, "DeviceError", type("DeviceError", (Exception,), {}), "lost RuntimeError"),
    ],
)
def test_changes_to_the_library(monkeypatch, owner, name, value, message):
    old = current_api()
    monkeypatch.setattr(owner, name, value, raising=False)
    check(old, current_api.__wrapped__(), message)


def record(version):
    """Write one line for each thing, so that two releases are easy to compare."""
    if version != opkernels.__version__:
        sys.exit(f"{Path(opkernels.__file__).parent} is {opkernels.__version__}, not {version}")
    if (file := RELEASES / f"{version}.json").exists():
        sys.exit(f"{file} exists, and a release's record must not change")
    lines = (f"{json.dumps(k)}: {json.dumps(v)}" for k, v in sorted(current_api().items()))
    file.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    recorder = argparse.ArgumentParser(description="Record the installed version's public API.")
    recorder.add_argument("version")
    record(recorder.parse_args().version)
