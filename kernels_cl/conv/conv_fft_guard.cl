// This kernel applies the guard of opkernels/conv_fft/guard.py to the result of an FFT filter.
//
// Tiling: a work-item takes a strip of STRIP_ROWS by WIDTH outputs of one FFT tile. Down a segment,
// the strip's windows slide through registers, so that one load serves every row.
//
// Contract: `dst` holds the sums without their bias, and `surveys` is as conv_fft.cl left it. Each
// group has one input channel, and there is no activation.
#include "conv/repair.clh"

#from opkernels.conv_fft.guard import MEAN_NOISE, PEAK_NOISE, INPUT_NOISE, WORST_NOISE, MARGIN
#from opkernels.conv_fft.guard import EXACT_BELOW, PROBE_PACE, STRIP_ROWS
#from opkernels.conv_fft.opencl.launcher import Survey, GuardSizes

// A Strip locates the source pixel where its first window starts, and its filter's tables.
typedef struct {
  long plane;
  int top, left;
  global const float* weights;
  global const int* starts;
  bool interior;
} Strip;

// Sets `acc` to the sum of x * w, or of |x| * |w|, over one segment of each window of a strip.
// An `interior` strip reads no padding, and its vectors are contiguous.
INLINE void sum_segment_of(Floats acc[STRIP_ROWS], const Layer* layer, Strip strip, Segments segments,
                           int number, bool magnitudes, bool interior) {
  const Conv conv = layer->conv;
  const int row = strip.starts[2 * number], column = strip.starts[2 * number + 1];
  const int y = strip.top + row, x = strip.left + column;
  const Ints present = VECTOR(as_uint)(lane_numbers() + x) < (uint)conv.x.size;
  const long first = strip.plane + distance_of(layer->source, 0, 0, y, x);
  global const float* weights = strip.weights + ((long)row * conv.x.taps + column);
#define TERM(value) (magnitudes ? fabs(value) : (value))
#define INPUT(r)                                                                                   \
  TERM(interior ? inputs(layer, first + (r) * layer->source.row)                                   \
       : inside(conv.y, y + (r))                                                                   \
           ? gather(layer, first + (r) * layer->source.row, layer->source.column, present)         \
           : (Floats)0.0f)
  Floats window[STRIP_ROWS];
  EACH(i, STRIP_ROWS) acc[i] = 0.0f;
  EACH(i, STRIP_ROWS - 1) window[i + 1] = INPUT(i);
  for (int r = 0; r < min(segments.taps, conv.y.taps - row); ++r) {
    EACH(i, STRIP_ROWS - 1) window[i] = window[i + 1];
    window[STRIP_ROWS - 1] = INPUT(r + STRIP_ROWS - 1);
    const float weight = TERM(weights[(long)r * conv.x.taps]);
    EACH(i, STRIP_ROWS) acc[i] += window[i] * weight;
  }
}

INLINE void sum_segment(Floats acc[STRIP_ROWS], const Layer* layer, Strip strip, Segments segments,
                        int number, bool magnitudes) {
  if (strip.interior) sum_segment_of(acc, layer, strip, segments, number, magnitudes, true);
  else sum_segment_of(acc, layer, strip, segments, number, magnitudes, false);
}

// Returns whether an interior strip's windows hold only zeros, as in a black part of an image.
INLINE bool is_black(const Layer* layer, Strip strip) {
  for (int y = 0; y < layer->conv.y.taps + STRIP_ROWS - 1; ++y) {
    const long first = strip.plane + distance_of(layer->source, 0, 0, strip.top + y, strip.left);
    Floats sum = fabs(inputs(layer, first + (layer->conv.x.taps - 1) * layer->source.column));
    for (int x = 0; x < layer->conv.x.taps; x += WIDTH)
      sum += fabs(inputs(layer, first + x * layer->source.column));
    if (ANY(sum != 0.0f)) return false;
  }
  return true;
}

// Returns `count` outputs that lie `step` apart. The other lanes are infinite, and so pass unchecked.
INLINE Floats outputs(global const float* first, long step, int count) {
  if (count >= WIDTH && (WIDTH == 1 || step == 1)) return READ(float, first);
  float each[WIDTH];
  GPU_UNROLL(j, WIDTH) each[j] = j < count ? first[j * step] : INFINITY;
  return LOAD(each);
}

