// Rewrites float16 images as NHWC with their channels filled up with zeros, as TMA needs them.
//
// Tiling: a block moves 32 channels of 32 pixels through shared memory, so that it reads and
// writes whole sectors in either layout.
//
// Contract: element (image, channel, pixel) of `src` is at image * channels * pixels +
// channel * channel_step + pixel * pixel_step. `dst` is (images, pixels, padded_channels).
#include "numbers.cuh"

constexpr int SIDE = 32, THREADS = 256;

struct Arguments {
  const Half* src;
  Half* dst;
  Index pixels, channels, padded_channels, channel_step, pixel_step;
};

extern "C" __global__ void __launch_bounds__(THREADS)
channels_last(const __grid_constant__ Arguments args) {
  __shared__ Half square[SIDE][SIDE + 2];
  const unsigned across = (args.padded_channels + SIDE - 1) / SIDE, down = (args.pixels + SIDE - 1) / SIDE;
  const Index channel = blockIdx.x % across * SIDE, pixel = (Index)(blockIdx.x / across % down) * SIDE;
  const Index image = blockIdx.x / across / down;
  const int lane = threadIdx.x % SIDE;

  for (int row = threadIdx.x / SIDE; row < SIDE; row += THREADS / SIDE) {
    const int c = args.pixel_step == 1 ? row : lane, p = args.pixel_step == 1 ? lane : row;
    const Index at = image * args.channels * args.pixels + (channel + c) * args.channel_step +
                     (pixel + p) * args.pixel_step;
    square[p][c] = channel + c < args.channels && pixel + p < args.pixels ? args.src[at] : Half();
  }
  __syncthreads();
  for (int row = threadIdx.x / SIDE; row < SIDE; row += THREADS / SIDE)
    if (channel + lane < args.padded_channels && pixel + row < args.pixels)
      args.dst[(image * args.pixels + pixel + row) * args.padded_channels + channel + lane] = square[row][lane];
}
