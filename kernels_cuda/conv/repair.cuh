// This header recomputes, by direct summation, the outputs of Winograd and FFT convolution that
// came out as NaN or Inf.
//
// A transform spreads one non-finite input over its whole tile, and may overflow where the direct
// sum would not. It never hides a non-finite input, so finite outputs need no repair.
#include "conv/conv.cuh"

// A running sum is added to the total every CHUNK products, to limit rounding error.
#from opkernels._kernels.conv.structs import CHUNK

// Computes one output from its own window, and runs the epilogue on it. Stride and dilation must be
// 1. The layer's `weights` are float32 (out, taps, in), and its per-channel arrays have no padding.
inline void finish_directly(const Element* src, const Layer& layer, int image, int channel, int y,
                            int x) {
  const Conv& conv = layer.conv;
  const int top = y - conv.y.before, left = x - conv.x.before;
  const int first = channel / conv.group_out * conv.group_in;
  const float* filter = static_cast<const float*>(layer.weights) +
                        (Index)channel * conv.y.taps * conv.x.taps * conv.group_in;
  float total[1] = {layer.bias[channel]}, sum = 0;
  unsigned count = 0;
  for (int r = 0; r < conv.y.taps && total[0] == total[0]; ++r)
    for (int s = 0; s < conv.x.taps; ++s) {
      if (!BORDERED && !(inside(conv.y, top + r) && inside(conv.x, left + s))) continue;
      const float* weights = filter + ((Index)r * conv.x.taps + s) * conv.group_in;
#pragma unroll 1
      for (int c = 0; c < conv.group_in; ++c) {
        sum += FoldedPlane(src, conv, image, first + c).at(conv, top + r, left + s) * weights[c];
        if (++count % CHUNK == 0) total[0] += sum, sum = 0;
      }
    }
  total[0] += sum;
  finish<false>(total, layer, layer.factor + channel, result(conv).pixel(image, y, x), channel, 1);
}
