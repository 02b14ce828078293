// This kernel sums a depthwise layer's weight gradient on the CUDA cores.
//
// Tiling: a thread sums ROWS by TAPS taps of one plane of the window, for CHANNELS channels, and a
// warp's lanes take adjacent channels. A warp walks down bands of the result that are SEGMENT pixels
// wide. It keeps the last ROWS rows of the gradient, so each row of inputs serves all its taps. The
// warps of a block take different bands, and then add up their sums. A thread's taps are a stride
// apart, so that they slide over every stride's input.
//
// Contract: both arrays are channels-last, with a multiple of CHANNELS channels. There is no
// dilation along y and x, the stride along x is X_STRIDE, and the padding is zeros.
// `sums` is (splits, channels, taps).
#include "common/elements.cuh"

#from opkernels.conv_grad_weight.depthwise import Arguments, WARPS
constexpr int REACH = SEGMENT + TAPS - 1, PANEL = 32 * CHANNELS, AREA = ROWS * TAPS;

extern "C" __global__ void __launch_bounds__(32 * WARPS, 3) grad_depthwise(const __grid_constant__ Arguments args) {
  __shared__ float partial[WARPS][PANEL][AREA | 1];
  unsigned split = blockIdx.x;
  const int panel = unravel(split, args.panels) * PANEL, across = unravel(split, args.taps_across);
  const int down = unravel(split, args.taps_down), q = unravel(split, args.taps_deep);
  const int s = across % X_STRIDE + across / X_STRIDE * X_STRIDE * TAPS;
  const int r = down % args.y.stride + down / args.y.stride * args.y.stride * ROWS;
  const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const int channel = min(panel + lane * CHANNELS, args.channels - CHANNELS);
  let_next_kernel_start();
  wait_for_previous_kernel();

  float acc[ROWS][TAPS][CHANNELS] = {};
  const int end = min((split + 1) * args.split_bands, args.bands);
#pragma unroll 1
  for (unsigned band = split * args.split_bands + warp; band < end; band += WARPS) {
    unsigned plane = band;
    const int left = unravel(plane, args.across) * SEGMENT, top = unravel(plane, args.down) * args.height;
    const int z = plane % args.deep * args.z.stride - args.z.before + q * args.z.dilation;
    const int height = min(args.height, args.y.out - top), count = args.x.out - left;
    const int y = top * args.y.stride + r - args.y.before, x = left * X_STRIDE + s - args.x.before;
    const ELEMENT* src = args.src + ((((Index)(plane / args.deep) * args.z.size + z) * args.y.size + y) * args.x.size + x) * args.channels + channel;
    const ELEMENT* gradient = args.gradient + (((Index)plane * args.y.out + top) * args.x.out + left) * args.channels + channel;
    float kept[ROWS][SEGMENT][CHANNELS] = {};
#pragma unroll 1
    for (int j = 0; j < height + ROWS - 1; ++j) {
      const unsigned width = (unsigned)z < args.z.size && unsigned(y + j * args.y.stride) < args.y.size ? args.x.size : 0;
      Words<ELEMENT, CHANNELS> gradients[SEGMENT], inputs[REACH];
      EACH(k, REACH) inputs[k] = load_if<CHANNELS>(src + k * X_STRIDE * args.channels, unsigned(x + k * X_STRIDE) < width);
      EACH(i, SEGMENT) gradients[i] = load_if<CHANNELS>(gradient + i * args.channels, j < height && i < count);
      src += (Index)args.y.stride * args.x.size * args.channels, gradient += (Index)args.x.out * args.channels;
      float line[REACH][CHANNELS];
      EACH(c, CHANNELS) {
        EACH(k, REACH) line[k][c] = float(inputs[k][c]);
        EACH(i, SEGMENT) {
          EACH(back, ROWS - 1) kept[ROWS - 1 - back][i][c] = kept[ROWS - 2 - back][i][c];
          kept[0][i][c] = float(gradients[i][c]);
        }
      }
      // Pixels outside the band are skipped, since their zeros might meet an Inf.
      EACH(row, ROWS) if (unsigned(j - row) < height) EACH(i, SEGMENT) if (!RAGGED || i < count)
        EACH(t, TAPS) EACH(c, CHANNELS) acc[row][t][c] += kept[row][i][c] * line[i + t][c];
    }
  }

  EACH(i, AREA) EACH(c, CHANNELS) partial[warp][lane * CHANNELS + c][i] = acc[i / TAPS][i % TAPS][c];
  __syncthreads();
  const int taps = args.z.taps * args.y.taps * args.x.taps;
  float* sums = args.sums + ((Index)split * args.channels + panel) * taps + (q * args.y.taps + r) * args.x.taps + s;
  for (int i = threadIdx.x; i < min(PANEL, args.channels - panel) * AREA; i += 32 * WARPS) {
    const int c = i / AREA, row = i % AREA / TAPS * args.y.stride, t = i % TAPS * X_STRIDE;
    float total = 0;
    EACH(w, WARPS) total += partial[w][c][i % AREA];
    if (r + row < args.y.taps && s + t < args.x.taps) sums[(Index)c * taps + row * args.x.taps + t] = total;
  }
}
