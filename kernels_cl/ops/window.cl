// This kernel reduces a window for each output pixel. One table per axis lists the window's taps.
// opkernels/_kernels/window/problem.py describes the modes.
//
// Tiling: a work-item reduces the window of one output pixel, for up to WIDTH channels.
//
// Contract: the kernel reads only the listed taps, and writes every pixel of `dst`.
#include "common/elements.clh"

#from opkernels._kernels.window.problem import MODES, Tap
#from opkernels._kernels.window.accelerators import Arguments
#include "common/quantised.clh"

kernel void window(RESULT(dst), INPUT(src), global const long* indices, long indices_at,
                   global const Tap* y_taps, global const Tap* x_taps, constant Arguments* args) {
  constant Sizes* s = &args->sizes;
  long image = get_global_id(0);
  if (image >= args->items) return;
  const long channel = unravel(&image, (s->channels + WIDTH - 1) / WIDTH) * WIDTH;
  const long at = dst_at + image * s->pixel_stride + channel, count = s->channels - channel;
  x_taps += unravel(&image, s->columns) * s->taps_x;
  y_taps += unravel(&image, s->rows) * s->taps_y;
  const long start = image * s->image + channel, plane = image * s->channels + channel;
  const bool empty = y_taps->offset < 0 || x_taps->offset < 0;

  Floats results = MODE == MATCH || empty ? args->fill : MODE == SUM ? 0.0f : -INFINITY;
  VECTOR(int) best_index = y_taps->number + x_taps->number;
  for (int i = 0; i < s->taps_y && y_taps[i].offset >= 0; ++i) {
    Floats row_sum = 0.0f;
    for (int j = 0; j < s->taps_x && x_taps[j].offset >= 0; ++j) {
      const long offset = start + y_taps[i].offset + x_taps[j].offset;
      const int number = y_taps[i].number + x_taps[j].number;
      const Floats values = load_run(src, src_at + offset, 1, count) - (QUANTISED ? args->arithmetic.x_zero : 0.0f);
      if (MODE == SUM) row_sum += x_taps[j].weight * values;
      if (MODE == ARGMAX)
        best_index = !(values <= results) && results == results ? (VECTOR(int))number : best_index;
      if (MODE == MAX || MODE == ARGMAX) results = MAXIMUM_OF(results, values);
      if (MODE == MATCH) {
        int same[WIDTH];
        EACH(c, WIDTH)
          same[c] = -(c < count &&
                      indices[indices_at + offset + c] == (plane + c) * s->area + number);
        results = LOAD(same) ? values : results;
      }
    }
    if (MODE == SUM) results += y_taps[i].weight * row_sum;
  }

  if (MODE == ARGMAX) {
    int numbers[WIDTH];
    STORE(best_index, numbers);
    EACH(c, WIDTH)
      if (c < count) ((global long*)dst)[at + c] = empty ? -1 : (plane + c) * s->area + numbers[c];
    return;
  }
  if (MODE == SUM) {
    const float divisor = (float)y_taps->number * x_taps->number;
    if (divisor > 1 && !empty) results = QUANTISED ? divided(results, divisor, 1 / divisor) : results / divisor;
  }
  if (QUANTISED) results = rounded(results * args->arithmetic.x_factor, args->arithmetic.rounding);
  store_run(results, dst, at, count);
}
