// This header has what all CUDA convolutions share: the layer, image addressing and the epilogue.
// The host defines the macros that `source` in opkernels/_kernels/conv/cuda/launcher.py lists.
#include "common/math.cuh"
#include "ptx/dependent.cuh"
#include "ptx/global.cuh"

using Element = ELEMENT;
#if QUANTISED
using Accumulator = int;
#else
using Accumulator = float;
#endif

#from opkernels._kernels.conv.cuda.launcher import Layer

// A Pixel locates one pixel's channels: the first is at `start`, and the rest are `step` apart.
struct Pixel {
  Index start, step;
  Pixel(Index start, Index step) : start(start), step(step) {}
  // Locates an output pixel by its index in the whole batch. `packed` implies NHWC, and so spares
  // the test of the layout.
  template <typename Count>
  Pixel(const Conv& conv, Count pixel, bool packed = false) {
    const Count plane = (Count)conv.y.out * conv.x.out;
    const Index channels = conv.out_pixel_stride;
    if (packed || conv.channels_last) start = pixel * channels, step = 1;
    else start = pixel / plane * channels * plane + pixel % plane, step = plane;
  }
};

// Images holds the strides, in elements, of an NCHW or NHWC array.
struct Images {
  Index image, channel, row;
  int column;
  Images(const Conv& conv, int channels, int height, int width)
      : image((Index)channels * height * width),
        channel(conv.channels_last ? 1 : (Index)height * width),
        row(conv.channels_last ? (Index)width * channels : width),
        column(conv.channels_last ? channels : 1) {}
  Index at(int n, int c, int y, int x) const {
    return n * image + c * channel + y * row + (Index)x * column;
  }
  Pixel pixel(int n, int y, int x) const { return {at(n, 0, y, x), channel}; }
};
inline Images source(const Conv& c) { return {c, c.src_pixel_stride, c.y.size, c.x.size}; }
inline Images result(const Conv& c) { return {c, c.out_pixel_stride, c.y.out, c.x.out}; }

inline bool inside(const Axis& axis, int at) { return (unsigned)at < (unsigned)axis.size; }

// Returns whether runs of N output channels are aligned, and lie wholly inside or outside their
// group.
template <int N>
inline bool in_packs(const Conv& conv) {
  return conv.channels_last && conv.group_out % N == 0;
}

// The epilogue works on one pixel's accumulators, which already include the bias. They cover RUNS
// runs of N consecutive channels, and the runs start 4 * N channels apart. `factor` and `channel`
// belong to the first accumulator, and `count` channels exist from there on, possibly none. With
// PACKED, the runs are NHWC, aligned, and either whole or absent, as when `in_packs<N>` holds. NaN
// propagates.

// Adds the residual without branching, so that all the loads are in flight together.
template <bool PACKED, int RUNS, int N>
inline void add_residual(Accumulator (&acc)[RUNS][N], const Layer& layer, Pixel pixel, int channel,
                         int count) {
  const auto address = [&](int c) {
    return layer.residual + (c < count ? pixel.start + (channel + c) * pixel.step : 0);
  };
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    Pack<Element, N> pack;
    if constexpr (PACKED) pack = *reinterpret_cast<const Pack<Element, N>*>(address(4 * N * run));
#pragma unroll
    for (int i = 0; i < N; ++i) acc[run][i] += Accumulator(PACKED ? pack.at[i] : *address(4 * N * run + i));
  }
}

// Applies the activation to runs that start APART channels apart. If APART is 0, the runs are the
// same channels of different pixels.
template <int APART, int RUNS, int N>
inline void activate(float (&acc)[RUNS][N], const Layer& layer, const float* slope) {
  apply_activation(layer.conv.activation, reinterpret_cast<float(&)[RUNS * N]>(acc),
                   [&](int i) { return slope[i / N * APART + i % N]; });
}

