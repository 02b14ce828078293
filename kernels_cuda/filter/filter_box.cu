// This kernel sums a box along y, at a cost that does not depend on its height (van Herk, 1992).
//
// Tiling: a thread takes as many outputs of one column as the box has taps. Each window is a suffix
// of the thread's first window, plus a prefix of the rows after that. Nothing is subtracted, so one
// bright row cannot spoil the sums that miss it.
//
// Contract: z is one plane, and x one pixel. `suffixes` has a number for each output.
#include "filter/filter.cuh"

#from opkernels._kernels.filter.gpu.structs import Box as Arguments

extern "C" __global__ void filter_box(const __grid_constant__ Arguments args) {
  const Arrays& a = args.arrays;
  Index outer = global_index();
  const Index channel = unravel(outer, a.inner);
  const int taps = a.y.taps, top = unravel(outer, (a.y.out + taps - 1) / taps) * taps, count = min(taps, a.y.out - top);
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (outer >= a.outer) return;

  const auto read = [&](int i) { return input(a, args.src, find_row(a, outer, 0, top - a.y.before + i), 0, channel); };
  const Index first = find_result(a, outer, 0, top) + channel;
  Real sum = 0;
#pragma unroll 4
  for (int i = taps - 1; i >= 0; --i) {
    sum += read(i);
    if (i < count) args.suffixes[first + i * a.inner] = sum;
  }
  sum = 0;
#pragma unroll 4
  for (int i = 0; i < count; ++i) {
    if (i) sum += read(taps - 1 + i);
    args.dst[first + i * a.inner] = finished(a, args.suffixes[first + i * a.inner] + sum, args.divisor);
  }
}
