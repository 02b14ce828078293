import concurrent.futures
import shutil
import tempfile
import zipfile
from pathlib import Path

import pytest

import opkernels
from opkernels._backends.cpu import compiler, target
from opkernels._core import cache, files, sources


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OPKERNELS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_code_is_built_once_for_its_inputs(folder):
    assert cache.compiled("k", 1, lambda: b"one") == b"one"
    assert cache.compiled("k", 1, lambda: b"again") == b"one"
    assert cache.compiled("k", 2, lambda: b"two") == b"two"


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"?"])
def test_a_damaged_file_is_built_again(folder, damage):
    cache.compiled("k", 1, lambda: b"one")
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cache.compiled("k", 1, lambda: b"mended") == cache.compiled("k", 1, bytes) == b"mended"


def test_a_file_under_anothers_name_is_not_taken(folder):
    for inputs in 1, 2:
        cache.compiled("k", inputs, lambda inputs=inputs: bytes([inputs]))
    first, second = folder.iterdir()
    first.write_bytes(content := second.read_bytes())
    assert [cache.compiled("k", i, lambda i=i: bytes([i])) for i in (1, 2)] == [b"\1", b"\2"]
    assert first.read_bytes() != content


def test_a_folder_that_cannot_be_made_has_a_private_stand_in(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    folder.write_text("a file")
    assert cache.compiled("k", 1, lambda: b"one") == cache.compiled("k", 1, bytes) == b"one"
    (spare,) = tmp_path.glob("opkernels-*")
    spare.chmod(0o777)  # now anybody could have put code there
    assert cache.compiled("k", 1, lambda: b"two") == b"two"
    assert cache.compiled("k", 1, lambda: b"three") == b"three"


def test_writers_that_race_or_are_killed_leave_only_whole_files(folder, python):
    program = """
import os, signal, time
from opkernels._core import cache
def work():
    for i in range(10**6):
        code = bytes([i % 3]) * (1 << 20)
        if cache.compiled("k", i % 3, lambda: code) != code:
            os.write(1, b"poisoned")
        for path in cache.directory().glob("*.bin") if i % 2 else ():
            path.unlink(missing_ok=True)
for _ in range(8):
    children = [os.fork() or work() for _ in range(3)]
    time.sleep(0.06)
    for child in children:
        os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
"""
    assert python(program) == ""
    for path in folder.glob("*.bin"):
        assert path.stat().st_size == 32 + (1 << 20)
        path.unlink()
    for i in range(3):
        cache.compiled("k", i, bytes)
    assert [path.suffix for path in folder.iterdir()] == [".bin"] * 3


def test_the_file_that_another_writer_is_writing_is_left_alone(folder, monkeypatch):
    path, replace = folder / "k.bin", Path.replace

    def overtaken(draft, target):
        monkeypatch.setattr(Path, "replace", replace)
        assert cache._store(path, b"first")
        return replace(draft, target)

    monkeypatch.setattr(Path, "replace", overtaken)
    assert cache._store(path, b"second")
    assert [file.read_bytes() for file in folder.iterdir()] == [b"second"]


def test_threads_that_replace_one_file_do_not_mix_their_contents(tmp_path):
    def write():
        with files.replacing(tmp_path / "file") as inner:
            inner.write(b"another thread's")

    with files.replacing(tmp_path / "file") as outer:
        with concurrent.futures.ThreadPoolExecutor() as pool:
            pool.submit(write).result()
        outer.write(b"last")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"last"]


def test_a_package_that_a_kernel_imports_is_hashed_too():
    files = compiler.imported_files("opkernels._kernels.window.cpu.kernel")
    assert sources.PACKAGE / "_backends/cpu/__init__.py" in files