// Requantizes the accumulators. The results are still int32, and `narrow` saturates them to bytes.
template <int APART, int RUNS, int N>
inline void activate(int (&acc)[RUNS][N], const Layer& layer, const float* multipliers) {
  // Converting a float to an integer is slow, so this avoids it. Adding ROUNDER rounds half to
  // even. The bits of n * MIN_FLOAT, read as an integer, are n itself for small n >= 0. They are
  // negative if n is, and huge if n is, so they saturate to the same byte as n.
  constexpr float ROUNDER = 0x1.8p23f, MIN_FLOAT = 0x1p-149f;
  const float offset = (layer.conv.dst_zero - ROUNDER) * MIN_FLOAT;
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    const auto factor = reinterpret_cast<const Pack<float, N>*>(multipliers)[APART / N * run];
#pragma unroll
    for (int i = 0; i < N; ++i)
      acc[run][i] = __float_as_int(
          fmaf(__fmul_rn(acc[run][i], factor.at[i]) + ROUNDER, MIN_FLOAT, offset));
  }
  if (layer.conv.clamp_min > 0 || layer.conv.clamp_max < 255) {
#pragma unroll
    for (int i = 0; i < RUNS * N; ++i)
      acc[i / N][i % N] = min(max(acc[i / N][i % N], layer.conv.clamp_min), layer.conv.clamp_max);
  }
}

template <bool PACKED, int RUNS, int N>
inline void write(Accumulator (&acc)[RUNS][N], const Layer& layer, Pixel pixel, int channel, int count) {
  Element* dst = layer.dst + pixel.start + channel * pixel.step;
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    const Pack<Element, N> pack = narrow(acc[run], Element());
    if constexpr (PACKED) {
      if (4 * N * run < count) store(dst + 4 * N * run, pack);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i, dst += pixel.step)
        if (4 * N * run + i < count) *dst = pack.at[i];
      dst += 3 * N * pixel.step;
    }
  }
}

inline bool has_residual(const Layer& layer) {
  return !QUANTISED && __builtin_expect(layer.residual != nullptr, 0);
}

template <bool PACKED, int RUNS, int N>
inline void finish(Accumulator (&acc)[RUNS][N], const Layer& layer, const float* factor, Pixel pixel,
                   int channel, int count) {
  if (PACKED) pixel.step = 1;
  if (RESIDUAL_LAST) activate<4 * N>(acc, layer, factor);
  if (has_residual(layer)) add_residual<PACKED>(acc, layer, pixel, channel, count);
  if (!RESIDUAL_LAST) activate<4 * N>(acc, layer, factor);
  write<PACKED>(acc, layer, pixel, channel, count);
}

// Runs the epilogue on a single run.
template <bool PACKED, int N>
inline void finish(Accumulator (&acc)[N], const Layer& layer, const float* factor, Pixel pixel,
                   int channel, int count) {
  finish<PACKED>(reinterpret_cast<Accumulator(&)[1][N]>(acc), layer, factor, pixel, channel, count);
}

// Runs the epilogue on one run at each pixel of a tile, which may overhang the image. The pixels
// share their address arithmetic and branches, which would otherwise take more instructions than a
// depthwise window's products. `conv` is a copy of the layer's whose layout is a compile-time
// constant.
template <bool PACKED, int HEIGHT, int WIDTH, int N>
inline void finish_tile(Accumulator (&acc)[HEIGHT * WIDTH][N], const Layer& layer, const float* factor,
                        const Conv& conv, int image, int top, int left, int channel, int count) {
  const Images images = result(conv);
  // Otherwise the compiler would test the bounds early, and hold the results in registers.
  pin(top), pin(left);
  Index corner = images.at(image, channel, top, left);
  pin(corner);
  const auto each_pixel = [&](auto step) {
#pragma unroll
    for (int i = 0; i < HEIGHT * WIDTH; ++i) {
      const int y = i / WIDTH, x = i % WIDTH;
      step(reinterpret_cast<Accumulator(&)[1][N]>(acc[i]), Pixel(corner + images.at(0, 0, y, x), images.channel),
           top + y < conv.y.out && left + x < conv.x.out ? count : 0);
    }
  };
  if (RESIDUAL_LAST) activate<0>(acc, layer, factor);
  if (has_residual(layer))
    each_pixel([&](auto& run, Pixel at, int count) { add_residual<PACKED>(run, layer, at, 0, count); });
  if (!RESIDUAL_LAST) activate<0>(acc, layer, factor);
  each_pixel([&](auto& run, Pixel at, int count) { write<PACKED>(run, layer, at, 0, count); });
}
