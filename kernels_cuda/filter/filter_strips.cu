// This kernel runs a dense filter, or a pass along y and one along x, in registers.
//
// Tiling: a thread computes ROWS outputs of one column, and neighbouring threads take adjacent
// elements of a row. For each tap along x and z, it loads a column of inputs through the L1 cache,
// and uses each input in all the windows that hold it.
//
// Contract: the window has TAPS_Y rows. If SEPARABLE, `weights` are those along y and then those
// along x, which are applied first. Otherwise they are (z, x, y). With SKIPS_ZEROS, a weight of 0
// ignores NaN and Inf. The weights, not the inputs, are scaled by `headroom`. `rows` gives the
// source's row for each padded row that a thread may read, or -1 for fill.
#include "filter/filter.cuh"

#from opkernels._kernels.filter.gpu.structs import Strips as Arguments
constexpr int HEIGHT = ROWS + TAPS_Y - 1;

// Adds the products of one column of the window. Summing it apart limits the rounding error.
inline void add_column(Real (&totals)[ROWS], const Real (&column)[HEIGHT], const Real* weights) {
  Real sums[ROWS] = {};
  EACH(r, TAPS_Y) {
    const Real weight = weights[r];
    if (!SKIPS_ZEROS || weight != 0) EACH(i, ROWS) sums[i] += column[i + r] * weight;
  }
  EACH(i, ROWS) totals[i] += sums[i];
}

extern "C" __global__ void filter_strips(const __grid_constant__ Arguments args) {
  const Arrays& a = args.arrays;
  const int inner = a.inner, pitch = a.x.size * inner, out_pitch = a.x.out * inner;
  Index outer = global_index();
  const unsigned element = unravel(outer, out_pitch), x = element / inner, channel = element % inner;
  const int top = unravel(outer, (a.y.out + ROWS - 1) / ROWS) * ROWS, plane = unravel(outer, a.z.out), y0 = top - a.y.before;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (outer >= a.outer) return;

  // Calls `use` with each input of a column.
  const auto read = [&](int dz, int dx, auto use) {
    const int z = bordered(plane - a.z.before + dz, a.z.size, a.z.border);
    const int at = bordered(x - a.x.before + dx, a.x.size, a.x.border);
    const Src* column = args.src + (outer * a.z.size + z) * a.y.size * pitch + at * inner + channel;
    if (min(z, at) < 0) {
      EACH(i, HEIGHT) use(i, number(a.fill));
    } else if (y0 >= 0 && y0 + HEIGHT <= a.y.size) {
      column += (Index)y0 * pitch;
      EACH(i, HEIGHT) use(i, widen(column[(Index)i * pitch]));
    } else {
      const int* rows = args.rows + top;
      EACH(i, HEIGHT) use(i, rows[i] < 0 ? number(a.fill) : widen(column[(Index)rows[i] * pitch]));
    }
  };
  Real totals[ROWS] = {}, column[HEIGHT] = {};
  if (SEPARABLE) {
#pragma unroll 1
    for (int dx = 0; dx < a.x.taps; ++dx) {
      const Real weight = args.weights[TAPS_Y + dx];
      read(0, dx, [&](int i, Real input) { column[i] += input * weight; });
    }
    add_column(totals, column, args.weights);
  } else {
#pragma unroll 1
    for (int dz = 0; dz < a.z.taps; ++dz)
#pragma unroll 1
      for (int dx = 0; dx < a.x.taps; ++dx) {
        read(dz, dx, [&](int i, Real input) { column[i] = input; });
        add_column(totals, column, args.weights + (dz * a.x.taps + dx) * TAPS_Y);
      }
  }
  Dst* dst = args.dst + find_result(a, outer, plane, top) + element;
  EACH(i, ROWS) if (top + i < a.y.out) dst[(Index)i * out_pitch] = finished(a, totals[i], args.divisor);
}
