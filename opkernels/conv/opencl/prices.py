"""Microseconds for what kernels count, from `bench.fit_device_costs`.

The GPU schedule's are an H100's, and the CPU schedule's are PoCL's on two cores of Zen 1.
"""

PRICES = {
    "depthwise_cpu": {
        "launch": 0.0671, "loads": 6.9e-05, "moved": 8.44e-05, "tested": 0.000222, "tile": 0.0523,
    },
    "depthwise_gpu": {
        "turn": 0.316, "waits": 0.252, "item": 0.189, "lanes": 0.0027, "loads": 0.0145,
        "read": 3.57e-08, "uncached": 1.25e-07, "written": 4.48e-07, "launch": 6.02,
    },
    "direct_cpu": {
        "columns": 0.00349, "halved": 1e-4, "steps": 1e-4, "gathered": 0.000486, "items": 0.241, "launch": 10.3, "loads": 5.96e-05,
        "products": 5.18e-05, "scattered": 0.000438, "stores": 0.00273, "tested": 0.000241,
        "tile": 0.0236,
    },
    "direct_gpu": {
        "lines_in": 0.000437, "lines_out": 0.000504, "turn": 0.186, "waits": 0.197, "item": 0.04,
        "loads": 0.00251, "products": 0.000572, "stores": 0.00136, "read": 1.97e-07,
        "uncached": 4.87e-08, "written": 3.51e-07, "groups": 0.012, "launch": 5.94,
    },
    "fft_cpu": {
        "apart": 1.57e-05, "beyond": 0.000438, "filters": 0.00132, "forward": 0.00246,
        "launch": 103.0, "launches": 0.0452, "levels": 0.000128, "products": 0.000102,
        "spectra": 0.00158, "written": 0.000836,
    },
    "fft_gpu": {
        "read": 2.33e-08, "uncached": 2.45e-07, "written": 1.23e-06, "apart": 7.45e-07,
        "filters": 4.16e-07, "latency": 0.214, "launch": 7.98, "launches": 9.4,
        "products": 8.09e-06, "rounds": 0.000538, "spectra": 3.32e-06, "tile": 0.00133,
        "transforms": 0.000671,
    },
    "gemm_cpu": {
        "blocks": 0.377, "broadcasts": 0.000239, "kept": 0.00379, "launch": 60.7,
        "planar": 0.000393, "products": 1.73e-05, "runs": 0.0018, "scattered": 0.000691,
        "spilled": 0.0067, "staged": 0.000106, "steps": 0.00135, "weights": 0.000446,
        "written": 0.000271,
    },
    "gemm_gpu": {
        "own": 0.000706, "own_gathers": 0.0294, "own_outputs": 0.0554, "turn": 0.0503,
        "waits": 0.154, "tested": 1e-5, "apart": 8.74e-05, "gathers": 3.37e-05, "items": 0.00127,
        "outputs": 3.65e-05, "products": 4.48e-06, "reads": 1.2e-07, "scalar": 5.47e-05,
        "staged": 5.04e-05, "steps": 0.000368, "read": 1.59e-07, "uncached": 3.65e-07,
        "written": 3.6e-07, "launch": 4.78, "squares": 0.0375,
    },
    "winograd_cpu": {
        "far": 0.000306, "forward": 0.00744, "gathered": 0.00569, "inverse": 0.0055,
        "kept": 0.00065, "launch": 36.2, "long_lines": 1.94e-05, "near": 0.00152,
        "products": 0.000288, "scattered": 0.00213, "steps": 0.00104, "written": 0.00019,
    },
    "winograd_gpu": {
        "gemm": 1.08, "launches": 11.8, "planar": 2.13e-06, "points": 0.0353,
        "points_read": 3.76e-07, "points_uncached": 1.75e-08, "points_written": 2.78e-07,
    },
}  # fmt: skip
