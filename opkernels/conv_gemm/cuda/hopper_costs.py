"""The Hopper kernel's work, for the cost model."""

import math

from opkernels._backends.cuda.traits import Traits
from opkernels._core.integers import ceil_div
from opkernels._kernels.conv import costs
from opkernels.conv_gemm.cuda import repack, tensor_cores
from opkernels.conv_gemm.cuda.hopper_tiling import Schedule, Tiling
from opkernels.conv_gemm.cuda.tensor_cores import SLICE


def count(t: Tiling, plan: Schedule, traits: Traits) -> costs.Features:
    """The busiest processor has `rounds` tiles, which one of its teams takes in `turns`.

    Its tensor cores, shared memory, copies and stores serve them all. "chain" is one team's path.
    """
    p, (height, width, groups, teams, _) = t.problem, t.tile
    busy = t.tiles * plan.splits / traits.processors
    rounds, area, split = math.ceil(busy), height * width, tensor_cores.is_split(p)
    turns, clustered = ceil_div(rounds, plan.sharing * teams), plan.splits > 1
    exposed = rounds if plan.sharing * teams == 1 else 1  # epilogues that nothing overlaps
    # Blocks that start beside the previous kernel's may pair up, though processors are free.
    paired = plan.sharing > 1 and 1 / 3 < busy <= 1

    # Of one tile in one block
    steps = ceil_div(t.steps, plan.splits)
    slices = p.taps * t.slices * steps / t.steps
    products, taps = slices * tensor_cores.products(p), steps * t.run
    rows, weights = steps * t.rows, slices * t.slice_bytes
    inputs, own = rows * t.row_bytes, area / groups
    copied = weights / max(rounds / plan.sharing, 1) if plan.resident else weights
    written = own * min(p.group_out / width, 1)
    return {
        "serial": {
            "launch": 1,
            "crowded": plan.sharing * traits.processors < 2 * plan.blocks,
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
        | tensor_cores.epilogue(p, "last", exposed * own)
        | repack.cost_features(p, traits, SLICE),
        "tensor": {
            "products": rounds * products * area,
            "paired_products": paired * products * area,
            "lone_products": (teams == 1) * rounds * products * area,
            "power": busy * products * area,
            "gaps": rounds * taps / (groups * plan.sharing),
            "two_stages": rounds * steps * (plan.stages < 3),
            "handover": rounds * (teams > 1),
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
            "new_inputs": busy * inputs * t.run / p.taps / t.columns,
            "all_weights": busy * copied,
        },
        "chain": {
            "turn": turns,
            "step": turns * steps,
            "tap": turns * taps,
            "latency": turns * steps / plan.stages,
            "instruction": turns * products * height / groups,
            "own": turns * products * own,
            "splitting": turns * taps * split,
            "settling": turns * taps * split * own,
        }
        | tensor_cores.epilogue(p, "chain", turns * own),
        "stores": tensor_cores.epilogue(p, "stores", rounds * written * groups),
        "memory": costs.memory(p, traits, t.weight_bytes),
    }
