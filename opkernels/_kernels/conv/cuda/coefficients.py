"""These cost coefficients give the microseconds on an H100 for one unit of each cost feature.

`bench.fit_device_costs` fits them, with three exceptions. "repacked" is a block's time at the
memory's speed. The "row" kernel borrows its launch coefficient from "general", and its memory
coefficients from an earlier fit of "hopper". The "planes" coefficient of "patch" is set for the
slowest layers with hundreds of planes. They take up to four times what the fitted value predicts.
"""

COEFFICIENTS = {
    "banded": {
        "launch": 4.04, "sectors_inputs": 5.38e-05, "sectors_outputs": 2.5e-05,
        "half_sectors_inputs": 6.8e-05, "half_sectors_outputs": 4.5e-05, "planar_inputs": 5.43e-05,
        "planar_outputs": 2.65e-05, "scattered_inputs": 0.0003, "scattered_outputs": 0.0003,
        "activated": 3e-06, "products": 5.53e-06, "read": 4e-07, "uncached": 2e-07,
        "written": 4e-07,
    },
    "depthwise": {
        "expansion": 0.0652, "waves": 0.0426, "last_block": 0.000153, "last_patch": 0.000537,
        "launch": 0.937, "second_launch": 1.25, "start": 0.0022, "products": 0.000404,
        "loads": 0.000171, "outputs": 0.00376, "activated": 0.000274, "copied": 0.0145,
        "expanded": 0.0398, "expanded_activated": 0.00559, "chunks": 0.00868, "pooled": 0.0319,
        "own_start": 0.0564, "own_products": 0.00126, "own_loads": 0.00027, "own_outputs": 0.0527,
        "own_activated": 0.000377, "own_copied": 0.00712, "own_expanded": 0.303,
        "own_expanded_activated": 0.0033, "own_chunks": 0.095, "own_pooled": 0.171,
        "fetched": 2.02e-05, "read": 2.46e-07, "uncached": 5.78e-09, "written": 5.38e-07,
    },
    "diagonal": {
        "launch": 2.3, "last_block": 0.0989, "weights": 0.0263, "inputs": 0.00186,
        "products": 0.018, "outputs": 0.0628, "activated": 0.004, "read": 2.9e-07,
        "uncached": 9.67e-08, "written": 2.31e-07,
    },
    "direct": {
        "activation": 3.57e-06, "lines_in": 0.00161, "lines_out": 0.00017, "weights": 0.00215,
        "own": 0.00197, "own_lines": 0.00113, "own_loads": 0.000648, "own_stores": 0.00123,
        "own_tested": 0.000121, "turn": 0.0174, "waits": 0.175, "loads": 0.00686,
        "products": 0.000252, "stores": 0.0204, "tested": 0.00462, "thread": 0.0959,
        "widened": 2.51e-05, "read": 5.27e-08, "uncached": 5.5e-08, "written": 6e-07,
        "first_loads": 0.00595, "first_stores": 0.0864, "launch": 0.813,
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
        "last_activation": 1.14e-06, "last_residual": 8.82e-06, "chain_activation": 1.83e-05,
        "chain_residual": 0.000182, "stores_activation": 6.3e-06, "stores_residual": 0.000218,
        "prologue": 0.0912, "first_prologue": 0.304, "prologues": 0.142, "activations": 2.17e-06,
        "chain_float16": 6.69e-06, "chain_float32": 8.27e-06, "chain_planar": 1.85e-06,
        "chain_uint8": 7.17e-05, "chain_unaligned": 0.000165, "instruction": 7.6e-06,
        "latency": 0.0217, "own": 1.02e-07, "settling": 5.08e-05, "splitting": 0.128,
        "step": 0.0657, "tap": 0.0748, "turn": 0.891, "all_inputs": 4.58e-06,
        "all_weights": 5.26e-06, "inputs": 3.11e-07, "paired_copies": 3.7e-06, "rows": 0.00131,
        "split_copies": 4.58e-06, "weights": 3.65e-07, "read": 4.05e-08, "uncached": 2.69e-07,
        "written": 3.5e-08, "cluster": 0.347, "crowded": 0.476, "crowded_cluster": 0.417,
        "exposed": 0.000399, "first_stage": 5.53e-06, "last_float16": 1.58e-06,
        "last_float32": 6.86e-06, "last_planar": 9.08e-07, "last_uint8": 1.01e-07,
        "last_unaligned": 6.18e-06, "launch": 0.306, "repack": 1.61, "repacked": 0.0062,
        "shared_cluster": 0.00882, "shared_sums": 0.000126, "split_weights": 1.85e-08,
        "splits": 0.0168, "filled": 6.61e-08, "inputs_read": 0.00023, "paired_reads": 0.000225,
        "weights_read": 2.91e-07, "stores_float16": 5.67e-05, "stores_float32": 0.000156,
        "stores_planar": 0.000215, "stores_uint8": 0.000148, "stores_unaligned": 0.00033,
        "gaps": 0.0296, "handover": 0.355, "paired_products": 3.04e-06, "power": 2.25e-07,
        "products": 3.63e-06, "two_stages": 0.108, "exposed_sums": 2.67e-05,
        "lone_products": 7.52e-07, "new_inputs": 2.87e-06, "last_bytes": 3.63e-08,
        "chain_bytes": 0.000124, "stores_bytes": 3.64e-05, "chain_kept": 6.58e-05,
        "last_kept": 1.74e-08, "stores_kept": 5.32e-05, "kept_turn": 0.228, "chain_pairs": 1.76e-06,
        "last_pairs": 1.12e-06, "stores_pairs": 7.65e-05,
    },
    "mma": {
        "issue_activation": 1.81e-07, "issue_residual": 0.000107, "chain_activation": 2.57e-05,
        "chain_residual": 0.0003, "prologue": 0.00455, "prologues": 0.00357,
        "chain_float16": 4.36e-06, "chain_float32": 2.74e-05, "chain_planar": 6.93e-06,
        "chain_uint8": 0.000185, "chain_unaligned": 0.000229, "own": 3.1e-05,
        "own_splitting": 0.000239, "step": 0.204, "turn": 0.026, "gathers": 0.00144,
        "issue_float16": 0.0001, "issue_float32": 0.000164, "issue_planar": 6.76e-05,
        "issue_uint8": 0.000103, "issue_unaligned": 4.35e-07, "products": 1.27e-05,
        "splitting": 0.000921, "weights": 1e-05, "read": 4.43e-08, "uncached": 2.44e-07,
        "written": 1.28e-07, "launch": 1.66, "repack": 4.58, "repacked": 0.0062,
        "issue_bytes": 8.15e-05, "chain_bytes": 0.0007, "chain_pairs": 8.2e-06,
        "issue_pairs": 1.74e-06,
    },
    "patch": {
        "issue_activation": 7.72e-06, "issue_residual": 9.93e-06, "chain_activation": 1.78e-05,
        "chain_residual": 0.000288, "batch": 0.501, "chain_float16": 1.23e-05,
        "chain_float32": 3.26e-05, "chain_planar": 9.78e-05, "chain_uint8": 0.000128,
        "chain_unaligned": 0.000244, "own": 2.32e-05, "slice": 0.00342, "turn": 0.00425,
        "batches": 0.251, "issue_float16": 1.12e-05, "issue_float32": 4.96e-05,
        "issue_planar": 0.00015, "issue_uint8": 4.19e-05, "issue_unaligned": 6.32e-05,
        "loads": 5.84e-05, "products": 6.02e-06, "reads": 0.000104, "tile": 0.179, "read": 3.02e-07,
        "uncached": 4.44e-08, "written": 2.34e-07, "launch": 1.08, "weights": 7.65e-07,
        "planes": 0.00055, "issue_bytes": 4.96e-06, "chain_bytes": 0.000144,
        "chain_pairs": 0.000182, "issue_pairs": 5.61e-05,
    },
    "row": {
        "read": 1.38e-07, "uncached": 2.08e-07, "written": 1.23e-07, "launch": 1.11,
    },
    "winograd": {
        "gemm": 1.32, "launches": 2.92, "planar": 4.19e-06, "points_read": 1.44e-07,
        "points_uncached": 1.6e-07, "points_written": 2.35e-07,
    },
}  # fmt: skip
