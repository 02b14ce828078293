"""Microseconds for what kernels count, from `bench.fit_device_costs`.

The GPU schedule's are an H100's, and the CPU schedule's are PoCL's on two cores of Zen 1.
"""

from collections import defaultdict

PRICES = defaultdict(lambda: defaultdict(lambda: 1e-3))
