// This kernel is a direct convolution on the CUDA cores, for layers that would leave most of a
// GEMM's tile empty.
//
// Tiling: a thread computes ROWS x COLUMNS pixels of one panel of OUTS output channels, from INS
// input channels per step. It reads through the L1 cache, and neighbouring threads read adjacent
// addresses. Where TAPS and STRIDE are known, each input is loaded once for all the thread's
// windows that contain it. With SLIDING_TAPS, that holds along the thread's one row or column of
// pixels, where the window has so many taps and no stride or dilation.
//
// Contract: the host defines those sizes, with TAPS = 0 for any window; CHANNELS_LAST; LANES, the
// number of panels whose weights are interleaved; and DEPTHWISE, where the INS and the OUTS are the
// same channels. With INS > 1, the layout is NHWC and the input channels fill whole packs; with
// PACKED_OUTS, so do the output channels. `weights` is (panels / LANES, steps, taps, REDUCED_INS,
// LANES, OUTS), of type Accumulator.
#include "conv/conv.cuh"

#from opkernels.conv_direct.cuda.launcher import THREADS
constexpr int PIXELS = ROWS * COLUMNS, REDUCED_INS = DEPTHWISE ? 1 : INS;
// The accumulators are added to the totals after about CHUNK products, to limit rounding error.
#from opkernels._kernels.conv.structs import CHUNK

#from opkernels.conv_direct.cuda.launcher import Arguments

using Inputs = Pack<Accumulator, INS>;
using Weights = Pack<Accumulator, OUTS>;

inline Inputs load(const Element* from, bool present, const Layer& layer) {
  const auto words = load_if<INS>(from, present, QUANTISED ? layer.conv.src_zero * 0x01010101u : 0);
  Inputs inputs;
#pragma unroll
  for (int i = 0; i < INS; ++i)
    inputs.at[i] = QUANTISED ? Accumulator(words[i]) - layer.conv.src_zero : Accumulator(words[i]);
  return inputs;
}

