// This kernel repacks images as NHWC, with each group's channels padded with zeros, as the
// tensor-core kernels need them.
//
// Tiling: a warp moves two pieces of 16 bytes for each of PIXELS pixels. Neighbouring threads take
// the two pieces of one pixel, so that the warp reads and writes whole sectors. A thread loads
// RUN adjacent pixels of a channel at once.
//
// Contract: the host defines ELEMENT and RUN. Element (image, channel, pixel) of `src` is at image *
// image_step + channel * channel_step + pixel * pixel_step. If RUN is above 1, `pixel_step` is 1, and
// `pixels` and the other steps are multiples of RUN. `dst` is (images, pixels, groups, padded), and
// `padded` is whole pieces.
#include "common/elements.cuh"

#from opkernels.conv_gemm.cuda.repack import Arguments, PIECE, PIXELS, THREADS
constexpr int CHANNELS = PIECE / sizeof(ELEMENT), BITS = 8 * sizeof(ELEMENT), PASSES = PIXELS / 16 / RUN;

extern "C" __global__ void __launch_bounds__(THREADS)
channels_last(const __grid_constant__ Arguments args) {
  const unsigned width = args.groups * args.padded, lane = threadIdx.x % 32;
  Index image = global_index() / 32;
  const unsigned first = (2 * unravel(image, (width / CHANNELS + 1) / 2) + lane % 2) * CHANNELS;
  const Index pixel = unravel(image, (args.pixels + PIXELS - 1) / PIXELS) * PIXELS + lane / 2 * RUN;
  const unsigned group = first / args.padded, channel = first % args.padded;
  const ELEMENT* src = args.src + image * args.image_step + (group * args.group_in + channel) * args.channel_step;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (image >= args.images || first >= width) return;

  const auto start = [&](int pass) { return pixel + 16 * RUN * pass; };
  Words<ELEMENT, RUN> runs[PASSES][CHANNELS];
  EACH(i, PASSES) EACH(c, CHANNELS) {
    const bool present = start(i) < args.pixels && channel + c < args.group_in;
    runs[i][c] = load_if<RUN>(src + c * args.channel_step + start(i) * args.pixel_step, present);
  }
  EACH(i, PASSES) if (start(i) < args.pixels) EACH(j, RUN) {
    Pack<unsigned, 4> piece = {};
    EACH(c, CHANNELS) {
      const unsigned bits = runs[i][c].words[j * BITS / 32] >> j * BITS % 32 & ~0u >> 32 - BITS;
      piece.at[c * BITS / 32] |= bits << c * BITS % 32;
    }
    store(reinterpret_cast<unsigned*>(args.dst + (image * args.pixels + start(i) + j) * width + first), piece);
  }
}
