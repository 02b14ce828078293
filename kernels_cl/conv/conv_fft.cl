// This kernel does the transforms of overlap-save convolution. FORWARD turns input tiles into
// spectra, and INVERSE turns spectra into outputs. With both set, it also multiplies by the
// filter's spectrum between the two, so that one launch does the whole convolution.
//
// Tiling: a work-group transforms one tile, for one term or one output channel. A term is an input
// channel paired with one piece of the filter. A launch covers a batch of tiles. For CPU drivers a
// work-group is one work-item, vectorised along the tile's rows.
//
// An outlier (an input that is not ORDINARY) would corrupt its whole tile, if only by rounding
// errors. So the forward transform zeroes the outliers and records their bounding box, and the
// inverse adds their products to the outputs by direct convolution.
//
// Contract: the host defines FORWARD and INVERSE. `spectra` has a spectrum for each (tile, group,
// term or output channel). With both flags set, there must be only one term, and `spectra` holds
// the filters. `boxes` has a box for each (tile, group, term). A tile's width is a multiple of
// WIDTH. The layer must have no stride or dilation. With GUARDED, the kernel writes bare sums, and
// surveys each tile for conv_fft_guard.cl.
#include "conv/fft.clh"
#include "conv/repair.clh"

#from opkernels.conv_fft.opencl.launcher import Survey, Tiles as Tiling

// A work-item takes 8 vectors or cells at a time, and this gives the index of number j. On a CPU
// the 8 are adjacent. On a GPU they are strided, so that neighbouring work-items' loads coalesce.
#define SPREAD(start, j, starts) (GPU ? (start) + (j) * (starts) : (start) * 8 + (j))

#if FORWARD && INVERSE
#define WORKSPACE
#define FILTERS global const Cell *spectra,
#else
#define WORKSPACE global Cell *spectra, long spectra_at, global Box *boxes, long boxes_at,
#define FILTERS
#endif

#if GUARDED
#define SURVEYS global float *surveys, long surveys_at,
#else
#define SURVEYS
#endif

// Surveys a tile. `shared` is scratch memory. The work-items combine their parts as integers, since
// the order of atomics varies. The bits of floats that are not negative sort as integers do.
INLINE void survey(global Survey* result, local const Cell* tile, uint cells, bool of_inputs,
                   local int shared[3]) {
  GROUP_FOR(i, 3) shared[i] = 0;
  SYNC();
  Floats totals = 0.0f;
  Ints peaks = 0, fractions = 0;
  GROUP_FOR(i, cells) {
    const Floats re = fabs(tile[i].re), im = fabs(tile[i].im);
    peaks = max(peaks, max(VECTOR(as_int)(re), VECTOR(as_int)(im)));
    // Adding 2^23 rounds a smaller number to a whole one, and is quicker than `rint`.
#define HAS_FRACTION(x) ((x < 0x1p23f) & (x + 0x1p23f - 0x1p23f != x))
    if (of_inputs) fractions |= HAS_FRACTION(re) | HAS_FRACTION(im);
    else totals += re + im;
  }
  float each_total[WIDTH], total = 0;
  int each_peak[WIDTH], own_peak = 0;
  STORE(totals, each_total), STORE(peaks, each_peak);
  EACH(j, WIDTH) total += each_total[j], own_peak = max(own_peak, each_peak[j]);
  atomic_max(shared, own_peak);
  if (ANY(fractions)) atomic_max(shared + 1, 1);
  SYNC();
  const float peak = as_float(shared[0]), PARTS = 256;
  atomic_add(shared + 2, convert_int_sat_rtp(total / peak * PARTS));
  SYNC();
  GROUP_FOR(i, 1) {
    const Survey all = {shared[2] / (PARTS * 2 * cells * WIDTH) * peak, peak, !shared[1]};
    *result = all;
  }
  SYNC();
}

INLINE void grow_box(local int* box, Box by) {
  atomic_min(box, by.x), atomic_min(box + 1, by.y), atomic_max(box + 2, by.z),
      atomic_max(box + 3, by.w);
}

