"""This module holds the cost coefficients of the OpenCL convolutions.

Each is in microseconds per unit of a cost feature, as `bench.fit_device_costs` fits them. The GPU
schedule was measured on an H100, and the CPU schedule with PoCL on two Zen 1 cores. The GEMV
entries ("row_cpu", "row_gpu") are not fitted: they are the lowest launch overhead and the cost
that the memory bandwidth implies.
"""

COEFFICIENTS = {
    "depthwise_cpu": {
        "launch": 46.6, "loads": 3.98e-05, "moved": 1.44e-06, "outputs": 0.000501,
        "tested": 0.00025,
    },
    "depthwise_gpu": {
        "turn": 0.489, "waits": 0.223, "item": 0.213, "lanes": 0.00267, "loads": 0.0143,
        "read": 6.29e-08, "uncached": 2.78e-07, "written": 1.82e-07, "launch": 5.88,
    },
    "direct_cpu": {
        "columns": 0.00563, "gathered": 0.000465, "halved": 0.000125, "items": 0.135,
        "launch": 45.5, "loads": 4.37e-05, "products": 2.66e-05, "scattered": 0.00192,
        "steps": 0.0023, "stores": 0.00168, "tested": 5.72e-05, "tile": 0.00726,
    },
    "direct_gpu": {
        "lines_in": 0.000394, "lines_out": 0.00125, "turn": 0.298, "waits": 0.197, "item": 0.0356,
        "loads": 0.00253, "products": 0.000612, "stores": 0.00172, "read": 6.77e-07,
        "uncached": 3.99e-07, "written": 9e-07, "groups": 0.0133, "launch": 5.88,
    },
    "fft_cpu": {
        "apart": 2.25e-05, "beyond": 0.000421, "filters": 0.000981, "forward": 0.00199,
        "launch": 97.2, "launches": 0.483, "levels": 0.000167, "products": 0.000604,
        "spectra": 0.00121, "written": 0.000733,
    },
    "fft_gpu": {
        "read": 1.23e-07, "uncached": 7.04e-08, "written": 1.06e-06, "apart": 9.44e-07,
        "filters": 1.47e-07, "latency": 0.209, "launch": 8.6, "launches": 10.4,
        "products": 6.71e-06, "rounds": 0.0013, "spectra": 3.3e-06, "tile": 0.00139,
        "transforms": 0.000688,
    },
    "gemm_cpu": {
        "blocks": 0.0883, "broadcasts": 0.00023, "kept": 0.0047, "launch": 67.8, "planar": 0.000384,
        "products": 1.5e-05, "runs": 0.00272, "scattered": 0.000216, "spilled": 0.00644,
        "staged": 0.000168, "steps": 0.00126, "weights": 0.000627, "written": 0.000147,
    },
    "gemm_gpu": {
        "own": 0.000872, "own_gathers": 0.0388, "own_outputs": 0.0582, "turn": 0.087,
        "waits": 0.0774, "apart": 5.65e-05, "gathers": 1.09e-06, "items": 0.0014,
        "outputs": 7.08e-05, "products": 4.38e-06, "reads": 4.28e-08, "scalar": 2.12e-05,
        "staged": 5.59e-05, "steps": 0.000297, "tested": 3.84e-05, "read": 5.14e-08,
        "uncached": 4.23e-08, "written": 5.58e-07, "launch": 5.0, "squares": 0.0241,
    },
    "row_cpu": {
        "launch": 45.5, "weights": 5e-05,
    },
    "row_gpu": {
        "launch": 5.0, "weights": 4e-07,
    },
    "winograd_cpu": {
        "far": 0.000211, "forward": 0.00632, "gathered": 0.007, "inverse": 0.0002, "kept": 0.000114,
        "launch": 80.2, "long_lines": 0.0001, "near": 0.00146, "products": 0.000361,
        "scattered": 0.00146, "steps": 0.000833, "written": 0.00066,
    },
    "winograd_gpu": {
        "gemm": 0.967, "launches": 11.2, "planar": 3.08e-06, "points": 0.049,
        "points_read": 3.15e-07, "points_uncached": 1.97e-07, "points_written": 2.82e-07,
    },
}  # fmt: skip
