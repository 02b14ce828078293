// This kernel resamples in one pass: it reads, converts colour, filters, normalises and writes.
//
// Tiling: a work-item computes OUTPUTS channels of one result pixel, and computes the filter
// weights on the fly.
//
// Contract: see resample.clh.
#define WIDTH 1
#include "image/resample.clh"

#define VARIABLE(name) name
#define FETCH(plane, offset, y, start) ROW(src, plane, n, y)[(long)(start) * slices + (skip + offset)]

kernel void resample(global Result* dst, long dst_at, global const long* views, long views_at,
                     FRAME(Sample, src), Pitches src_pitches, Settings s) {
  const uint slices = (s.depth + OUTPUTS - 1) / OUTPUTS;
  const ulong pixel = slices == 1 ? get_global_id(0) : get_global_id(0) / slices, line = pixel / s.width;
  const long image = line / s.height;
  const int y = line - image * s.height, x = pixel - line * s.width;
  const int skip = (get_global_id(0) - pixel * slices) * OUTPUTS;
  if (image >= s.images) return;

  global const View* own = (global const View*)(views + views_at) + 2 * image;
  const Taps rows = find_taps(views ? own[0] : s.view[0], y), columns = find_taps(views ? own[1] : s.view[1], x);
  const long n = views ? 0 : image;
  float acc[OUTPUTS] = {0}, down_weight = 0, across_weight = 0;
  for (int j = rows.low; j <= rows.high; ++j) {
    float row_acc[OUTPUTS] = {0};
    across_weight = 0;
    for (int i = columns.low; i <= columns.high; ++i) {
      Numbers colour[OUTPUTS];
      {
        const int y = j, x = i, height = s.source_height, width = s.source_width;
        PIXEL
      }
      const float weight = weigh(columns, i);
      across_weight += weight;
      EACH(c, OUTPUTS) row_acc[c] += weight * colour[c];
    }
    const float weight = weigh(rows, j);
    down_weight += weight;
    EACH(c, OUTPUTS) acc[c] += weight * row_acc[c];
  }

  const bool filled = rows.low > rows.high || columns.low > columns.high;
  const float norm = METHOD == NEAREST ? 1 : 1 / (down_weight * across_weight);
  const long plane = (long)s.height * s.width;
  const long row = s.flip_y ? s.height - 1 - y : y, column = s.flip_x ? s.width - 1 - x : x;
  const long position = image * plane + (TRANSPOSED ? column * s.height + row : row * s.width + column);
  EACH(c, OUTPUTS) {
    float value = acc[c] * norm;
    if (!FLOATS) value = clamp(value, 0.0f, (float)(Sample)-1);
    value = (filled ? s.fills[c] : value) * s.gains[c] + s.offsets[c];
    const long at = dst_at + (CHANNELS_FIRST ? (image * (OUTPUTS - 1) + c) * plane + position
                                             : position * slices * OUTPUTS + skip + c);
    put_one(dst + at, value);
  }
}
