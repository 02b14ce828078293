// This kernel repacks images as NHWC, with each group's channels padded with zeros, as the
// tensor-core kernels need them.
//
// Tiling: a block moves 32 channels of 32 pixels through shared memory, so that it reads and writes
// whole sectors in either layout.
//
// Contract: the host defines ELEMENT. Element (image, channel, pixel) of `src` is at image *
// channels * pixels + channel * channel_step + pixel * pixel_step. `dst` is (images, pixels,
// groups, padded).
#include "ptx/dependent.cuh"
#include "common/numbers.cuh"

#from opkernels.conv_gemm.cuda.repack import SIDE, THREADS
constexpr int ROWS = THREADS / SIDE;

#from opkernels.conv_gemm.cuda.repack import Arguments

extern "C" __global__ void __launch_bounds__(THREADS)
channels_last(const __grid_constant__ Arguments args) {
  __shared__ ELEMENT square[SIDE][SIDE + 4 / sizeof(ELEMENT)];
  const unsigned width = args.groups * args.padded, across = (width + SIDE - 1) / SIDE,
                 down = (args.pixels + SIDE - 1) / SIDE;
  const unsigned first = blockIdx.x % across * SIDE, lane = threadIdx.x % SIDE;
  const Index pixel = (Index)(blockIdx.x / across % down) * SIDE, image = blockIdx.x / across / down;
  const ELEMENT* src = args.src + image * args.image_step;
  let_next_kernel_start();
  wait_for_previous_kernel();

#pragma unroll
  for (int i = 0; i < SIDE; i += ROWS) {
    const unsigned row = i + threadIdx.x / SIDE, c = args.pixel_step == 1 ? row : lane,
                   p = args.pixel_step == 1 ? lane : row;
    const unsigned group = args.groups == 1 ? 0 : (first + c) / args.padded,
                   channel = first + c - group * args.padded;
    const Index at =
        (group * args.group_in + channel) * args.channel_step + (pixel + p) * args.pixel_step;
    square[p][c] = group < args.groups && channel < args.group_in && pixel + p < args.pixels
                       ? src[at]
                       : ELEMENT();
  }
  __syncthreads();
  for (int row = threadIdx.x / SIDE; row < SIDE; row += ROWS)
    if (first + lane < width && pixel + row < args.pixels)
      args.dst[(image * args.pixels + pixel + row) * width + first + lane] = square[row][lane];
}
