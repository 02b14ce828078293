// This kernel interleaves a few planes, as a picture's change from NCHW to NHWC requires.
//
// Tiling: a thread takes RUN pixels. It loads them from each of the PLANES at once.
//
// Contract: both arrays are dense, and a plane is a whole number of runs. A Dst of one byte is quantised.
#include "common/elements.cuh"

#from opkernels._kernels.strided.cuda_interleave import Arguments, RUN
#include "common/quantised.cuh"

extern "C" __global__ void interleave(const __grid_constant__ Arguments args) {
  const Index item = global_index();
  Index image = item;
  const Index run = unravel(image, args.runs);
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (item >= args.items) return;

  Words<Src, RUN> planes[PLANES];
  EACH(c, PLANES) planes[c] = load_if<RUN>(args.src + ((image * PLANES + c) * args.runs + run) * RUN, true);
  const auto result = [&](int i) {
    const float value = float(planes[i % PLANES][i / PLANES]);
    if constexpr (sizeof(Dst) == 1) return rounded(value / args.arithmetic.x_factor, args.arithmetic.rounding);
    else return value;
  };
  EACH(c, PLANES) {
    decltype(result(0)) values[RUN];
    EACH(i, RUN) values[i] = result(c * RUN + i);
    store(args.dst + (item * PLANES + c) * RUN, narrow(values, Dst()));
  }
}
