// What CUDA convolutions share: the layer and the epilogue. The host defines what `source` in
// opkernels/_kernels/conv/cuda/launcher.py lists.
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

// Where a pixel's channels lie: the first at `start`, and the rest `step` apart.
struct Pixel {
  Index start, step;
  Pixel(Index start, Index step) : start(start), step(step) {}
  // Of the result, counted through the batch. If it is known to be `packed`, it is NHWC.
  template <typename Count>
  Pixel(const Conv& conv, Count pixel, bool packed = false) {
    const Count plane = (Count)conv.y.out * conv.x.out;
    const Index channels = conv.channels_out;
    if (packed || conv.channels_last) start = pixel * channels, step = 1;
    else start = pixel / plane * channels * plane + pixel % plane, step = plane;
  }
};

// A dense array of images, in either layout.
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
inline Images source(const Conv& c) { return {c, c.groups * c.group_in, c.y.size, c.x.size}; }
inline Images result(const Conv& c) { return {c, c.channels_out, c.y.out, c.x.out}; }

inline bool inside(const Axis& axis, int at) { return (unsigned)at < (unsigned)axis.size; }

// Whether runs of N channels are aligned, and lie wholly inside or outside their group.
template <int N>
inline bool in_packs(const Conv& conv) {
  return conv.channels_last && conv.group_out % N == 0;
}

// The epilogue works on a pixel's sums, which hold the bias already. They are for RUNS runs of N
// channels, 4 N apart. `factor` and `channel` are those of the first, and `count` channels exist
// from there on, which may be none. PACKED runs are NHWC, aligned, and whole or absent, as where
// `in_packs<N>` holds. NaN passes through.

// With no branch, so that all the loads are under way together.
template <bool PACKED, int RUNS, int N>
inline void add_residual(Accumulator (&sums)[RUNS][N], const Layer& layer, Pixel pixel, int channel,
                         int count) {
  const auto address = [&](int c) {
    return layer.residual + (c < count ? pixel.start + (channel + c) * pixel.step : 0);
  };
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    Pack<Element, N> pack;
    if constexpr (PACKED) pack = *reinterpret_cast<const Pack<Element, N>*>(address(4 * N * run));
#pragma unroll
    for (int i = 0; i < N; ++i) sums[run][i] += Accumulator(PACKED ? pack.at[i] : *address(4 * N * run + i));
  }
}

// Here the runs are APART channels apart. At 0 they are the same channels of different pixels.
template <int APART, int RUNS, int N>
inline void activate(float (&sums)[RUNS][N], const Layer& layer, const float* slope) {
  apply_activation(layer.conv.activation, reinterpret_cast<float(&)[RUNS * N]>(sums),
                   [&](int i) { return slope[i / N * APART + i % N]; });
}

// Leaves whole numbers, for `narrow` to saturate.
template <int APART, int RUNS, int N>
inline void activate(int (&sums)[RUNS][N], const Layer& layer, const float* multipliers) {
  // Conversion to an integer is slow. Adding ROUNDER rounds to even, and the bits of a multiple of
  // LEAST_FLOAT are that multiple, or else negative with it, or huge with it.
  constexpr float ROUNDER = 0x1.8p23f, LEAST_FLOAT = 0x1p-149f;
  const float offset = (layer.conv.dst_zero - ROUNDER) * LEAST_FLOAT;
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    const auto factor = reinterpret_cast<const Pack<float, N>*>(multipliers)[APART / N * run];
#pragma unroll
    for (int i = 0; i < N; ++i)
      sums[run][i] = __float_as_int(
          fmaf(__fmul_rn(sums[run][i], factor.at[i]) + ROUNDER, LEAST_FLOAT, offset));
  }
  if (layer.conv.least > 0 || layer.conv.most < 255) {
#pragma unroll
    for (int i = 0; i < RUNS * N; ++i)
      sums[i / N][i % N] = min(max(sums[i / N][i % N], layer.conv.least), layer.conv.most);
  }
}

template <bool PACKED, int RUNS, int N>
inline void write(Accumulator (&sums)[RUNS][N], const Layer& layer, Pixel pixel, int channel, int count) {
  Element* dst = layer.dst + pixel.start + channel * pixel.step;
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    const Pack<Element, N> pack = narrow(sums[run], Element());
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
inline void finish(Accumulator (&sums)[RUNS][N], const Layer& layer, const float* factor, Pixel pixel,
                   int channel, int count) {
  if (PACKED) pixel.step = 1;
  if (has_residual(layer)) add_residual<PACKED>(sums, layer, pixel, channel, count);
  activate<4 * N>(sums, layer, factor);
  write<PACKED>(sums, layer, pixel, channel, count);
}

// For one run.
template <bool PACKED, int N>
inline void finish(Accumulator (&sums)[N], const Layer& layer, const float* factor, Pixel pixel,
                   int channel, int count) {
  finish<PACKED>(reinterpret_cast<Accumulator(&)[1][N]>(sums), layer, factor, pixel, channel, count);
}

// For one run at each pixel of a tile, which may overhang the image. Addresses and branches for each
// pixel would take more instructions than a depthwise window's products, so the pixels share them.
// `conv` is the layer's, with a layout that the compiler knows.
template <bool PACKED, int HEIGHT, int WIDTH, int N>
inline void finish_tile(Accumulator (&sums)[HEIGHT * WIDTH][N], const Layer& layer, const float* factor,
                        const Conv& conv, int image, int top, int left, int channel, int count) {
  const Images images = result(conv);
  pin(top), pin(left);  // or their tests would be made early, and kept
  Index corner = images.at(image, channel, top, left);
  pin(corner);
  const auto each_pixel = [&](auto step) {
#pragma unroll
    for (int i = 0; i < HEIGHT * WIDTH; ++i) {
      const int y = i / WIDTH, x = i % WIDTH;
      step(reinterpret_cast<Accumulator(&)[1][N]>(sums[i]), Pixel(corner + images.at(0, 0, y, x), images.channel),
           top + y < conv.y.out && left + x < conv.x.out ? count : 0);
    }
  };
  if (has_residual(layer))
    each_pixel([&](auto& run, Pixel at, int count) { add_residual<PACKED>(run, layer, at, 0, count); });
  activate<0>(sums, layer, factor);
  each_pixel([&](auto& run, Pixel at, int count) { write<PACKED>(run, layer, at, 0, count); });
}
