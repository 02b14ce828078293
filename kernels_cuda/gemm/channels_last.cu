// This kernel repacks images as NHWC, with each group's channels padded with zeros, as the
// tensor-core kernels need them.
//
// Tiling: a warp moves two pieces of 16 bytes for each of PIXELS pixels. Neighbouring threads take
// the two pieces of one pixel, so that the warp reads and writes whole sectors.
//
// Contract: the host defines ELEMENT. Element (image, channel, pixel) of `src` is at image *
// image_step + channel * channel_step + pixel * pixel_step. `dst` is (images, pixels, groups,
// padded), and `padded` is whole pieces.
#include "common/elements.cuh"

#from opkernels.conv_gemm.cuda.repack import Arguments, PIECE, PIXELS, THREADS
constexpr int RUN = PIECE / sizeof(ELEMENT), PASSES = PIXELS / 16;

extern "C" __global__ void __launch_bounds__(THREADS)
channels_last(const __grid_constant__ Arguments args) {
  const unsigned width = args.groups * args.padded, lane = threadIdx.x % 32;
  Index image = global_index() / 32;
  const unsigned first = (2 * unravel(image, (width / RUN + 1) / 2) + lane % 2) * RUN;
  const Index pixel = unravel(image, (args.pixels + PIXELS - 1) / PIXELS) * PIXELS + lane / 2;
  const unsigned group = first / args.padded, channel = first % args.padded;
  const ELEMENT* src = args.src + image * args.image_step + (group * args.group_in + channel) * args.channel_step;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (image >= args.images || first >= width) return;

  unsigned bits[PASSES][RUN];
  EACH(i, PASSES) EACH(c, RUN) {
    const bool present = pixel + 16 * i < args.pixels && channel + c < args.group_in;
    bits[i][c] = load_if<1>(src + c * args.channel_step + (pixel + 16 * i) * args.pixel_step, present).words[0];
  }
  EACH(i, PASSES) if (pixel + 16 * i < args.pixels) {
    Pack<unsigned, 4> piece = {};
    EACH(c, RUN) piece.at[4 * c / RUN] |= bits[i][c] << c * sizeof(ELEMENT) % 4 * 8;
    store(reinterpret_cast<unsigned*>(args.dst + (image * args.pixels + pixel + 16 * i) * width + first), piece);
  }
}
