// This header has what all CUDA convolutions share: the layer, image addressing and the epilogue.
// The host defines the macros that `source` in opkernels/_kernels/conv/cuda/launcher.py lists.
#include "common/border.cuh"
#include "common/math.cuh"
#include "ptx/dependent.cuh"
#include "ptx/global.cuh"

using Element = ELEMENT;
#if QUANTISED
using Accumulator = int;
#else
using Accumulator = Real;
#endif

#from opkernels._kernels.conv.cuda.launcher import Layer
#include "common/quantised.cuh"

// A kernel calls this before it reads a constant of its layer. Live weights are no constants: the
// previous kernel packs them.
inline void wait_for_weights(const Layer& layer) {
  if (layer.is_live) wait_for_previous_kernel();
}

// A Pixel locates one pixel's channels: the first is at `start`, and the rest are `step` apart.
struct Pixel {
  Index start, step;
  Pixel(Index start, Index step) : start(start), step(step) {}
  // Locates an output pixel by its index in the whole batch. `packed` implies NHWC, and so spares
  // the test of the layout.
  template <typename Count>
  Pixel(const Conv& conv, Count pixel, bool packed = false) {
    const Count plane = (Count)conv.y.out * conv.x.out, image = VOLUME ? plane * conv.z.out : plane;
    const Index channels = conv.out_pixel_stride;
    step = packed || conv.channels_last ? 1 : VOLUME ? (Index)plane * conv.result_planes : plane;
    if (packed || conv.channels_last) start = pixel * channels;
    else start = pixel / image * channels * step + pixel % image;
  }
};

// In three dimensions, a kernel's images are the planes of the result, and its windows have
// `planes_of_taps` planes. These two functions are constants in two dimensions.
inline int planes_of_taps(const Conv& conv) { return VOLUME ? conv.z.taps : 1; }
// Returns the source plane under the first taps of an image.
inline int front(const Conv& conv, unsigned image) {
  return VOLUME ? image % conv.z.out * conv.z.stride - conv.z.before : 0;
}

// Images holds the strides, in elements, of a channels-first or a channels-last array.
struct Images {
  Index image, channel, plane, row;
  int column;
  Axis z;  // says where each of a kernel's images starts
  Images(const Conv& conv, int channels, int depth, int height, int width, Axis z)
      : image((Index)channels * height * width * (VOLUME ? depth : 1)),
        channel(conv.channels_last ? 1 : (Index)height * width * (VOLUME ? depth : 1)),
        plane((Index)height * width * (conv.channels_last ? channels : 1)),
        row(conv.channels_last ? (Index)width * channels : width),
        column(conv.channels_last ? channels : 1),
        z(z) {}
  Index offset(int c, int z, int y, int x) const {
    return c * channel + (VOLUME ? z * plane : 0) + y * row + (Index)x * column;
  }
  Index at(int n, int c, int y, int x) const {
    if (!VOLUME) return n * image + offset(c, 0, y, x);
    return (unsigned)n / z.out * image + offset(c, (unsigned)n % z.out * z.stride - z.before, y, x);
  }
  Pixel pixel(int n, int y, int x) const { return {at(n, 0, y, x), channel}; }
};
inline Images source(const Conv& c) { return {c, c.src_pixel_stride, c.z.size, c.y.size, c.x.size, c.z}; }
inline Images result(const Conv& c) {
  return {c, c.out_pixel_stride, c.result_planes, c.y.out, c.x.out, {0, 1, 1, 1, 0, c.z.out}};
}

inline bool inside(const Axis& axis, int at) { return (unsigned)at < (unsigned)axis.size; }

// Returns whether a position has an input, which it does everywhere unless the padding is zeros.
inline bool has_input(const Conv& conv, int z, int y, int x) {
  return BORDERED || ((!VOLUME || inside(conv.z, z)) && inside(conv.y, y) && inside(conv.x, x));
}

// Returns how far the input of a position lies from the position itself.
inline int moved(const Conv& conv, const Axis& axis, int at) {
  return BORDERED ? bordered(at, axis.size, conv.border) - at : 0;
}
inline Index moved(const Conv& conv, const Images& images, int z, int y, int x) {
  return images.offset(0, VOLUME ? moved(conv, conv.z, z) : 0, moved(conv, conv.y, y), moved(conv, conv.x, x));
}