inline void add_tap(Accumulator (&acc)[OUTS], const Inputs& inputs, const Weights* tap) {
#pragma unroll
  for (int i = 0; i < REDUCED_INS; ++i) {
    const Weights weights = tap[i * LANES];
#pragma unroll
    for (int o = 0; o < OUTS; ++o) acc[o] += inputs.at[DEPTHWISE ? o % INS : i] * weights.at[o];
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 3)
conv_direct(const __grid_constant__ Arguments args) {
  const Layer& layer = args.layer;
  Conv conv = layer.conv;
  conv.channels_last = CHANNELS_LAST;
  if (TAPS) conv.y.stride = conv.x.stride = STRIDE;
  let_next_kernel_start();
  wait_for_weights(layer);

  unsigned rest = blockIdx.x * THREADS + threadIdx.x, panel;
  if (conv.channels_last) panel = unravel(rest, args.panels);
  const int left = unravel(rest, args.across) * COLUMNS, top = unravel(rest, args.down) * ROWS;
  if (!conv.channels_last) panel = unravel(rest, args.panels);
  const unsigned image = rest;
  if (image >= conv.batch) return;

  const int group = DEPTHWISE ? panel * OUTS : panel / args.group_panels;
  const int first = DEPTHWISE ? 0 : panel % args.group_panels * OUTS;
  int y0 = top * conv.y.stride - conv.y.before, x0 = left * conv.x.stride - conv.x.before;
  const Images images = source(conv);
  const Element* corner = args.src + images.at(image, group * conv.group_in, y0, x0);
  const int depth = conv.group_in * planes_of_taps(conv) * conv.y.taps * conv.x.taps;
  const Weights* weights = static_cast<const Weights*>(layer.weights) +
                           (Index)(panel / LANES) * depth * LANES + panel % LANES;

  const Weights bias = reinterpret_cast<const Weights*>(layer.bias)[panel];
  Accumulator totals[PIXELS][OUTS], acc[PIXELS][OUTS] = {};
  int pending = 0;
  const auto flush = [&] {
#pragma unroll
    for (int i = 0; i < PIXELS * OUTS; ++i)
      totals[i / OUTS][i % OUTS] += acc[i / OUTS][i % OUTS], acc[i / OUTS][i % OUTS] = 0;
    pending = 0;
  };
#pragma unroll
  for (int i = 0; i < PIXELS * OUTS; ++i) totals[i / OUTS][i % OUTS] = bias.at[i % OUTS];

  pin(corner);
  wait_for_previous_kernel();
  const auto add_plane = [&](const Element* corner, int z) {
    const auto input = [&](int y, int x) {
      const Index at = images.offset(0, 0, y, x) + moved(conv, images, z, y0 + y, x0 + x);
      return load(corner + at, has_input(conv, z, y0 + y, x0 + x), layer);
    };
#if TAPS
    // Otherwise the compiler would hoist every bounds test, and hold the results in registers.
    if (!DEPTHWISE || VOLUME) pin(y0), pin(x0);
    // Unrolling the loads of a whole window would spill registers, if it or its packs are large.
#pragma unroll(ROWS == 1 && (TAPS > 3 || REDUCED_INS * sizeof(Element) >= 16) ? 1 : 32)
    for (int y = 0; y < (ROWS - 1) * STRIDE + TAPS; ++y)
#pragma unroll
      for (int x = 0; x < (COLUMNS - 1) * STRIDE + TAPS; ++x) {
        const Inputs inputs = input(y, x);
#pragma unroll
        for (int i = 0; i < PIXELS; ++i) {
          const int r = y - i / COLUMNS * STRIDE, s = x - i % COLUMNS * STRIDE;
          if (r >= 0 && r < TAPS && s >= 0 && s < TAPS)
            add_tap(DEPTHWISE ? totals[i] : acc[i], inputs, weights + (r * TAPS + s) * REDUCED_INS * LANES);
        }
      }
    weights += TAPS * TAPS * REDUCED_INS * LANES;
    if (!DEPTHWISE && (pending += TAPS * TAPS * REDUCED_INS) >= CHUNK) flush();
#elif SLIDING_TAPS
    constexpr bool DOWN = ROWS > 1;
    const Axis& other = DOWN ? conv.x : conv.y;
    const int along = (DOWN ? conv.x.taps : 1) * REDUCED_INS * LANES;
#pragma unroll 1
    for (int t = 0; t < other.taps; ++t) {
      pin(y0), pin(x0);
      const Weights* line = weights + t * (DOWN ? 1 : SLIDING_TAPS) * REDUCED_INS * LANES;
      EACH(k, PIXELS + SLIDING_TAPS - 1) {
        const Inputs inputs = DOWN ? input(k, t * other.dilation) : input(t * other.dilation, k);
        EACH(i, PIXELS) if (k >= i && k - i < SLIDING_TAPS) add_tap(acc[i], inputs, line + (k - i) * along);
      }
      if (!DEPTHWISE && (pending += SLIDING_TAPS * REDUCED_INS) >= CHUNK) flush();
    }
    weights += other.taps * SLIDING_TAPS * REDUCED_INS * LANES;
#else
    for (int r = 0; r < conv.y.taps; ++r)
      for (int s = 0; s < conv.x.taps; ++s, weights += REDUCED_INS * LANES) {
#pragma unroll
        for (int i = 0; i < PIXELS; ++i) {
          const int y = r * conv.y.dilation + i / COLUMNS * conv.y.stride,
                    x = s * conv.x.dilation + i % COLUMNS * conv.x.stride;
          add_tap(acc[i], input(y, x), weights);
        }
        if ((pending += REDUCED_INS) >= CHUNK) flush();
      }
#endif
  };
  for (int c = 0; c < (DEPTHWISE ? 1 : conv.group_in); c += INS, corner += INS * images.channel)
#pragma unroll 1
    for (int q = 0, dz = 0; q < planes_of_taps(conv); ++q, dz += conv.z.dilation)
      add_plane(corner + images.offset(0, dz, 0, 0), front(conv, image) + dz);
  if (!(TAPS && DEPTHWISE)) flush();

  const int channel = group * conv.group_out + first, count = DEPTHWISE ? OUTS : conv.group_out - first;
  finish_tile<PACKED_OUTS, ROWS, COLUMNS>(totals, layer, layer.factor + panel * OUTS, conv, image,
                                          top, left, channel, count);
}
