"""Microseconds on an H100 for what kernels count, from `bench.fit_cuda_costs`."""

PRICES = {
    "direct": {
        "lines_in": 0.0013, "lines_out": 0.00522, "weights": 0.00196, "own": 0.00171,
        "own_loads": 0.00402, "own_stores": 0.0709, "turn": 0.024, "waits": 0.181, "loads": 0.007,
        "products": 0.000264, "stores": 0.0271, "tested": 0.00348, "thread": 0.0556,
        "widened": 6.39e-05, "read": 7.68e-08, "uncached": 1.19e-07, "written": 4.74e-07,
        "launch": 1.16,
    },
    "fft": {
        "read": 1.87e-07, "uncached": 2.6e-07, "written": 9.95e-08, "alone": 0.000159,
        "latency": 0.443, "launch": 4.85, "launches": 2.48, "products": 8.25e-07,
        "spectra": 4.43e-06, "strided": 6.77e-07, "tile": 0.000381, "transforms": 0.000594,
    },
    "general": {
        "gathers": 0.00473, "products": 6.95e-05, "step": 0.091, "read": 4.75e-08,
        "uncached": 2.65e-08, "written": 7.24e-07, "latency": 0.26, "launch": 0.988, "round": 0.359,
    },
    "hopper": {
        "chain_float16": 1.98e-05, "chain_float32": 8.31e-06, "chain_planar": 0.000108,
        "chain_uint8": 4e-05, "chain_unaligned": 8.46e-06, "instruction": 1.63e-05,
        "latency": 0.0439, "own": 2.13e-07, "settling": 5.03e-05, "splitting": 0.141,
        "step": 0.0558, "tap": 0.0623, "turn": 0.438, "all_inputs": 9.53e-06,
        "all_weights": 6.17e-06, "inputs": 5.66e-07, "paired_copies": 2.64e-06, "rows": 0.00135,
        "weights": 6.26e-07, "read": 1.21e-07, "uncached": 2.23e-07, "written": 1.11e-07,
        "cluster": 0.592, "crowded": 0.395, "crowded_cluster": 0.369, "exposed": 0.215,
        "first_stage": 1e-05, "last_float16": 5.6e-06, "last_float32": 1.67e-05,
        "last_planar": 1.91e-05, "last_uint8": 3.75e-05, "last_unaligned": 0.000121,
        "launch": 0.521, "repack": 1.7, "repacked": 0.00418, "shared_cluster": 0.0382,
        "shared_sums": 0.000141, "splits": 0.00715, "filled": 1.98e-07, "inputs_read": 8.18e-05,
        "paired_reads": 0.000131, "weights_read": 3.6e-06, "stores_float16": 8.07e-05,
        "stores_float32": 0.000146, "stores_planar": 0.000259, "stores_uint8": 9.85e-05,
        "stores_unaligned": 2.54e-05, "gaps": 0.0227, "handover": 0.166,
        "paired_products": 4.98e-06, "power": 3.18e-06, "products": 8.4e-07, "two_stages": 0.117,
    },
    "mma": {
        "chain_float16": 1.21e-05, "chain_float32": 1.24e-05, "chain_planar": 0.000527,
        "chain_uint8": 1.68e-05, "chain_unaligned": 0.000197, "own": 3.14e-05,
        "own_splitting": 0.00164, "step": 0.114, "turn": 0.0364, "gathers": 0.00248,
        "issue_float16": 7.24e-05, "issue_float32": 0.000124, "issue_planar": 4.78e-06,
        "issue_uint8": 0.000118, "issue_unaligned": 0.000127, "products": 4.48e-06,
        "splitting": 0.00071, "weights": 1.13e-05, "read": 3.84e-08, "uncached": 2.46e-07,
        "written": 1.73e-07, "launch": 1.69, "repack": 2.0, "repacked": 0.00332,
    },
    "patch": {
        "batch": 0.675, "chain_float16": 0.000147, "chain_float32": 0.000195,
        "chain_planar": 0.000351, "chain_uint8": 0.000245, "chain_unaligned": 5.8e-05,
        "own": 1.08e-05, "slice": 0.0235, "turn": 0.00924, "batches": 0.16,
        "issue_float16": 2.62e-06, "issue_float32": 5.81e-05, "issue_planar": 6.63e-05,
        "issue_uint8": 7.23e-05, "issue_unaligned": 0.000115, "loads": 6.26e-05,
        "products": 5.46e-06, "reads": 0.000154, "tile": 0.186, "read": 2.17e-07,
        "uncached": 8.34e-09, "written": 3.22e-07, "launch": 0.815, "weights": 5.5e-06,
    },
    "winograd": {
        "gemm": 1.05, "launches": 2.82, "planar": 2.27e-06, "points_read": 3.91e-07,
        "points_uncached": 5.78e-08, "points_written": 5.66e-07,
    },
}  # fmt: skip
