// This kernel scatters updates into a copy of `src`. Its elements are floats of type SRC, which are
// combined in float32, or else integers of type WORD.
//
// Tiling: a thread writes one element. It finds its row among the sorted rows by bisection, and
// applies that row's updates in order, so there are no atomics and no race.
//
// Contract: the kernel writes all of `dst`, and reads only updates that exist.
#include "common/elements.cuh"

#ifdef WORD
using Stored = WORD;
using Value = WORD;
using Wrapping = unsigned long long;
#else
using Stored = Src;
using Value = float;
using Wrapping = float;
#endif

#from opkernels._kernels.indexing.scatter import Arguments, REDUCTIONS

inline Value combine(int reduction, Value x, Value y) {
  if (reduction == ADD || reduction == MEAN) return Wrapping(x) + Wrapping(y);
  if (reduction == MUL) return Wrapping(x) * Wrapping(y);
  return reduction == NONE || y != y || (reduction == MAX ? y > x : y < x) ? y : x;
}

inline Value mean(Value sum, Value terms) {
#ifdef WORD
  return sum / terms - (sum % terms < 0);
#else
  return sum / terms;
#endif
}

extern "C" __global__ void scatter(const __grid_constant__ Arguments args) {
  const Sizes& s = args.sizes;
  const Index at = global_index();
  Index row = at, low = 0;
  const Index column = unravel(row, s.run);
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (at >= s.elements) return;
  Value value = Value(args.src[at]), terms = 1;
  for (Index high = s.updates; low < high;) {
    const Index middle = (low + high) / 2;
    if (args.rows[middle] < row) low = middle + 1;
    else high = middle;
  }
  for (; low < s.updates && args.rows[low] == row; ++low) {
    const Index update = args.order[low];
    if (update >= 0 && update < s.updates)
      value = combine(s.reduction, value, Value(args.updates[update * s.run + column])), ++terms;
  }
  args.dst[at] = Stored(s.reduction == MEAN ? mean(value, terms) : value);
}
