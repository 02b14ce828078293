"""A pytest plugin that puts our functions in SciPy's place, for the tests that SciPy installs."""

import scipy.ndimage
import scipy.signal

from opkernels import ndimage, signal

for ours, theirs in (ndimage, scipy.ndimage), (signal, scipy.signal):
    for name in ours.__all__:
        # SciPy's tests read what a function supports from its attributes.
        vars(getattr(ours, name)).update(vars(getattr(theirs, name)))
        setattr(theirs, name, getattr(ours, name))
