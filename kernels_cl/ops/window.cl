// Windows of taps from two tables: see opkernels/_kernels/window/problem.py for the modes.
//
// Tiling: an item takes up to WIDTH channels of one pixel through its window.
//
// Contract: reads only the taps, and writes every pixel of `dst`.
#include "common/elements.clh"

#from opkernels._kernels.window.problem import MODES, Tap
#from opkernels._kernels.window.accelerators import Arguments

kernel void window(RESULT(dst), INPUT(src), global const long* indices, long indices_at,
                   global const Tap* down, global const Tap* across, global const float* bias,
                   global const float* slopes, constant Arguments* args) {
  constant Sizes* s = &args->sizes;
  long image = get_global_id(0);
  if (image >= args->items) return;
  const long channel = take(&image, (s->channels + WIDTH - 1) / WIDTH) * WIDTH;
  const long at = dst_at + image * s->pixel_stride + channel, count = s->channels - channel;
  across += take(&image, s->columns) * s->taps_x;
  down += take(&image, s->rows) * s->taps_y;
  const long start = image * s->image + channel, plane = image * s->channels + channel;
  const bool empty = down->offset < 0 || across->offset < 0;

  Floats results = MODE == MATCH || empty ? args->fill : MODE == SUM ? 0.0f : -INFINITY;
  VECTOR(int) found = down->number + across->number;
  for (int i = 0; i < s->taps_y && down[i].offset >= 0; ++i) {
    Floats line = 0.0f;
    for (int j = 0; j < s->taps_x && across[j].offset >= 0; ++j) {
      const long offset = start + down[i].offset + across[j].offset;
      const int number = down[i].number + across[j].number;
      const Floats values = load_run(src, src_at + offset, 1, count);
      if (MODE == SUM) line += across[j].weight * values;
      if (MODE == ARGMAX)
        found = !(values <= results) && results == results ? (VECTOR(int))number : found;
      if (MODE == MAX || MODE == ARGMAX) results = MAXIMUM_OF(results, values);
      if (MODE == MATCH) {
        int same[WIDTH];
        EACH(c, WIDTH)
          same[c] = -(c < count && indices[indices_at + offset + c] == (plane + c) * s->area + number);
        results = LOAD(same) ? values : results;
      }
    }
    if (MODE == SUM) results += down[i].weight * line;
  }

  if (MODE == ARGMAX) {
    int numbers[WIDTH];
    STORE(found, numbers);
    EACH(c, WIDTH)
      if (c < count) ((global long*)dst)[at + c] = empty ? -1 : (plane + c) * s->area + numbers[c];
    return;
  }
  if (MODE == SUM) {
    const float divisor = (float)down->number * across->number;
    if (divisor > 1 && !empty) results /= divisor;
    const long first = s->period > 1 ? image % s->period : channel;
    results = apply_activation(0, results + LOAD(bias + first), LOAD(slopes + first));
  }
  store_run(results, dst, at, count);
}
