"""A pytest plugin that puts our functions in SciPy's place, for the tests that SciPy installs."""

import scipy.ndimage
import scipy.signal
from scipy._lib._array_api import xp_capabilities_table

from opkernels import ndimage, signal

for ours, theirs in (ndimage, scipy.ndimage), (signal, scipy.signal):
    for name in ours.__all__:
        # SciPy's tests look up which array libraries each function supports.
        xp_capabilities_table[getattr(ours, name)] = xp_capabilities_table[getattr(theirs, name)]
        setattr(theirs, name, getattr(ours, name))
