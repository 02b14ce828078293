// This kernel sums a box along x, by doubling the width of its partial sums.
//
// Tiling: a block holds THREADS * HELD elements of one row, and writes the windows that lie wholly
// among them. A window is one partial sum for each bit of its width. Nothing is subtracted, so one
// bright pixel cannot spoil the sums that miss it.
//
// Contract: the window is one row high, and spans at most half of a block's elements.
#include "filter/filter.cuh"

#from opkernels._kernels.filter.gpu.structs import HELD, THREADS, Box as Arguments
constexpr int LENGTH = THREADS * HELD;

extern "C" __global__ void __launch_bounds__(THREADS) filter_row_box(const __grid_constant__ Arguments args) {
  __shared__ Real partial[LENGTH];
  const Arrays& a = args.arrays;
  const int inner = a.inner, columns = LENGTH / inner - a.x.taps + 1;
  Index row = blockIdx.x;
  const int left = unravel(row, (a.x.out + columns - 1) / columns) * columns, x0 = left - a.x.before;
  const bool is_inside = x0 >= 0 && x0 + LENGTH / inner < a.x.size;
  const Index start = row * a.x.size * inner;
  let_next_kernel_start();
  wait_for_previous_kernel();

  Real sums[HELD], totals[HELD] = {};
  EACH(i, HELD) {
    const unsigned at = threadIdx.x + THREADS * i;
    sums[i] = is_inside ? widen(args.src[start + (Index)x0 * inner + at]) * number(a.headroom)
                        : input(a, args.src, start, x0 + at / inner, at % inner);
  }
  for (int width = 1; width <= a.x.taps; width *= 2) {
    const auto ahead = [&](int i, int pixels) { return partial[min(threadIdx.x + THREADS * i + pixels * inner, LENGTH - 1u)]; };
    EACH(i, HELD) partial[threadIdx.x + THREADS * i] = sums[i];
    __syncthreads();
    if (a.x.taps & width) EACH(i, HELD) totals[i] += ahead(i, a.x.taps & width - 1);
    EACH(i, HELD) sums[i] += ahead(i, width);
    __syncthreads();
  }
  Dst* dst = args.dst + (row * a.x.out + left) * inner;
  EACH(i, HELD) {
    const int at = threadIdx.x + THREADS * i;
    if (at < min(columns, a.x.out - left) * inner) dst[at] = finished(a, totals[i], args.divisor);
  }
}