kernel void conv_fft_guard(OPERANDS, global const float* workspace, long workspace_at, CONSTANTS,
                           global const float* filters, global const int* starts, GuardSizes sizes) {
  const Layer layer = LAYER;
  const uint channels = conv.groups * conv.group_out, across = CEIL_DIV(sizes.x.step, WIDTH);
  const uint transform = get_group_id(0) / sizes.work_groups, tile = transform / channels,
             channel = transform % channels, group = channel / conv.group_out,
             number = get_group_id(0) % sizes.work_groups * get_local_size(0) + get_local_id(0);
  const int row = number / across * STRIP_ROWS, column = number % across * WIDTH;
  uint image = tile;
  int y, x;
  UNRAVEL(x, image, sizes.x.tiles), UNRAVEL(y, image, sizes.y.tiles);
  y = y * sizes.y.step + row, x = x * sizes.x.step + column;
  const int rows = min(sizes.y.step - row, conv.y.out - y),
            columns = min(sizes.x.step - column, conv.x.out - x);
  if (rows <= 0 || columns <= 0) return;

  global const Survey* surveys = (global const Survey*)(workspace + workspace_at);
  const int pieces = sizes.y.pieces * sizes.x.pieces;
  const long forward = pieces > 1 ? ((long)tile * conv.groups + group) * pieces : transform;
  float input_peak = 0;
  bool whole = filters[2 * channel + 1] != 0;
  for (int i = 0; i < pieces; ++i) {
    const Survey of_x = surveys[sizes.inputs_start + forward + i];
    input_peak = fmax(input_peak, of_x.peak), whole = whole && of_x.is_whole;
  }
  const Survey of_y = surveys[transform];
  const float of_inputs = INPUT_NOISE * filters[2 * channel] * input_peak,
              noise = MEAN_NOISE * of_y.mean + PEAK_NOISE * of_y.peak + of_inputs;
  float enough = MARGIN * noise;
  if (whole) enough = WORST_NOISE * of_y.peak + of_inputs < 0.5f ? 0 : fmax(enough, EXACT_BELOW + noise);

  const long first = offset_of(layer.result, image, channel, y, x);
  Floats sums[STRIP_ROWS], probed[STRIP_ROWS], acc[STRIP_ROWS];
  EACH(i, STRIP_ROWS) {
    sums[i] = outputs(layer.dst + first + i * layer.result.row, layer.result.column, i < rows ? columns : 0);
    if (whole) sums[i] = rint(sums[i]);
    probed[i] = 0.0f;
  }
  const int count = sizes.segments.number;
  const int top = y - conv.y.before, left = x - conv.x.before;
  const bool interior = top >= 0 && top <= conv.y.size - conv.y.taps - STRIP_ROWS + 1 && left >= 0 &&
                        left <= conv.x.size - conv.x.taps - WIDTH + 1 && (WIDTH == 1 || layer.source.column == 1);
  const Strip strip = {offset_of(layer.source, image, group, 0, 0), top, left,
                       weights + (long)channel * conv.y.taps * conv.x.taps, starts + 2L * channel * count, interior};
  bool recompute = !FINITE(noise);  // The transform overflowed.
  for (int done = 0; !recompute; ++done) {
    Floats least = INFINITY;
    EACH(i, STRIP_ROWS) least = fabs(sums[i]) < enough && probed[i] < least ? probed[i] : least;
    if (!ANY(least < enough)) break;
    recompute = done == count || ANY(least < enough * PROBE_PACE * done / count);
    if (recompute) break;
    sum_segment(acc, &layer, strip, sizes.segments, done, true);
    EACH(i, STRIP_ROWS) probed[i] += acc[i];
  }
  if (recompute) {
    // Kahan's compensation keeps the largest filters accurate. It would turn Inf into NaN.
    Floats lost[STRIP_ROWS];
    EACH(i, STRIP_ROWS) sums[i] = lost[i] = 0.0f;
    const bool black = !GPU && interior && FINITE(noise) && is_black(&layer, strip);
    for (int i = 0; i < count && !black; ++i) {
      sum_segment(acc, &layer, strip, sizes.segments, i, false);
      EACH(j, STRIP_ROWS) {
        const Floats addend = acc[j] - lost[j], before = sums[j];
        sums[j] += addend;
        lost[j] = FINITE(sums[j]) ? sums[j] - before - addend : (Floats)0.0f;
      }
    }
  }
  if (!recompute && !whole && bias[channel] == 0 && !layer.residual) return;
  EACH(i, STRIP_ROWS)
    if (i < rows)
      epilogue(&layer, sums[i] + bias[channel], 0.0f, first + i * layer.result.row, layer.result.column, columns);
}
