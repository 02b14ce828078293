// This kernel reduces a window for each output pixel. One table per axis lists the window's taps.
// opkernels/_kernels/window/problem.py describes the modes.
//
// Tiling: a thread handles WIDTH channels of one output pixel, with IN_FLIGHT loads outstanding.
// SPLIT threads of a warp divide a window's rows among them, and then reduce in a fixed order.
//
// Contract: with ONE_TAP, no window has more than one tap, as in upsampling. The channels and the pixel
// stride are multiples of WIDTH. The kernel reads only the listed taps, and writes every pixel of `dst`.
#include "common/elements.cuh"

#from opkernels._kernels.window.problem import MODES, Tap as TapFields
constexpr int IN_FLIGHT = (MODE == MAX || MODE == SUM) && !ONE_TAP ? 4 : 1, LANE_STRIDE = 32 / SPLIT;
// The greatest bytes are found two at a time, as the high bytes of 16-bit halves.
constexpr bool IN_PAIRS = sizeof(Src) == 1 && MODE == MAX && WIDTH % 4 == 0;

struct alignas(16) Tap : TapFields {};
#from opkernels._kernels.window.accelerators import Arguments
#include "common/quantised.cuh"

template <typename T>
inline float value_of(T element, const Arguments&) { return float(element); }
inline float value_of(UInt8 byte, const Arguments& args) { return centred(byte, args.arithmetic.x_zero); }

extern "C" __global__ void window(const __grid_constant__ Arguments args) {
  const Index thread = global_index(), item = thread / 32 * LANE_STRIDE + thread % LANE_STRIDE;
  const int part = thread % 32 / LANE_STRIDE;
  Index image = min(item, args.items - 1);
  const Index channel = unravel(image, args.sizes.channels / WIDTH) * WIDTH, pixel = image;
  const Tap* x_taps = args.x + unravel(image, args.sizes.columns) * args.sizes.taps_x;
  const Tap* y_taps = args.y + unravel(image, args.sizes.rows) * args.sizes.taps_y;
  const Tap top = *y_taps, left = *x_taps;
  const Index start = image * args.sizes.image + channel, plane = image * args.sizes.channels + channel;
  let_next_kernel_start();
  wait_for_previous_kernel();

  float results[WIDTH];
  int best_index[WIDTH];
  unsigned pairs[(WIDTH + 3) / 4][2] = {};
  EACH(c, WIDTH) {
    results[c] = MODE == SUM ? 0 : MODE == MATCH ? args.fill : -INFINITE;
    best_index[c] = top.number + left.number;
  }
  const int taps_y = ONE_TAP ? 1 : args.sizes.taps_y, taps_x = ONE_TAP ? 1 : args.sizes.taps_x;
  for (int i = part; i < taps_y; i += SPLIT) {
    const Tap row = ONE_TAP ? top : y_taps[i];
    if (row.offset < 0) break;
    float row_sum[WIDTH] = {};
    for (int first = 0; first < taps_x; first += IN_FLIGHT) {
      Tap taps[IN_FLIGHT];
      Words<Src, WIDTH> loaded[IN_FLIGHT];
      EACH(j, IN_FLIGHT) taps[j] = ONE_TAP ? left : first + j < taps_x ? x_taps[first + j] : Tap{{-1}};
      EACH(j, IN_FLIGHT)
        loaded[j] = load_if<WIDTH>(args.src + start + row.offset + taps[j].offset, taps[j].offset >= 0);
      EACH(j, IN_FLIGHT) EACH(c, IN_PAIRS ? WIDTH / 2 : 0)
        pairs[c / 2][c % 2] = __vmaxu2(pairs[c / 2][c % 2], loaded[j].words[c / 2] << (c % 2 ? 0 : 8));
      EACH(j, IN_FLIGHT) if (!IN_PAIRS && taps[j].offset >= 0) EACH(c, WIDTH) {
        const float value = value_of(loaded[j][c], args), best = results[c];
        const int number = row.number + taps[j].number;
        if (MODE == SUM) row_sum[c] += taps[j].weight * value;
        if (MODE == ARGMAX && !(value <= best) && best == best) best_index[c] = number;
        if (MODE == MAX || MODE == ARGMAX) results[c] = maximum(best, value);
        if (MODE == MATCH &&
            args.indices[start + row.offset + taps[j].offset + c] == (plane + c) * args.sizes.area + number)
          results[c] = value;
      }
    }
    if (MODE == SUM) EACH(c, WIDTH) results[c] += row.weight * row_sum[c];
  }
  const bool empty = top.offset < 0 || left.offset < 0;
  const Index at = pixel * args.sizes.pixel_stride + channel;
  if constexpr (IN_PAIRS && SPLIT == 1) {
    const Arithmetic& a = args.arithmetic;
    const bool keeps_bytes = a.x_factor == 1 && a.x_zero == a.rounding.zero_point && !a.rounding.least && a.rounding.most == 255;
    if (keeps_bytes && !empty) {
      Pack<unsigned, (WIDTH + 3) / 4> words;
      EACH(c, WIDTH / 4) words.at[c] = __byte_perm(pairs[c][0], pairs[c][1], 0x7351);
      if (item < args.items) store(reinterpret_cast<unsigned*>((Dst*)args.dst + at), words);
      return;
    }
  }
  EACH(c, IN_PAIRS ? WIDTH : 0) results[c] = value_of(UInt8(pairs[c / 4][c % 2] >> (c & 2 ? 24 : 8)), args);
  EACH(c, WIDTH) results[c] = warp_reduce<SPLIT, LANE_STRIDE>(
      results[c], [](float a, float b) { return MODE == SUM ? a + b : maximum(a, b); });
  if (part || item >= args.items) return;

  if (MODE == ARGMAX) {
    EACH(c, WIDTH) ((Index*)args.dst)[at + c] = empty ? -1 : (plane + c) * args.sizes.area + best_index[c];
    return;
  }
  const float divisor = (float)top.number * left.number;
  if (MODE == SUM && divisor > 1) EACH(c, WIDTH) results[c] /= divisor;
  if (empty) EACH(c, WIDTH) results[c] = args.fill;
#if QUANTISED
  int bytes[WIDTH];
  EACH(c, WIDTH) bytes[c] = rounded(results[c] * args.arithmetic.x_factor, args.arithmetic.rounding);
  store((Dst*)args.dst + at, narrow(bytes, Dst()));
#else
  store_run((Dst*)args.dst + at, results);
#endif
}
