// Overlap-save convolution: tiles into spectra (FORWARD), spectra into results (INVERSE), or with
// both, a tile straight through its filter.
//
// Tiling: a work-group transforms one tile, for one term or one output channel. A term is an input
// channel under one piece of the kernel. A launch does a batch of the tiles. For CPU drivers a
// group is one item, with vectors along the tile's rows.
//
// An input that is not ORDINARY would spoil the tile, be it only with its rounding errors. It is
// left out, a box is drawn round all such, and their products are added to the outputs one by one.
//
// Contract: the host defines FORWARD and INVERSE. `spectra` has one for each (tile, group, term or
// output); with both flags it is the filters, there being one term. `boxes` has one for each (tile,
// group, term). A tile's rows are whole vectors. No stride or dilation.
#include "conv/fft.clh"
#include "conv/repair.clh"

#from opkernels.conv_fft.opencl.launcher import Tiles as Tiling

// An item takes 8 numbers or cells at a time. A CPU's are adjacent, and a GPU's neighbour takes the
// next.
#define SPREAD(start, j, starts) (GPU ? (start) + (j) * (starts) : (start) * 8 + (j))

#if FORWARD && INVERSE
#define STAGES
#define FILTERS global const Cell *spectra,
#else
#define STAGES global Cell *spectra, long spectra_at, global Box *boxes, long boxes_at,
#define FILTERS
#endif

INLINE void enclose(local int* box, Box by) {
  atomic_min(box, by.x), atomic_min(box + 1, by.y), atomic_max(box + 2, by.z),
      atomic_max(box + 3, by.w);
}

kernel void conv_fft(STAGES OPERANDS, uint first, CONSTANTS, FILTERS global const float* roots,
                     Tiling tiling, local Cell* tile) {
  local int outliers[4];
  const Layer layer = LAYER;
  const uint cells = 1 << tiling.cell_bits, pieces = tiling.y.pieces * tiling.x.pieces;
  const uint terms = conv.group_in * pieces,
             lanes = conv.groups * (INVERSE ? conv.group_out : terms);
  const uint own = get_group_id(0), lane = own % lanes;
  uint image = first + own / lanes;
  int top, left;
  TAKE(left, image, tiling.x.tiles), TAKE(top, image, tiling.y.tiles);
  top *= tiling.y.step, left *= tiling.x.step;
  // The real parts are the tile's upper half, and the imaginary its lower.
#define ROW(number) ((number) * WIDTH >> tiling.column_bits)
#define COLUMN(number) ((number) * WIDTH & ((1 << tiling.column_bits) - 1))
#define NUMBER(number)                                                                             \
  ((local Floats*)(tile + SLOT((number) & (cells - 1))))[(number) >> tiling.cell_bits]
  SHARED(i, 4) outliers[i] = i < 2 ? INT_MAX : INT_MIN;
  SYNC();

#if FORWARD
  const int y0 = top - conv.y.before + lane % pieces / tiling.x.pieces * tiling.y.piece,
            x0 = left - conv.x.before + lane % tiling.x.pieces * tiling.x.piece;
  const long plane =
      place(layer.source, image, INVERSE ? lane / conv.group_out : lane / pieces, 0, 0);
  Floats squares = 0.0f;
  SHARED(start, cells / 4) {
    Floats values[8];  // so that a GPU has as many loads under way
    LINES(j, 8) {
      const uint i = SPREAD(start, j, cells / 4);
      const int y = y0 + ROW(i), x = x0 + COLUMN(i);
      const Ints present =
          VECTOR(as_uint)(lane_numbers() + x) < (inside(conv.y, y) ? (uint)conv.x.size : 0u);
      values[j] = 0.0f;
      if (GPU || (inside(conv.y, y) && x > -WIDTH && x < conv.x.size))
        values[j] =
            gather(&layer, plane + place(layer.source, 0, 0, y, x), layer.source.column, present);
    }
    EACH(j, 8) NUMBER(SPREAD(start, j, cells / 4)) = values[j], squares += values[j] * values[j];
  }
  if (ANY(!FINITE(squares))) {
    Box box = (Box)(INT_MAX, INT_MAX, INT_MIN, INT_MIN);
    SHARED(i, 2 * cells) {
      const Floats values = NUMBER(i);
      const int2 at = (int2)(x0 + COLUMN(i), y0 + ROW(i));
      if (ANY(!ORDINARY(values))) box = (Box)(min(box.lo, at), max(box.hi, at + (int2)(WIDTH, 1)));
      NUMBER(i) = ORDINARY(values) ? values : (Floats)0.0f;
    }
    enclose(outliers, box);
  }
  SYNC();
  fft(tile, tiling.cell_bits, roots, false);
#endif

#if FORWARD && INVERSE
  SHARED(start, cells / 8)
    EACH(j, 8) {
      const uint i = SPREAD(start, j, cells / 8);
      tile[SLOT(i)] = times(tile[SLOT(i)], spectra[spectral(i, lane, lanes)]);
    }
#else
  spectra += spectra_at / (2 * WIDTH), boxes += boxes_at / 4;
#if FORWARD
  SHARED(i, cells) spectra[spectral(i, own, get_num_groups(0))] = tile[SLOT(i)];
  SHARED(i, 1) boxes[own] = vload4(0, outliers);
#else
  SHARED(start, cells / 8)
    EACH(j, 8) {
      const uint i = SPREAD(start, j, cells / 8);
      tile[SLOT(i)] = spectra[spectral(i, own, get_num_groups(0))];
    }
  SHARED(term, terms) {
    const Box box = boxes[(long)(own / conv.group_out) * terms + term];
    if (box.x < box.z) enclose(outliers, box);
  }
#endif
#endif

#if INVERSE
  SYNC();
  fft(tile, tiling.cell_bits, roots, true);
  const Box box = vload4(0, outliers);
  const int rows = min(tiling.y.step, conv.y.out - top),
            columns = min(tiling.x.step, conv.x.out - left);
  const float offset = bias[lane], slope = factor[lane];
  const long corner = place(layer.result, image, lane, top, left);
  SHARED(i, (rows << tiling.column_bits) / WIDTH) {
    const int y = ROW(i), x = COLUMN(i);
    if (x >= columns) continue;
    Floats sums = NUMBER(i);
    if (tiling.direct || box.x < box.z || ANY(!FINITE(sums))) {
      float each[WIDTH];
      STORE(sums, each);
      ROLLED for (int j = 0; j < min(columns - x, WIDTH); ++j) {
        const bool anew = tiling.direct || !FINITE(each[j]);
        each[j] = (anew ? 0.0f : each[j]) + sum_directly(&layer, image, lane, top + y, left + x + j,
                                                         anew ? EVERYWHERE : box, anew);
      }
      sums = LOAD(each);
    }
    finish(&layer, sums + offset, slope, corner + place(layer.result, 0, 0, y, x),
           layer.result.column, columns - x);
  }
#endif
}
