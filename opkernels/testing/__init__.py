"""This package checks every registered kernel against the reference. It needs Hypothesis.

>>> checker = Checker()
>>> for kernel in kernels("cpu", "conv"):  # doctest: +SKIP
...     checker.explore(kernel, "cpu")
>>> checker.assert_complete(["cpu"], "conv")  # doctest: +SKIP

`check_all()` does that for every kernel of every available device.
"""

from opkernels._kernels.conv.accuracy import assert_conv_close
from opkernels.testing.case import Case
from opkernels.testing.checker import Checker, cases, check_all, kernels

__all__ = ["Case", "Checker", "assert_conv_close", "cases", "check_all", "kernels"]
