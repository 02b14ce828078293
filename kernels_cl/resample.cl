// Resampling: read, convert colour, filter, normalise and write, in one pass.
//
// Tiling: a work-item computes OUTPUTS channels of one result pixel, and works out its weights as
// it goes.
//
// Contract: the host defines what opkernels/resample/device_code.py lists. Views are described in
// opkernels/resample/view.py. With `views`, every result comes from frame 0.
#define WIDTH 1
#include "image.clh"

enum { NEAREST, LINEAR, CUBIC, AREA };
#define ONE (1L << FRACTION)

typedef struct { long origin, step, radius, first, last, begin, end; } View;
typedef struct {
  View view[2];
  int images, height, width, depth;
  float gains[4], offsets[4], fills[4];
} Settings;

// The pixels from `low` to `high` along one axis: none if the output is filled.
typedef struct { int low, high, whole; float fraction, reach; } Taps;

INLINE Taps find_taps(View view, int i) {
  Taps taps = {0, -1};
  if (i < view.begin || i >= view.end) return taps;
  long centre = view.origin + (i - view.begin) * view.step;
  taps.low = taps.high = (centre + ONE / 2) >> FRACTION;
  if (METHOD != NEAREST) {
    centre = (centre + (1 << (GRAIN - 1))) & -(1L << GRAIN);
    taps.low = ((centre - view.radius) >> FRACTION) + 1;
    taps.high = (centre + view.radius - 1) >> FRACTION;
  }
  taps.low = clamp(taps.low, (int)view.first, (int)view.last);
  taps.high = clamp(taps.high, (int)view.first, (int)view.last);
  taps.whole = centre >> FRACTION;
  taps.fraction = (int)((centre & (ONE - 1)) >> GRAIN) * (1.0f / (ONE >> GRAIN));
  taps.reach = view.radius * (1.0f / ONE);
  return taps;
}

INLINE float filter(Taps taps, int j) {
  const float distance = fabs(j - taps.whole - taps.fraction), x = distance * (2 / taps.reach);
  if (METHOD == LINEAR) return (taps.reach - distance) * (1 / taps.reach);
  if (METHOD == AREA) return min(taps.reach - distance, min(2 * taps.reach - 1, 1.0f));
  if (x >= 2) return 0;
  return (x - 1) * (x < 1 ? ((SHARPNESS + 2) * x - 1) * x - 1 : SHARPNESS * (x - 2) * (x - 2));
}

// Not yet normalised. With REPLICATES, an edge pixel also has the two taps that may lie past it.
INLINE float weigh(Taps taps, int j) {
  if (METHOD == NEAREST || taps.low == taps.high) return 1;
  const int outward = !REPLICATES ? 0 : j == taps.low ? -1 : j == taps.high;
  return filter(taps, j) + (outward ? filter(taps, j + outward) + filter(taps, j + 2 * outward) : 0);
}

kernel void resample(global RESULT* dst, long dst_at, global const long* views, long views_at,
                     FRAME(src), Pitches src_pitches, Settings s) {
  const uint slices = (s.depth + OUTPUTS - 1) / OUTPUTS;
  const ulong pixel = slices == 1 ? get_global_id(0) : get_global_id(0) / slices, line = pixel / s.width;
  const long image = line / s.height;
  const int y = line - image * s.height, x = pixel - line * s.width;
  const int skip = (get_global_id(0) - pixel * slices) * OUTPUTS;
  if (image >= s.images) return;

  global const View* own = (global const View*)(views + views_at) + 2 * image;
  const Taps rows = find_taps(views ? own[0] : s.view[0], y), columns = find_taps(views ? own[1] : s.view[1], x);
  const long n = views ? 0 : image;
  float totals[OUTPUTS] = {0}, down_weight = 0, across_weight = 0;
  for (int j = rows.low; j <= rows.high; ++j) {
    global const Sample* planes[3] = {ROW(src, 0, n, j), ROW(src, 1, n, j / 2), ROW(src, 2, n, j / 2)};
    float sums[OUTPUTS] = {0};
    across_weight = 0;
    for (int i = columns.low; i <= columns.high; ++i) {
      Numbers inputs[SRC_CHANNELS];
      EACH(c, SRC_CHANNELS) {
        const long at = place(SRC_LAYOUT, slices * SRC_CHANNELS, SRC_LUMA_AT, i, c) + skip;
        inputs[c] = WITHOUT_UNUSED_BITS(planes[SRC_LAYOUT >= SEMIPLANAR ? c : 0][at]);
      }
      const float weight = weigh(columns, i);
      across_weight += weight;
      EACH(c, OUTPUTS) sums[c] += weight * apply(c, inputs, 0);
    }
    const float weight = weigh(rows, j);
    down_weight += weight;
    EACH(c, OUTPUTS) totals[c] += weight * sums[c];
  }

  const bool filled = rows.low > rows.high || columns.low > columns.high;
  const float norm = METHOD == NEAREST ? 1 : 1 / (down_weight * across_weight);
  const long plane = (long)s.height * s.width;
  EACH(c, OUTPUTS) {
    float value = totals[c] * norm;
    if (!FLOATS) value = clamp(value, 0.0f, (float)(Sample)-1);
    value = (filled ? s.fills[c] : value) * s.gains[c] + s.offsets[c];
    const long at = dst_at + (CHANNELS_FIRST ? (image * (OUTPUTS - 1) + c) * plane + pixel
                                             : pixel * slices * OUTPUTS + skip + c);
#if RESULT_BYTES == 1
    dst[at] = value > 0 ? rint(min(value, 255.0f)) : 0;
#elif RESULT_BYTES == 2
    vstore_half(value, at, dst);
#else
    dst[at] = value;
#endif
  }
}
