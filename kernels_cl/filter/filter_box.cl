// This kernel sums a box along y, at a cost that does not depend on its height (van Herk, 1992).
//
// Tiling: a work-item takes as many outputs of one column as the box has taps. Each window is a
// suffix of the first window, plus a prefix of the rows after that. Nothing is subtracted, so one
// bright row cannot spoil the sums that miss it.
//
// Contract: z is one plane, and x one pixel. `suffixes` has a number for each output.
#include "filter/filter.clh"

#from opkernels._kernels.filter.gpu.structs import Box as Arguments

kernel void filter_box(ARRAYS, global Real* suffixes, long suffixes_at, constant Arguments* args) {
  constant Arrays* a = &args->arrays;
  long outer = get_global_id(0);
  const long channel = unravel(&outer, a->inner);
  const int taps = a->y.taps, top = unravel(&outer, CEIL_DIV(a->y.out, taps)) * taps, count = min(taps, a->y.out - top);
  if (outer >= a->outer) return;

#define READ(i) input(a, src + src_at, find_row(a, outer, 0, top - a->y.before + (i)), 0, channel)
  const long first = find_result(a, outer, 0, top) + channel;
  suffixes += suffixes_at + first, dst += dst_at + first;
  Real sum = 0;
  for (int i = taps - 1; i >= 0; --i) {
    sum += READ(i);
    if (i < count) suffixes[i * a->inner] = sum;
  }
  sum = 0;
  for (int i = 0; i < count; ++i) {
    if (i) sum += READ(taps - 1 + i);
    dst[i * a->inner] = finished(a, suffixes[i * a->inner] + sum, args->divisor);
  }
}