def test_the_package_runs_from_a_zip(tmp_path, python):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for file in sources.PACKAGE.rglob("*.py"):
            archive.write(file, file.relative_to(sources.PACKAGE.parent))
        for file in sources.PACKAGE.parent.glob("kernels_*/*/*.*"):
            archive.write(file, "opkernels" / file.relative_to(sources.PACKAGE.parent))
    program = """
import numpy as np, opkernels
from opkernels import pool
from opkernels._backends.cpu import compiler
from opkernels._core.sources import Source
assert "all.zip" in opkernels.__file__ and "__global__" in Source.of("ops/window.cu").text()
x, param = np.float32([[[[1, 2], [4, 3]]]]), pool.Param("max")
print({pool.op(x, param, device).item() for device in opkernels.devices()})
print(len(compiler.imported_files("opkernels._backends.cpu.pool_kernel")))
"""
    files = len(compiler.imported_files("opkernels._backends.cpu.pool_kernel"))
    assert python(program, tmp_path, PYTHONPATH=str(tmp_path / "all.zip")) == f"{{4.0}}\n{files}"


def test_numbas_switches(folder, python):
    program = """
import numba, numpy as np
from opkernels import pool
from opkernels._backends.cpu import target
y = pool.op(np.float32([[[[1, 2], [4, 3]]]]), pool.Param("max"))
print(y.item(), numba.config.DISABLE_JIT, target.host().isa.startswith("avx"))
"""
    switches = {f"NUMBA_{name}": "1" for name in ("DISABLE_JIT", "BOUNDSCHECK", "DEBUGINFO")}
    assert python(program, NUMBA_OPT="0", NUMBA_ENABLE_AVX="0", **switches) == "4.0 1 False"


def test_another_processor_has_files_of_its_own(folder):
    here, kernel = target.host(), ("opkernels._backends.cpu.pool_kernel:replayer", ())
    others = here._replace(features=""), here._replace(cpu="generic", features="-sse4.2")
    for processor in here, *others, here:
        compiler.object_code(*kernel, processor)
    assert len(list(folder.iterdir())) == len({here, *others})


def test_an_edit_to_a_helper_reaches_a_cpu_kernel(tmp_path, folder, python):
    shutil.copytree(Path(opkernels.__file__).parent, tmp_path / "opkernels")
    program = """
import sys, numpy as np
from opkernels import conv2d
param = conv2d.Param([[[[1]]]], activation="relu6", layout="NHWC")
y = conv2d.op(np.full((1, 1, 1, 1), 9, "f"), param)
print(y.item(), "numba" in sys.modules)
"""
    assert python(program, tmp_path) == "6.0 True"
    assert python(program, tmp_path) == "6.0 False"
    helper = tmp_path / "opkernels/_core/functions.py"
    helper.write_text(helper.read_text().replace("clip(x, 0, 6)", "clip(x, 0, 7)"))
    assert python(program, tmp_path) == "7.0 True"


@pytest.mark.parametrize(("name", "kernel"), [("kernels_cuda", "a.cu"), ("kernels_cl", "a.cl")])
def test_an_edit_to_a_header_changes_the_text_that_is_cached(tmp_path, monkeypatch, name, kernel):
    monkeypatch.setattr(sources, "PACKAGE", tmp_path)
    (tmp_path / name).mkdir()
    (tmp_path / name / kernel).write_text('#include "b.h"\n#include "c.h"\n')
    (tmp_path / name / "b.h").write_text('#include "c.h"\n')
    for content in ("int one;", "int two;"):
        (tmp_path / name / "c.h").write_text(content)
        assert sources.Source.of(kernel).text().count(content) == 1


def test_the_garbage_collector_may_free_a_compiled_module(python):
    program = """
import gc
from opkernels._backends.cpu import compiler, target
for _ in range(3):
    server = "opkernels._backends.cpu.pool_kernel:server"
    cycle = [compiler._llvm_module(server, (0,), target.host())]
    cycle.append(cycle)
    del cycle
    print(gc.collect() > 0, end="")
"""
    assert python(program, MALLOC_PERTURB_="165") == "True" * 3