kernel void conv_fft(WORKSPACE SURVEYS OPERANDS, uint first, CONSTANTS,
                     FILTERS global const float* roots, Tiling tiling, local Cell* tile) {
  local int outliers[4];
#if GUARDED
  local int scratch[3];
#define OWN_SURVEY ((global Survey*)(surveys + surveys_at) + ((long)first * channels + spectrum))
#endif
  const Layer layer = LAYER;
  const uint cells = 1 << tiling.cell_bits, pieces = tiling.y.pieces * tiling.x.pieces;
  const uint terms = conv.group_in * pieces,
             channels = conv.groups * (INVERSE ? conv.group_out : terms);
  const uint spectrum = get_group_id(0), channel = spectrum % channels;
  uint image = first + spectrum / channels;
  int top, left;
  UNRAVEL(left, image, tiling.x.tiles), UNRAVEL(top, image, tiling.y.tiles);
  top *= tiling.y.step, left *= tiling.x.step;
  // These macros take the number of a vector of pixels, in row-major order. The cells' real parts
  // hold the tile's upper half, and their imaginary parts hold its lower half.
#define ROW(number) ((number) * WIDTH >> tiling.column_bits)
#define COLUMN(number) ((number) * WIDTH & ((1 << tiling.column_bits) - 1))
#define PIXELS(number)                                                                             \
  ((local Floats*)(tile + SLOT((number) & (cells - 1))))[(number) >> tiling.cell_bits]
  GROUP_FOR(i, 4) outliers[i] = i < 2 ? INT_MAX : INT_MIN;
  SYNC();

#if FORWARD
  const int y0 = top - conv.y.before + channel % pieces / tiling.x.pieces * tiling.y.piece,
            x0 = left - conv.x.before + channel % tiling.x.pieces * tiling.x.piece;
  const int input_channel = INVERSE ? channel / conv.group_out : channel / pieces;
  const long plane = offset_of(layer.source, image, input_channel, 0, 0);
  Floats squares = 0.0f;
  GROUP_FOR(start, cells / 4) {
    Floats values[8];  // The array lets a GPU keep 8 loads in flight.
    GPU_UNROLL(j, 8) {
      const uint i = SPREAD(start, j, cells / 4);
      const int y = y0 + ROW(i), x = x0 + COLUMN(i);
      const Ints present =
          VECTOR(as_uint)(lane_numbers() + x) < (inside(conv.y, y) ? (uint)conv.x.size : 0u);
      values[j] = 0.0f;
      if (VOLUME || BORDERED) values[j] = folded_inputs(&layer, image, input_channel, y, x, false, WIDTH);
      else if (GPU || (inside(conv.y, y) && x > -WIDTH && x < conv.x.size))
        values[j] = gather(&layer, plane + distance_of(layer.source, 0, 0, y, x),
                           layer.source.column, present);
    }
    EACH(j, 8) PIXELS(SPREAD(start, j, cells / 4)) = values[j], squares += values[j] * values[j];
  }
  if (ANY(!FINITE(squares))) {
    Box box = (Box)(INT_MAX, INT_MAX, INT_MIN, INT_MIN);
    GROUP_FOR(i, 2 * cells) {
      const Floats values = PIXELS(i);
      const int2 at = (int2)(x0 + COLUMN(i), y0 + ROW(i));
      if (ANY(!ORDINARY(values))) box = (Box)(min(box.lo, at), max(box.hi, at + (int2)(WIDTH, 1)));
      PIXELS(i) = ORDINARY(values) ? values : (Floats)0.0f;
    }
    grow_box(outliers, box);
  }
  SYNC();
#if GUARDED
  survey(OWN_SURVEY + tiling.inputs_start, tile, cells, true, scratch);
#endif
  fft(tile, tiling.cell_bits, roots, false);
#endif

#if FORWARD && INVERSE
  GROUP_FOR(start, cells / 8)
    EACH(j, 8) {
      const uint i = SPREAD(start, j, cells / 8);
      tile[SLOT(i)] = times(tile[SLOT(i)], spectra[cell_index(i, channel, channels)]);
    }
#else
  spectra += spectra_at / (2 * WIDTH), boxes += boxes_at / 4;
#if FORWARD
  GROUP_FOR(i, cells) spectra[cell_index(i, spectrum, get_num_groups(0))] = tile[SLOT(i)];
  GROUP_FOR(i, 1) boxes[spectrum] = vload4(0, outliers);
#else
  GROUP_FOR(start, cells / 8)
    EACH(j, 8) {
      const uint i = SPREAD(start, j, cells / 8);
      tile[SLOT(i)] = spectra[cell_index(i, spectrum, get_num_groups(0))];
    }
  GROUP_FOR(term, terms) {
    const Box box = boxes[(long)(spectrum / conv.group_out) * terms + term];
    if (box.x < box.z) grow_box(outliers, box);
  }
#endif
#endif

#if INVERSE
  SYNC();
  fft(tile, tiling.cell_bits, roots, true);
#if GUARDED
  survey(OWN_SURVEY, tile, cells, false, scratch);
#endif
  const Box box = vload4(0, outliers);
  const int rows = min(tiling.y.step, conv.y.out - top),
            columns = min(tiling.x.step, conv.x.out - left);
  const float offset = GUARDED ? 0 : bias[channel], slope = factor[channel];
  const long corner = offset_of(layer.result, image, channel, top, left);
  GROUP_FOR(i, (rows << tiling.column_bits) / WIDTH) {
    const int y = ROW(i), x = COLUMN(i);
    if (x >= columns) continue;
    Floats outputs = PIXELS(i);
    if (tiling.direct || box.x < box.z || ANY(!FINITE(outputs))) {
      float each[WIDTH];
      STORE(outputs, each);
      ROLLED for (int j = 0; j < min(columns - x, WIDTH); ++j) {
        const bool recompute = tiling.direct || !FINITE(each[j]);
        each[j] = (recompute ? 0.0f : each[j]) +
                  sum_directly(&layer, image, channel, top + y, left + x + j,
                               recompute ? EVERYWHERE : box, recompute);
      }
      outputs = LOAD(each);
    }
    epilogue(&layer, outputs + offset, slope, corner + distance_of(layer.result, 0, 0, y, x),
             layer.result.column, columns - x);
  }
#endif
}
