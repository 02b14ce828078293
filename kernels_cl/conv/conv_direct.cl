// Direct convolution of any layer, with a vector's lanes along a row of the result.
//
// Tiling: a tile is ROWS rows of one vector, for OUTS output channels. On a GPU an item takes one
// tile, and its neighbours the next columns. On a CPU it takes whole rows.
// Where the window's TAPS and STRIDE are known, each input is loaded once for all the rows that
// need it.
//
// Contract: the host defines those, with TAPS 0 for any window. With TAPS, each channel is a plane
// and a group of its own. `weights` is (groups, panels, group_in, columns, rows, OUTS), and the
// constants have each group filled up to whole panels.
#include "conv/conv.clh"

#if TAPS
#define WINDOW(i, count) LINES(i, TAPS)
#else
#define WINDOW(i, count) for (int i = 0; i < (count); ++i)
#endif

// How a tile's vectors are read. All but the last way need every read to be within the array.
enum { NO_PADDING, ADJACENT, EVERY_OTHER, ANYHOW };

INLINE Floats read(const Layer* layer, int way, long at, Ints present) {
#if WIDTH > 1
  if (way == NO_PADDING) return inputs(layer, at);
  if (way == ADJACENT) return present ? inputs(layer, at) : (Floats)0.0f;
  if (way == EVERY_OTHER)
    return present ? (Floats)(inputs(layer, at).even, inputs(layer, at + WIDTH).even)
                   : (Floats)0.0f;
#endif
  return gather(layer, at, layer->conv.x.stride * layer->source.column, present);
}

INLINE void add_products(const Layer* layer, int way, long corner, int y0, int x0,
                         global const float* weights, Totals totals[OUTS][ROWS]) {
  const Conv conv = layer->conv;
  const Images source = layer->source;
  Floats sums[OUTS][ROWS];
  EACH(o, OUTS)
    EACH(i, ROWS) sums[o][i] = 0.0f;
#if !TAPS
  uint pending = 0;
#endif
#define SETTLE()                                                                                   \
  EACH(o, OUTS)                                                                                    \
    EACH(i, ROWS) totals[o][i] += AS_TOTALS(sums[o][i]), sums[o][i] = 0.0f
  for (int c = 0; c < conv.group_in; ++c)
    WINDOW(s, conv.x.taps) {
      const int dx = s * conv.x.dilation;
      const Ints present =
          VECTOR(as_uint)(lane_numbers()) * conv.x.stride + (x0 + dx) < (uint)conv.x.size;
      long at = corner + place(source, 0, c, 0, dx);
#if TAPS
      EACH(y, (ROWS - 1) * STRIDE + TAPS) {
        Floats values = 0.0f;
        if (way == NO_PADDING || inside(conv.y, (uint)y0 + y))
          values = read(layer, way, at + y * source.row, present);
        EACH(i, ROWS)
          EACH(o, OUTS)
            if (y >= i * STRIDE && y < i * STRIDE + TAPS)
              sums[o][i] += values * weights[(y - i * STRIDE) * OUTS + o];
      }
      weights += TAPS * OUTS;
#else
      for (int r = 0; r < conv.y.taps; ++r, weights += OUTS, at += conv.y.dilation * source.row) {
        EACH(i, ROWS) {
          Floats values = 0.0f;
          if (way == NO_PADDING ||
              (ulong)((long)i * conv.y.stride + (y0 + r * conv.y.dilation)) < conv.y.size)
            values = read(layer, way, at + i * (conv.y.stride * source.row), present);
          EACH(o, OUTS) sums[o][i] += values * weights[o];
        }
        if (++pending % CHUNK == 0) SETTLE();
      }
#endif
    }
  SETTLE();
}

// From the first input of `count` outputs to their last.
INLINE long span(Axis axis, long count) {
  return (count - 1) * axis.stride + (axis.taps - 1) * axis.dilation;
}

INLINE void convolve(const Layer* layer, long image, int group, int panel, int top, int left) {
  const Conv conv = layer->conv;
  const int y0 = top * conv.y.stride - conv.y.before, x0 = left * conv.x.stride - conv.x.before;
  const long corner = place(layer->source, image, group * conv.group_in, y0, x0);
  const long constants = ((long)group * ((conv.group_out + OUTS - 1) / OUTS) + panel) * OUTS;
  global const float* weights =
      layer->weights + constants * conv.group_in * conv.y.taps * conv.x.taps;
  Totals totals[OUTS][ROWS];
  EACH(o, OUTS)
    EACH(i, ROWS) totals[o][i] = layer->bias[constants + o];
  // Rows outside the image are not read at all.
  const long step = conv.x.stride * layer->source.column, bottom = y0 + span(conv.y, ROWS);
  const long least = corner + max(-y0, 0) * layer->source.row,
             most = corner + place(layer->source, 0, conv.group_in - 1,
                                   min(bottom, conv.y.size - 1L) - y0, span(conv.x, WIDTH + 1));
#define ADD_PRODUCTS(way) add_products(layer, way, corner, y0, x0, weights, totals)
  if (GPU || step > 2 || least < 0 || most >= layer->source.size) ADD_PRODUCTS(ANYHOW);
  else if (STRIDE == 2 || step == 2) ADD_PRODUCTS(EVERY_OTHER);
  else if (y0 < 0 || x0 < 0 || bottom >= conv.y.size || x0 + span(conv.x, WIDTH) >= conv.x.size)
    ADD_PRODUCTS(ADJACENT);
  else ADD_PRODUCTS(NO_PADDING);

  const long first = place(layer->result, image, group * conv.group_out + panel * OUTS, top, left);
  LINES(o, OUTS)
    LINES(i, ROWS)
      if (panel * OUTS + o < conv.group_out && i < conv.y.out - top)
        finish(layer, totals[o][i], layer->factor[constants + o],
               first + place(layer->result, 0, o, i, 0), layer->result.column, conv.x.out - left);
}

kernel void conv_direct(OPERANDS, CONSTANTS) {
#if TAPS
  conv.y.taps = conv.x.taps = TAPS, conv.y.stride = conv.x.stride = STRIDE;
  conv.y.dilation = conv.x.dilation = conv.group_in = conv.group_out = 1;
  conv.channels_last = false;
#endif
  const Layer layer = LAYER;
  uint image = get_global_id(0), row, panel, group;
#if GPU
  uint column;
  TAKE(column, image, conv.x.out);
#endif
  TAKE(row, image, PARTS(conv.y.out, ROWS)), TAKE(panel, image, PARTS(conv.group_out, OUTS));
  TAKE(group, image, conv.groups);
  if (image >= conv.batch) return;
#if GPU
  convolve(&layer, image, group, panel, row * ROWS, column);
#else
  for (long left = 0; left < conv.x.out; left += WIDTH)
    convolve(&layer, image, group, panel, row * ROWS, left);
#endif
}
