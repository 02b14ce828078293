// This kernel runs one pass of a filter straight from global memory, for a window of any size.
//
// Tiling: a work-item computes one output.
//
// Contract: `places` has six numbers for each term: its place in the window, and its mirror's. With
// REPAIRS, only the outputs that are not finite are computed.
#include "filter/filter.clh"

#from opkernels._kernels.filter.gpu.structs import CHUNK, Direct as Arguments

kernel void filter_direct(ARRAYS, global const int* places, global const Real* weights, constant Arguments* args) {
  constant Arrays* a = &args->arrays;
  long outer = get_global_id(0);
  dst += dst_at + outer;
  const long channel = unravel(&outer, a->inner);
  const int x = unravel(&outer, a->x.out) - a->x.before, y = unravel(&outer, a->y.out) - a->y.before,
            z = unravel(&outer, a->z.out) - a->z.before;
  if (outer >= a->outer || (REPAIRS && isfinite(FROM_DST(*dst)))) return;

#define READ(place) input(a, src + src_at, find_row(a, outer, z + (place)[0], y + (place)[1]), x + (place)[2], channel)
  Real total = 0, sum = 0;
  for (int t = 0; t < args->only_pass.end; ++t, places += 6, weights += 2) {
    sum = with_term(sum, READ(places), STRICT ? READ(places + 3) : 0, weights[1], weights[0]);
    if (!DOUBLES && t % CHUNK == CHUNK - 1) total += sum, sum = 0;
  }
  *dst = finished(a, total + sum, args->only_pass.divisor);
}
