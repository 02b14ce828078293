// This kernel convolves small groups on the tensor cores. Sixteen channels hold whole groups, so a
// tap's weights for them are one block-diagonal matrix.
//
// Tiling: a block copies the patch of a tile of pixels, for a panel of channels. A warp keeps the
// weights of 16 channels in registers, and computes 16 pixels at a time.
//
// Contract: the layout is NHWC, with channels in multiples of 16. A group has as many inputs as
// outputs, and that count divides 16. The window is TAPS_Y by TAPS_X. `weights` is (channels / 16,
// taps, 2, 8, 16): for each output channel, its weights against all 16 inputs.
#include "conv/conv.cuh"
#include "ptx/mma.cuh"
#include "ptx/shared.cuh"

#from opkernels.conv_direct.cuda.diagonal import Arguments, PANEL, PIXEL_BYTES, THREADS
constexpr int TAPS = TAPS_Y * TAPS_X, SLICES = PANEL / 16, PIECES = PANEL / 8;

extern "C" __global__ void __launch_bounds__(THREADS, TAPS > 9 ? 2 : 3)
conv_diagonal(const __grid_constant__ Arguments args) {
  const Layer& layer = args.layer;
  Conv conv = layer.conv;
  conv.channels_last = true;
  let_next_kernel_start();
  wait_for_weights(layer);

  unsigned rest = blockIdx.x;
  const int panel = unravel(rest, args.panels) * PANEL;
  const int left = unravel(rest, args.across) * args.width, top = unravel(rest, args.down) * args.height, image = rest;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, channels = conv.groups * conv.group_in;
  const int slice = warp % SLICES * 16, first = min(panel + slice, channels - 16);
  const Element* matrix = static_cast<const Element*>(layer.weights) + first * TAPS * 16;
  unsigned weights[TAPS][4];
  EACH(i, 4 * TAPS)
    weights[i / 4][i % 4] = reinterpret_cast<const unsigned*>(matrix)[i / 2 * 64 + lane / 4 * 8 + i % 2 * 4 + lane % 4];
  // After an exchange with its neighbour, a thread has four adjacent channels.
  const int channel = first + lane % 2 * 8 + lane % 4 / 2 * 4;
  const auto bias = reinterpret_cast<const Pack<float, 4>&>(layer.bias[channel]);
  wait_for_previous_kernel();

  const Images images = source(conv);
  const int piece = threadIdx.x % PIECES * 8;
  for (unsigned i = threadIdx.x / PIECES; i < args.patch_pixels; i += THREADS / PIECES) {
    const int y = top * conv.y.stride - conv.y.before + i / args.patch_width;
    const int x = left * conv.x.stride - conv.x.before + i % args.patch_width;
    cp_async_16(shared_start() + i * PIXEL_BYTES + 2 * piece,
                args.src + images.at(image, panel + piece, y, x) + moved(conv, images, 0, y, x),
                has_input(conv, 0, y, x) && panel + piece < channels);
  }
  cp_async_commit(), cp_async_wait<0>();
  __syncthreads();
  if (panel + slice >= channels) return;

  const unsigned pixels = min(args.height, conv.y.out - top) * args.width;
  const auto bytes_to = [&](int y, int x) { return (y * args.patch_width + x) * PIXEL_BYTES; };
  const auto input = [&](unsigned pixel, int tap) {
    pixel = min(pixel, pixels - 1);
    return shared_start() + 2 * slice + bytes_to(pixel / args.width * conv.y.stride, pixel % args.width * conv.x.stride) +
           bytes_to(tap / TAPS_X * conv.y.dilation, tap % TAPS_X * conv.x.dilation);
  };
  for (unsigned start = warp / SLICES * 16; start < pixels; start += THREADS / 32 / SLICES * 16) {
    float acc[2][4] = {};
    EACH(tap, TAPS) {
      unsigned inputs[4];
      load_matrices(inputs, input(start + lane % 16, tap) + lane / 16 * 16);
      EACH(i, 2) mma(acc[i], inputs, weights[tap][2 * i], weights[tap][2 * i + 1]);
    }
    EACH(half, 2) {
      const unsigned pixel = start + 8 * half + lane / 4;
      float sums[4];
      EACH(i, 2) {
        const float low = acc[0][2 * half + i], high = acc[1][2 * half + i];
        const float other = __shfl_xor_sync(~0u, lane % 2 ? low : high, 1);
        sums[i] = lane % 2 ? other : low, sums[2 + i] = lane % 2 ? high : other;
      }
      // The matrix's zeros would spread a NaN or an Inf to the other groups.
      if (__builtin_expect(!is_finite(sums[0] + sums[1] + sums[2] + sums[3]), 0)) EACH(i, 4) {
        const int out = channel - first + i, group = out & -conv.group_in;
        sums[i] = 0;
#pragma unroll 1
        for (int k = 0; k < TAPS * 16; ++k)
          if ((k % 16 & -conv.group_in) == group)
            sums[i] += float(shared<Element>(input(pixel, k / 16) + k % 16 * 2)) *
                       float(matrix[k / 16 * 256 + out * 16 + k % 16]);
      }
      EACH(i, 4) sums[i] += bias.at[i];
      const int y = top + pixel / args.width, x = left + pixel % args.width;
      if (pixel < pixels && x < conv.x.out)
        finish<true>(sums, layer, layer.factor + channel, result(conv).pixel(image, y, x), channel, 4);
    }
  }
}
