// This kernel adds up the splits of a weight gradient, in a fixed order.
//
// Tiling: a team of threads shares a weight, and each takes every `team`th split. A warp's teams
// take adjacent weights.
//
// Contract: `sums` is (splits, out, taps, in), and `dst` is (out, in, taps).
#include "common/elements.cuh"

#from opkernels.conv_grad_weight.splits import Arguments
constexpr int TOGETHER = 16;

extern "C" __global__ void grad_finish(const __grid_constant__ Arguments args) {
  const int teams = 32 / args.team, member = threadIdx.x % 32 / teams;
  const Index weight = global_index() / 32 * teams + threadIdx.x % teams;
  wait_for_previous_kernel();

  SUM total = 0;
  for (int first = member; first < args.splits && weight < args.weights; first += TOGETHER * args.team) {
    SUM part = 0;
    EACH(i, TOGETHER) {
      const int split = first + i * args.team;
      part += split < args.splits ? args.sums[split * args.weights + weight] : 0;
    }
    total += part;
  }
  for (int step = teams; step < 32; step *= 2) total += __shfl_xor_sync(~0u, total, step);
  Index out = weight;
  const Index in = unravel(out, args.ins), tap = unravel(out, args.taps);
  if (weight < args.weights && !member) args.dst[(out * args.ins + in) * args.taps + tap] = converted<DST>(total);
}
