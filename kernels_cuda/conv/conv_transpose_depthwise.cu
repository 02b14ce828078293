// This kernel runs a strided depthwise transposed convolution on the CUDA cores.
//
// Tiling: a thread computes a run of 16 bytes of channels at one pixel of the result, from just the
// taps that reach it.
//
// Contract: both arrays are channels-last, and their pixels are whole runs. There is no dilation.
// The layer has the source's sizes and the taps, and its weights are (taps, channels).
#include "conv/conv.cuh"

#from opkernels.conv_transpose.depthwise import Arguments
constexpr int RUN = 16 / sizeof(Element);

extern "C" __global__ void conv_transpose_depthwise(const __grid_constant__ Arguments args) {
  const Layer& layer = args.layer;
  const Conv& conv = layer.conv;
  const unsigned item = blockIdx.x * blockDim.x + threadIdx.x, pixel = item / args.runs;
  const int channel = item % args.runs * RUN, channels = args.runs * RUN;
  unsigned image = pixel;
  // Along x, y and z, the first tap that reaches the pixel reads `input`. Each further one is a stride
  // later, and reads a pixel earlier.
  int tap[3] = {}, input[3] = {};
  EACH(i, VOLUME ? 3 : 2) {
    const unsigned place = image % args.sizes[i] + args.spread[i].before;
    image = image / args.sizes[i], tap[i] = place % args.spread[i].stride, input[i] = place / args.spread[i].stride;
  }
  const auto each_tap = [&](int i, const Axis& axis, auto use) {
#pragma unroll 1
    for (int t = tap[i], at = input[i]; t < axis.taps; t += args.spread[i].stride, --at)
      if (inside(axis, at)) use(t, at);
  };
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (item >= args.items) return;

  auto acc = reinterpret_cast<const Pack<float, RUN>&>(layer.bias[channel]);
  const auto plane = [&](int q, int z) {
    each_tap(1, conv.y, [&](int r, int y) {
      const Element* line = args.src + (((Index)image * conv.z.size + z) * conv.y.size + y) * conv.x.size * channels + channel;
      const Element* weights = (const Element*)layer.weights + (Index)(q * conv.y.taps + r) * conv.x.taps * channels + channel;
      each_tap(0, conv.x, [&](int s, int x) {
        const auto inputs = load_if<RUN>(line + (Index)x * channels, true), factors = load_if<RUN>(weights + (Index)s * channels, true);
        EACH(c, RUN) acc.at[c] += float(inputs[c]) * float(factors[c]);
      });
    });
  };
  if (VOLUME) each_tap(2, conv.z, plane);
  else plane(0, 0);
  finish<true>(acc.at, layer, layer.factor + channel, Pixel(conv, pixel, true), channel, RUN);
}
