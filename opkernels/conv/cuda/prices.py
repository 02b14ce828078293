"""Microseconds on an H100 for what costs.py counts. `bench.fit_cuda_costs` writes this."""

PRICES = {
    "direct": {
        "lines_in": 0.00187, "lines_out": 0.000118, "weights": 0.000257, "own": 0.00213,
        "own_loads": 0.000122, "own_stores": 0.0422, "turn": 0.039, "waits": 0.169,
        "loads": 0.00774, "products": 0.000128, "stores": 0.0179, "tested": 0.0042,
        "thread": 0.0769, "widened": 2.67e-05, "read": 3.81e-08, "uncached": 3.9e-08,
        "written": 5.69e-07, "launch": 1.25,
    },
    "fft": {
        "read": 1.82e-08, "uncached": 5.67e-07, "written": 8.53e-08, "alone": 0.000186,
        "latency": 0.604, "launch": 5.8, "launches": 0.445, "products": 7.13e-07,
        "spectra": 4.62e-06, "strided": 3.42e-07, "tile": 1.84e-05, "transforms": 0.000668,
    },
    "general": {
        "gathers": 0.00416, "products": 6.35e-05, "step": 0.0918, "read": 1.13e-07,
        "uncached": 2.3e-08, "written": 4.21e-07, "latency": 0.322, "launch": 0.962, "round": 0.623,
    },
    "hopper": {
        "chain_float16": 2.8e-05, "chain_float32": 3.09e-05, "chain_scattered": 0.000115,
        "chain_uint8": 0.000113, "instruction": 1.12e-05, "latency": 0.302, "own": 4.53e-06,
        "settling": 5.8e-07, "splitting": 0.108, "step": 0.0866, "tap": 0.0374, "turn": 0.616,
        "all_inputs": 5.54e-06, "all_weights": 6.89e-06, "inputs": 5.34e-07, "rows": 0.00137,
        "weights": 1.61e-06, "read": 9.71e-08, "uncached": 2.31e-07, "written": 1.19e-07,
        "cluster": 0.914, "crowded": 0.242, "crowded_cluster": 0.214, "exposed": 0.0864,
        "first_stage": 2.77e-05, "last_float16": 2.34e-05, "last_float32": 2.38e-05,
        "last_scattered": 1.54e-05, "last_uint8": 1.39e-05, "launch": 0.105, "repack": 1.75,
        "repacked": 0.0038, "shared_cluster": 0.0231, "shared_sums": 0.00012, "splits": 0.0196,
        "filled": 1.5e-06, "inputs_read": 4.21e-05, "weights_read": 3.24e-06,
        "stores_float16": 4.28e-05, "stores_float32": 0.00013, "stores_scattered": 0.000198,
        "stores_uint8": 2.15e-05, "gaps": 0.00738, "handover": 0.0104, "power": 2.27e-06,
        "products": 8.4e-07, "two_stages": 0.244,
    },
    "mma": {
        "chain_float16": 4.46e-06, "chain_float32": 1.77e-05, "chain_scattered": 0.000531,
        "chain_uint8": 4.87e-06, "own": 3.51e-05, "step": 0.142, "turn": 0.04, "gathers": 0.00175,
        "issue_float16": 6.8e-05, "issue_float32": 0.000134, "issue_scattered": 4.12e-05,
        "issue_uint8": 0.000101, "products": 1.13e-05, "weights": 1.25e-05, "read": 1.33e-07,
        "uncached": 1.89e-07, "written": 2.07e-07, "launch": 1.81, "repack": 1.34,
        "repacked": 0.00421,
    },
    "patch": {
        "batch": 0.584, "chain_float16": 3.08e-06, "chain_float32": 4.33e-05,
        "chain_scattered": 0.000334, "chain_uint8": 8.34e-05, "own": 8.55e-06, "slice": 0.0395,
        "turn": 0.0138, "batches": 0.0547, "issue_float16": 6.96e-05, "issue_float32": 0.000143,
        "issue_scattered": 2e-05, "issue_uint8": 0.000155, "loads": 6.65e-06, "products": 4.22e-06,
        "reads": 0.000203, "tile": 0.324, "read": 2.09e-07, "uncached": 4.81e-08,
        "written": 1.19e-07, "launch": 1.12, "weights": 3.25e-06,
    },
    "winograd": {
        "gemm": 0.96, "launches": 3.08, "planar": 1.68e-06, "points_read": 5.22e-07,
        "points_uncached": 1.25e-08, "points_written": 5.52e-07,
    },
}  # fmt: skip
