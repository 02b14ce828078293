// Windows of taps from two tables: see opkernels/_kernels/window/problem.py for the modes.
//
// Tiling: a thread takes WIDTH channels of one pixel, and has AT_ONCE taps of a row in flight.
// SPLIT threads of a warp share the rows of a window, and then combine in a fixed order.
//
// Contract: the channels and the pixel stride are multiples of WIDTH. Reads only the taps, and writes 
// every pixel of `dst`.
#include "common/elements.cuh"

#from opkernels._kernels.window.problem import MODES, Tap as TapFields
constexpr int AT_ONCE = MODE == MAX || MODE == SUM ? 4 : 1, APART = 32 / SPLIT;

struct alignas(16) Tap : TapFields {};
#from opkernels._kernels.window.accelerators import Arguments

extern "C" __global__ void window(const __grid_constant__ Arguments args) {
  const Index thread = item_number(), item = thread / 32 * APART + thread % APART;
  const int part = thread % 32 / APART;
  Index image = min(item, args.items - 1);
  const Index channel = take(image, args.sizes.channels / WIDTH) * WIDTH, pixel = image;
  const Tap* across = args.x + take(image, args.sizes.columns) * args.sizes.taps_x;
  const Tap* down = args.y + take(image, args.sizes.rows) * args.sizes.taps_y;
  const Tap top = *down, left = *across;
  const Index start = image * args.sizes.image + channel, plane = image * args.sizes.channels + channel;
  let_next_kernel_start();
  wait_for_previous_kernel();

  float results[WIDTH];
  int found[WIDTH];
  EACH(c, WIDTH) {
    results[c] = MODE == SUM ? 0 : MODE == MATCH ? args.fill : -INFINITE;
    found[c] = top.number + left.number;
  }
  for (int i = part; i < args.sizes.taps_y; i += SPLIT) {
    const Tap row = down[i];
    if (row.offset < 0) break;
    float line[WIDTH] = {};
    for (int first = 0; first < args.sizes.taps_x; first += AT_ONCE) {
      Tap taps[AT_ONCE];
      Words<Src, WIDTH> loaded[AT_ONCE];
      EACH(j, AT_ONCE) taps[j] = first + j < args.sizes.taps_x ? across[first + j] : Tap{{-1}};
      EACH(j, AT_ONCE)
        loaded[j] = load_if<WIDTH>(args.src + start + row.offset + taps[j].offset, taps[j].offset >= 0);
      EACH(j, AT_ONCE) if (taps[j].offset >= 0) EACH(c, WIDTH) {
        const float value = float(loaded[j][c]), best = results[c];
        const int number = row.number + taps[j].number;
        if (MODE == SUM) line[c] += taps[j].weight * value;
        if (MODE == ARGMAX && !(value <= best) && best == best) found[c] = number;
        if (MODE == MAX || MODE == ARGMAX) results[c] = maximum(best, value);
        if (MODE == MATCH &&
            args.indices[start + row.offset + taps[j].offset + c] == (plane + c) * args.sizes.area + number)
          results[c] = value;
      }
    }
    if (MODE == SUM) EACH(c, WIDTH) results[c] += row.weight * line[c];
  }
  EACH(c, WIDTH) results[c] = across_lanes<SPLIT, APART>(
      results[c], [](float a, float b) { return MODE == SUM ? a + b : maximum(a, b); });
  if (part || item >= args.items) return;

  const bool empty = top.offset < 0 || left.offset < 0;
  const Index at = pixel * args.sizes.pixel_stride + channel;
  if (MODE == ARGMAX) {
    EACH(c, WIDTH) ((Index*)args.dst)[at + c] = empty ? -1 : (plane + c) * args.sizes.area + found[c];
    return;
  }
  const float divisor = (float)top.number * left.number;
  const Index first = args.sizes.period > 1 ? take(image, args.sizes.period) : channel;
  EACH(c, WIDTH) {
    if (MODE == SUM && divisor > 1) results[c] /= divisor;
    if (empty) results[c] = args.fill;
    if (MODE == SUM) results[c] += args.bias[first + c];
  }
  apply_activation(0, results, [&](int c) { return args.slopes[first + c]; });
  store_run((Src*)args.dst + at, results);
}
