// This kernel runs one pass of a filter straight from global memory, for a window of any size.
//
// Tiling: a thread computes one output.
//
// Contract: `places` has six numbers for each term: its place in the window, and its mirror's. With
// REPAIRS, only the outputs that are not finite are computed.
#include "filter/filter.cuh"

#from opkernels._kernels.filter.gpu.structs import CHUNK, Direct as Arguments

extern "C" __global__ void filter_direct(const __grid_constant__ Arguments args) {
  const Arrays& a = args.arrays;
  const Index at = global_index();
  Index outer = at;
  const Index channel = unravel(outer, a.inner);
  const int x = unravel(outer, a.x.out) - a.x.before, y = unravel(outer, a.y.out) - a.y.before,
            z = unravel(outer, a.z.out) - a.z.before;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (outer >= a.outer || (REPAIRS && widen(args.dst[at]) * 0 == 0)) return;

  const auto read = [&](const int* place) {
    return input(a, args.src, find_row(a, outer, z + place[0], y + place[1]), x + place[2], channel);
  };
  Real total = 0, sum = 0;
  for (Index t = 0; t < args.only_pass.end; ++t) {
    const int* place = args.places + 6 * t;
    sum = with_term(sum, read(place), STRICT ? read(place + 3) : 0, args.weights[2 * t + 1], args.weights[2 * t]);
    if (!DOUBLES && t % CHUNK == CHUNK - 1) total += sum, sum = 0;
  }
  args.dst[at] = finished(a, total + sum, args.only_pass.divisor);
}
