// This kernel adds up the splits of a weight gradient, in a fixed order.
//
// Tiling: a work-item takes one weight.
//
// Contract: `sums` is (splits, out, taps, in), and `dst` is (out, in, taps).
#include "common/real.clh"

#from opkernels.conv_grad_weight.splits import Arguments
#define TOGETHER 32

kernel void grad_finish(global STORAGE(DST)* dst, long dst_at, global const STORAGE(SUM)* sums, long sums_at,
                        constant Arguments* args) {
  const long weight = get_global_id(0);
  if (weight >= args->weights) return;
  Real total = 0;
  for (int first = 0; first < args->splits; first += TOGETHER) {
    Real part = 0;
    for (int split = first; split < min(first + TOGETHER, args->splits); ++split)
      part += sums[sums_at + split * args->weights + weight];
    total += part;
  }
  long out = weight;
  const long in = unravel(&out, args->ins), tap = unravel(&out, args->taps);
  dst[dst_at + (out * args->ins + in) * args->taps + tap] = NARROW_ONE(DST, total);
}
