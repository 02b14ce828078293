"""Microseconds on an H100 for what kernels count, from `bench.fit_device_costs`.

Those of "row" are not fitted: they are the memory of "hopper" and the launch of "general".
"""

PRICES = {
    "direct": {
        "lines_in": 0.00124, "lines_out": 0.004, "weights": 0.00216, "own": 0.00163,
        "own_lines": 0.000553, "own_loads": 0.00171, "own_stores": 0.0042, "own_tested": 0.000431,
        "turn": 0.0208, "waits": 0.168, "loads": 0.00648, "products": 0.000432, "stores": 0.0163,
        "tested": 0.00494, "thread": 0.0773, "widened": 6.31e-05, "read": 9.24e-08,
        "uncached": 1.16e-07, "written": 4.59e-07, "first_loads": 0.0011, "first_stores": 0.116,
        "launch": 0.885,
    },
    "fft": {
        "read": 1.38e-07, "uncached": 2.56e-07, "written": 7.08e-08, "alone": 9e-05,
        "latency": 0.458, "launch": 4.66, "launches": 2.88, "products": 1.11e-06,
        "spectra": 4.23e-06, "strided": 6.64e-07, "tile": 0.000449, "transforms": 0.000632,
    },
    "general": {
        "gathers": 0.0048, "products": 7.82e-05, "step": 0.0641, "read": 7.65e-08,
        "uncached": 1.65e-08, "written": 5.43e-07, "latency": 0.27, "launch": 1.11, "round": 0.403,
    },
    "hopper": {
        "chain_float16": 2.47e-05, "chain_float32": 9.59e-06, "chain_planar": 0.000125,
        "chain_uint8": 4.31e-05, "chain_unaligned": 1.14e-05, "instruction": 1.6e-05,
        "latency": 0.0406, "own": 1.98e-07, "settling": 5.27e-05, "splitting": 0.129,
        "step": 0.0567, "tap": 0.0635, "turn": 0.497, "all_inputs": 8e-06, "all_weights": 5.75e-06,
        "inputs": 5.19e-07, "paired_copies": 2.83e-06, "rows": 0.00141, "split_copies": 3.99e-06,
        "weights": 5.55e-07, "read": 1.38e-07, "uncached": 2.08e-07, "written": 1.23e-07,
        "cluster": 0.485, "crowded": 0.407, "crowded_cluster": 0.29, "exposed": 0.205,
        "first_stage": 1.11e-05, "last_float16": 8.31e-06, "last_float32": 2e-05,
        "last_planar": 2.99e-05, "last_uint8": 3.88e-05, "last_unaligned": 0.000105, "launch": 0.46,
        "repack": 1.78, "repacked": 0.00385, "shared_cluster": 0.00984, "shared_sums": 0.000118,
        "split_weights": 1.65e-08, "splits": 0.0142, "filled": 1.7e-07, "inputs_read": 8.32e-05,
        "paired_reads": 0.000153, "weights_read": 3.65e-06, "stores_float16": 7.91e-05,
        "stores_float32": 0.000155, "stores_planar": 0.000324, "stores_uint8": 9.62e-05,
        "stores_unaligned": 3.51e-05, "gaps": 0.0274, "handover": 0.266,
        "paired_products": 4.42e-06, "power": 2.68e-06, "products": 9.91e-07, "two_stages": 0.143,
    },
    "mma": {
        "chain_float16": 9.77e-06, "chain_float32": 1.51e-05, "chain_planar": 0.000292,
        "chain_uint8": 0.000154, "chain_unaligned": 0.000158, "own": 3.2e-05,
        "own_splitting": 0.000128, "step": 0.155, "turn": 0.046, "gathers": 0.00199,
        "issue_float16": 8.62e-05, "issue_float32": 0.000126, "issue_planar": 3.48e-05,
        "issue_uint8": 0.00013, "issue_unaligned": 4.32e-05, "products": 8.83e-06,
        "splitting": 0.0011, "weights": 8.87e-06, "read": 4.69e-08, "uncached": 1.96e-07,
        "written": 2.41e-07, "launch": 1.65, "repack": 3.22, "repacked": 0.00367,
    },
    "patch": {
        "batch": 0.81, "chain_float16": 0.000149, "chain_float32": 0.000234,
        "chain_planar": 0.000378, "chain_uint8": 0.000232, "chain_unaligned": 0.000108,
        "own": 1.03e-05, "slice": 0.0143, "turn": 0.0094, "batches": 0.129,
        "issue_float16": 1.13e-06, "issue_float32": 1.98e-05, "issue_planar": 6.47e-05,
        "issue_uint8": 6.82e-05, "issue_unaligned": 7.01e-05, "loads": 6.81e-05,
        "products": 7.18e-06, "reads": 0.00011, "tile": 0.233, "read": 9.12e-08,
        "uncached": 7.91e-09, "written": 3.32e-07, "launch": 0.687, "weights": 8.43e-06,
        "planes": 0.00055,
    },
    "row": {
        "read": 1.38e-07, "uncached": 2.08e-07, "written": 1.23e-07, "launch": 1.11,
    },
    "winograd": {
        "gemm": 1.09, "launches": 2.71, "planar": 2.47e-06, "points_read": 4.04e-07,
        "points_uncached": 3.77e-08, "points_written": 5.53e-07,
    },
}  # fmt: skip
