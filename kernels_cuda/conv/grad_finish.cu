// This kernel adds up the splits of a weight gradient, in a fixed order.
//
// Tiling: a team of threads shares a run of weights, and each takes every `team`th split. A warp's
// teams take adjacent runs of the result.
//
// Contract: `sums` is (splits, out, taps, in), and `dst` is (out, in, taps). A RUN above 1 divides
// the number of weights, and needs `taps` to be 1.
#include "common/elements.cuh"

#from opkernels.conv_grad_weight.splits import Arguments
constexpr int TOGETHER = RUN > 1 ? 8 : 16;
using Sums = Pack<SUM, RUN>;

extern "C" __global__ void grad_finish(const __grid_constant__ Arguments args) {
  const int teams = 32 / args.team, member = threadIdx.x % 32 / teams;
  const Index weight = (global_index() / 32 * teams + threadIdx.x % teams) * RUN;
  Index out = weight;
  const Index tap = RUN > 1 ? 0 : unravel(out, args.taps), in = RUN > 1 ? 0 : unravel(out, args.ins);
  const SUM* sums = args.sums + (RUN > 1 ? weight : (out * args.taps + tap) * args.ins + in);
  let_next_kernel_start();
  wait_for_previous_kernel();

  Sums total = {};
  for (int first = member; first < args.splits && weight < args.weights; first += TOGETHER * args.team) {
    Sums parts[TOGETHER] = {};
    EACH(i, TOGETHER) {
      const int split = first + i * args.team;
      if (split < args.splits) parts[i] = reinterpret_cast<const Sums&>(sums[split * args.weights]);
    }
    EACH(i, TOGETHER - 1) EACH(j, RUN) parts[0].at[j] += parts[i + 1].at[j];
    EACH(j, RUN) total.at[j] += parts[0].at[j];
  }
  for (int step = teams; step < 32; step *= 2) EACH(j, RUN) total.at[j] += __shfl_xor_sync(~0u, total.at[j], step);
  Pack<DST, RUN> result;
  EACH(j, RUN) result.at[j] = converted<DST>(total.at[j]);
  if (weight < args.weights && !member) store(args.dst + weight, result);
}