// A FoldedPlane is one channel of one image, as `Problem.as_planes` numbers them.
struct FoldedPlane {
  const Element* start;
  bool present;
  FoldedPlane(const Element* src, const Conv& conv, int image, int channel, bool wanted = true) {
    const Images images = source(conv);
    int dz = 0;
    if (VOLUME) {
      const int channels = conv.group_in / conv.z.taps, k = channel % conv.group_in;
      dz = k / channels * conv.z.dilation, channel = channel / conv.group_in * channels + k % channels;
    }
    const int z = front(conv, image) + dz;
    start = src + images.at(image, channel, 0, 0) + images.offset(0, dz, 0, 0) + moved(conv, images, z, 0, 0);
    present = wanted && (BORDERED || !VOLUME || inside(conv.z, z));
  }
  float at(const Conv& conv, int y, int x) const {
    const Index offset = source(conv).offset(0, 0, y + moved(conv, conv.y, y), x + moved(conv, conv.x, x));
    return float(load_if<1>(start + offset, present && has_input(conv, 0, y, x))[0]);
  }
};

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

// A uint8 layer's accumulators hold the bits of a float from `multiply_each` until `activate`, and then a
// byte. The bits of n * MIN_FLOAT, read as an integer, are n itself for small n >= 0. So multiply-adds,
// which are twice as fast as integer instructions, can convert both ways.
constexpr float MIN_FLOAT = 0x1p-149f;

// Rounds floats, which count `unit`s, to integers that `narrow` saturates to their bytes. They are negative
// or huge where a byte would overflow.
template <int N>
inline void round_each(int (&values)[N], const Rounding& rounding, float unit = 1, bool must_clamp = false) {
  const auto each = [&](auto function) { EACH(i, N) values[i] = __float_as_int(function(__int_as_float(values[i]))); };
  const int zero = rounding.zero_point;
  // Ties go to even before the zero point is added, so an odd one needs a step of its own.
  if (zero % 2) each([&](float x) { return fmaf(fmaf(x, unit, ROUNDER), MIN_FLOAT, (zero - ROUNDER) * MIN_FLOAT); });
  else each([&](float x) { return fmaf(x, unit * MIN_FLOAT, __int_as_float(zero)); });
  if (must_clamp || rounding.least > 0 || rounding.most < 255)
    EACH(i, N) values[i] = min(max(values[i], rounding.least), rounding.most);
}

// Returns (byte - zero_point) * factor in TERM_UNITs. That is exact, unless it is far too small to matter.
constexpr float TERM_UNIT = 0x1p85f;
inline float term(int byte, int zero_point, float factor) {
  return fmaf(__int_as_float(byte), factor * 0x1p64f, -zero_point * factor / TERM_UNIT);
}

inline void add_one(Real& total, Element residual, const Layer&) { total += converted<Real>(residual); }
inline void add_one(int& total, int residual, const Layer& layer) {
  const Arithmetic& a = layer.conv.residual;
  const float y = term(residual, a.y_zero, a.y_factor);
  total = __float_as_int(RESIDUAL_LAST ? term(max(min(total, 255), 0), a.x_zero, a.x_factor) + y
                                       : fmaf(y, TERM_UNIT, __int_as_float(total)));
}

template <int APART, int RUNS, int N>
inline void multiply_each(Real (&)[RUNS][N], const Real*) {}
template <int APART, int RUNS, int N>
inline void multiply_each(int (&acc)[RUNS][N], const float* multipliers) {
  EACH(run, RUNS) {
    const auto factor = reinterpret_cast<const Pack<float, N>*>(multipliers)[APART / N * run];
    EACH(i, N) acc[run][i] = __float_as_int(__fmul_rn(acc[run][i], factor.at[i]));
  }
}

