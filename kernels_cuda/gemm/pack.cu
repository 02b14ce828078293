// This kernel packs a matrix that is already on the device into a `Layout`.
//
// Tiling: a thread writes one row of a block, which is RUN elements, in each TF32 part.
//
// Contract: `rows` and `depth` are the layout's tables, as offsets into `src` or else negative.
// HALVES and RUN are its C and D. The kernel reads only the elements that the tables name, and
// writes all of `dst`. It rounds as `Layout.pack` does.
#include "common/elements.cuh"

#from opkernels._kernels.conv.live import Arguments

// Rounds to TF32, or truncates where rounding would overflow.
inline float to_tf32(float value) {
  const unsigned bits = __float_as_uint(value) + (fabsf(value) < 3.4e38f ? 0x1000 : 0);
  return __uint_as_float(value != value ? 0x7FC00000 : bits & 0xFFFFE000);
}

extern "C" __global__ void pack(const __grid_constant__ Arguments args) {
  const Index item = global_index(), part = args.blocks * HALVES * args.width;
  Index panel = item;
  const Index lane = unravel(panel, args.width), half = unravel(panel, HALVES);
  const Index block = unravel(panel, args.blocks), earlier_parts = TF32_PARTS == 2 ? panel : 0;
  const Index step = unravel(panel, args.steps);
  let_next_kernel_start();
  if (item >= args.items) return;

  const int row = args.rows[(panel * args.blocks + block) * args.width + lane];
  const auto columns = reinterpret_cast<const Pack<int, RUN>*>(args.depth)[step * HALVES + half];
  bool is_run = (row | columns.at[0]) >= 0 && (row + columns.at[0]) % RUN == 0;
  EACH(i, RUN) is_run &= columns.at[i] == columns.at[0] + i;
  wait_for_previous_kernel();

  Pack<Src, RUN> given;
  if (is_run) given = reinterpret_cast<const Pack<Src, RUN>&>(args.src[row + columns.at[0]]);
  else EACH(i, RUN) given.at[i] = (row | columns.at[i]) < 0 ? Src() : args.src[row + columns.at[i]];
  Pack<Dst, RUN> highs, lows;
  EACH(i, RUN) {
    const Real value = converted<Real>(converted<ELEMENT>(given.at[i]));
    const float high = to_tf32(value);
    highs.at[i] = converted<Dst>(TF32_PARTS ? high : value);
    lows.at[i] = converted<Dst>(is_finite(high) ? to_tf32(value - high) : 0.0f);
  }
  Dst* dst = args.dst + (item + earlier_parts * part) * RUN;
  store(dst, highs);
  if (TF32_PARTS == 2) store(dst + part * RUN, lows);
}
