"""This module computes the Hopper kernel's cost features."""

import math

from opkernels._backends.cuda.traits import Traits
from opkernels._core.integers import ceil_div
from opkernels._kernels.conv import costs
from opkernels.conv_gemm.cuda import repack, tensor_cores
from opkernels.conv_gemm.cuda.hopper_tiling import Schedule, Tiling
from opkernels.conv_gemm.cuda.tensor_cores import SLICE


def count(t: Tiling, plan: Schedule, traits: Traits) -> costs.Features:
    """Return the cost features of one schedule, grouped by the resource that they occupy.

    The busiest SM has `rounds` tiles, and each consumer on it takes `turns` of them. The SM's
    tensor cores, shared memory, copies and stores serve all its tiles. "chain" is one consumer's
    critical path.
    """
    p, (height, width, warpgroups, consumers, _) = t.problem, t.tile
    busy = t.tiles * plan.splits / traits.processors
    rounds, area, tf32x3 = math.ceil(busy), height * width, tensor_cores.is_tf32x3(p)
    turns, clustered = ceil_div(rounds, plan.occupancy * consumers), plan.splits > 1
    exposed = rounds if plan.occupancy * consumers == 1 else 1  # epilogues that nothing overlaps
    # Blocks that start while the previous kernel runs may share an SM, even though others are free.
    paired = plan.occupancy > 1 and 1 / 3 < busy <= 1

    # The following counts are for one tile in one block.
    steps = ceil_div(t.steps, plan.splits)
    slices = p.taps / t.phases * t.slices * steps / t.steps
    products, taps = slices * tensor_cores.products(p), steps * t.stage_taps
    rows, weights = steps * t.rows, slices * t.slice_bytes
    inputs, own = rows * t.row_bytes, area / warpgroups
    copied = weights / max(rounds / plan.occupancy, 1) if plan.resident else weights
    transformed = slices * bool(p.prologue)
    written = own * min(p.group_out / width, 1)
    kept = plan.resident and t.may_keep_constants
    return {
        "serial": {
            "launch": 1,
            "crowded": plan.occupancy * traits.processors < 2 * plan.blocks,
            "cluster": clustered,
            "split_weights": clustered * t.weight_bytes,
            "splits": clustered * plan.splits,
            "shared_sums": clustered * area,
            "crowded_cluster": clustered * busy * (plan.splits > 2),
            "shared_cluster": clustered * (rounds > 1),
            "first_stage": t.input_pitch + t.weight_pitch,
            "exposed": exposed,
            "exposed_sums": exposed * area,
        }
        | tensor_cores.epilogue(p, "last", exposed * own, kept)
        | repack.cost_features(p, traits, SLICE),
        "tensor": {
            "products": rounds * products * area,
            "paired_products": paired * products * area,
            # 3xTF32 waits on its splitting instead, which a second consumer does not hide.
            "lone_products": (consumers == 1 and not tf32x3) * rounds * products * area,
            "power": busy * products * area,
            "gaps": rounds * taps / (warpgroups * plan.occupancy),
            "two_stages": rounds * steps * (plan.stages < 3),
            "handover": rounds * (consumers > 1),
        },
        "shared": {
            "inputs_read": rounds * slices * height,
            "weights_read": rounds * products * area,
            "paired_reads": paired * slices * height,
            "filled": rounds * (inputs + copied),
        },
        "copies": {
            "rows": rounds * rows,
            "inputs": rounds * inputs,
            "weights": rounds * copied,
            "paired_copies": paired * (inputs + copied),
            "split_copies": clustered * busy * (inputs + copied),
            "all_inputs": busy * inputs,
            "new_inputs": busy * inputs * t.stage_taps / p.taps / t.columns,
            "all_weights": busy * copied,
        },
        "chain": {
            "kept_turn" if kept else "turn": turns,
            "step": turns * steps,
            "tap": turns * taps,
            "latency": turns * steps / plan.stages,
            "instruction": turns * products * height / warpgroups,
            "own": turns * products * own,
            "splitting": turns * taps * tf32x3,
            "prologue": turns * transformed,
            "first_prologue": turns * bool(p.prologue),
            "settling": turns * taps * tf32x3 * own,
        }
        | tensor_cores.epilogue(p, "chain", turns * own, kept),
        "issue": {
            "prologues": rounds * transformed * warpgroups,
            "activations": rounds * area * costs.activation_size(p.activation),
        },
        "stores": tensor_cores.epilogue(p, "stores", rounds * written * warpgroups, kept),
        "memory": costs.memory(p, traits, t.weight_bytes),
    }