// Adds the residual without branching, so that all the loads are in flight together.
template <bool PACKED, int RUNS, int N>
inline void add_residual(Accumulator (&acc)[RUNS][N], const Layer& layer, Pixel pixel, int channel,
                         int count) {
  const auto address = [&](int c) {
    return layer.residual + (c < count ? pixel.start + (channel + c) * pixel.step : 0);
  };
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    if constexpr (PACKED && QUANTISED && N % 4 == 0) {
      const auto words = *reinterpret_cast<const Pack<unsigned, N / 4>*>(address(4 * N * run));
      EACH(i, N) add_one(acc[run][i], __byte_perm(words.at[i / 4], 0, 0x4440 + i % 4), layer);
    } else {
      Pack<Element, N> pack;
      if constexpr (PACKED) pack = *reinterpret_cast<const Pack<Element, N>*>(address(4 * N * run));
      EACH(i, N) add_one(acc[run][i], PACKED ? pack.at[i] : *address(4 * N * run + i), layer);
    }
  }
}

// Applies the activation to runs that start APART channels apart. If APART is 0, the runs are the
// same channels of different pixels.
template <int APART, int RUNS, int N>
inline void activate(Real (&acc)[RUNS][N], const Layer& layer, const Real* slope) {
  apply_activation(layer.conv.activation, reinterpret_cast<Real(&)[RUNS * N]>(acc),
                   [&](int i) { return slope[i / N * APART + i % N]; });
}

// Rounds the scaled accumulators, and looks them up.
template <int APART, int RUNS, int N>
inline void activate(int (&acc)[RUNS][N], const Layer& layer, const float*) {
  auto& values = reinterpret_cast<int(&)[RUNS * N]>(acc);
  round_each(values, layer.conv.rounding, 1, LOOKS_UP);
  if (LOOKS_UP) EACH(i, RUNS * N) values[i] = __ldg(layer.table + values[i]);
}

// Rounds the sums of a uint8 layer's bytes and a residual that came last.
template <typename Accumulators>
inline void round_sums(Accumulators& acc, const Layer& layer) {
  if (QUANTISED && RESIDUAL_LAST)
    round_each(reinterpret_cast<int(&)[sizeof(acc) / 4]>(acc), layer.conv.residual.rounding, TERM_UNIT);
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
  return TAKES_RESIDUAL && __builtin_expect(layer.residual != nullptr, 0);
}

// Runs all of the epilogue but the store.
template <bool PACKED, int RUNS, int N>
inline void complete(Accumulator (&acc)[RUNS][N], const Layer& layer, const Real* factor, Pixel pixel,
                     int channel, int count) {
  multiply_each<4 * N>(acc, factor);
  if (RESIDUAL_LAST) activate<4 * N>(acc, layer, factor);
  if (has_residual(layer)) add_residual<PACKED>(acc, layer, pixel, channel, count), round_sums(acc, layer);
  if (!RESIDUAL_LAST) activate<4 * N>(acc, layer, factor);
}

template <bool PACKED, int RUNS, int N>
inline void finish(Accumulator (&acc)[RUNS][N], const Layer& layer, const Real* factor, Pixel pixel,
                   int channel, int count) {
  if (PACKED) pixel.step = 1;
  // Otherwise the compiler keeps every multiple of the step between tiles, and bytes have many.
  else if (QUANTISED) pin(pixel.step);
  complete<PACKED>(acc, layer, factor, pixel, channel, count);
  write<PACKED>(acc, layer, pixel, channel, count);
}

// Runs the epilogue on a single run.
template <bool PACKED, int N>
inline void finish(Accumulator (&acc)[N], const Layer& layer, const Real* factor, Pixel pixel,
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
      step(reinterpret_cast<Accumulator(&)[1][N]>(acc[i]), Pixel(corner + images.offset(0, 0, y, x), images.channel),
           top + y < conv.y.out && left + x < conv.x.out ? count : 0);
    }
  };
  multiply_each<0>(acc, factor);
  if (RESIDUAL_LAST) activate<0>(acc, layer, factor);
  if (has_residual(layer)) {
    each_pixel([&](auto& run, Pixel at, int count) { add_residual<PACKED>(run, layer, at, 0, count); });
    round_sums(acc, layer);
  }
  if (!RESIDUAL_LAST) activate<0>(acc, layer, factor);
  each_pixel([&](auto& run, Pixel at, int count) { write<PACKED>(run, layer, at, 0, count); });
}
