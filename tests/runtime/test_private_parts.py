"""The private parts of Numba and NumPy that the CPU backend leans on."""

import tomllib
from pathlib import Path

import numba
import numpy as np
from packaging.requirements import Requirement

from opkernels._backends.cpu import abi


def test_numba_has_an_upper_bound_that_admits_the_version_under_test():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))
    requirements = map(Requirement, project["project"]["dependencies"])
    (allowed,) = (each.specifier for each in requirements if each.name == "numba")
    assert numba.__version__ in allowed
    assert "99" not in allowed


def test_the_quick_way_to_an_address_is_used_only_if_it_is_right():
    array = np.zeros((4, 4))[1:, ::-1]
    assert abi.address is abi._address_in_struct
    assert abi.address(array) == abi._checked(id)(array) == array.ctypes.data


def test_a_build_loads_little_of_numba_and_leaves_it_whole(python, tmp_path):
    program = """
import sys, numba, numpy as np
from opkernels import pool
pooled = lambda kind: pool.op(np.float32([[[[1, 2], [4, 3]]]]), pool.Param(kind)).item()
print(pooled("max"), "numba.np.arraymath" in sys.modules)
print(numba.njit(lambda x: np.median(x) + len("abc".upper()))(np.arange(5.0)), pooled("average"))
"""
    assert python(program, OPKERNELS_CACHE_DIR=str(tmp_path)) == "4.0 False\n5.0 2.5"
