// This kernel is a GEMV: it multiplies one row of inputs by a matrix of weights.
//
// Tiling: a block computes one panel of outputs. LANES threads read one row of the panel's weights,
// 16 bytes each, and the block's ROWS such sets of threads split the reduction dimension (`depth`).
// Each thread has AT_ONCE loads of weights in flight, and skips those whose input is zero. The
// partial sums are added in a fixed order.
//
// Contract: the weights are (panels, depth, PANEL), of type Element. The kernel reads nothing
// outside `src` and `residual`, and writes all of `dst`.
#include "conv/conv.cuh"
#include "common/elements.cuh"

constexpr int RUN = 16 / sizeof(Element), PANEL = LANES * RUN, ROWS = THREADS / LANES, AT_ONCE = 4;
// The accumulators are added to the totals every CHUNK products, to limit rounding error.
#from opkernels._kernels.conv.structs import CHUNK

#from opkernels.conv_gemm.cuda.gemv import Arguments

extern "C" __global__ void __launch_bounds__(THREADS, 1)
conv_gemv(const __grid_constant__ Arguments args) {
  __shared__ float partial_sums[THREADS / 32][PANEL];
  const Layer& layer = args.layer;
  const unsigned depth = layer.conv.group_in, lane = threadIdx.x % LANES;
  const Element* weights = (const Element*)layer.weights + (Index)blockIdx.x * depth * PANEL + lane * RUN;
  let_next_kernel_start();
  wait_for_previous_kernel();

  float totals[RUN] = {}, acc[RUN] = {};
  for (unsigned k = threadIdx.x / LANES, done = 0; k < depth; k += AT_ONCE * ROWS) {
    float inputs[AT_ONCE];
    Words<Element, RUN> rows[AT_ONCE];
    EACH(i, AT_ONCE) inputs[i] = float(load_if<1>(args.src + k + i * ROWS, k + i * ROWS < depth)[0]);
    EACH(i, AT_ONCE) rows[i] = load_if<RUN>(weights + (Index)(k + i * ROWS) * PANEL, inputs[i] != 0);
    EACH(i, AT_ONCE) EACH(c, RUN) acc[c] += inputs[i] * float(rows[i][c]);
    if ((done += AT_ONCE) % CHUNK == 0) EACH(c, RUN) totals[c] += acc[c], acc[c] = 0;
  }
  EACH(c, RUN) {
    const float total =
        warp_reduce<32 / LANES, LANES>(totals[c] + acc[c], [](float a, float b) { return a + b; });
    if (threadIdx.x % 32 < LANES) partial_sums[threadIdx.x / 32][lane * RUN + c] = total;
  }
  __syncthreads();
  if (threadIdx.x >= PANEL) return;
  const int channel = blockIdx.x * PANEL + threadIdx.x;
  float total[1] = {layer.bias[channel]};
  EACH(warp, THREADS / 32) total[0] += partial_sums[warp][threadIdx.x];
  finish<false>(total, layer, layer.factor + channel, Pixel(0, 1), channel, layer.conv.group_out - channel);
}
