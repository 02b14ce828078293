// Direct convolution of any layer, with a vector's lanes along a row of the result.
//
// Tiling: a tile is ROWS rows of one vector, for OUTS output channels. On a GPU an item takes one
// tile, and its neighbours the next columns. On a CPU it takes whole rows.
//
// Contract: the host defines those. `weights` is (groups, panels, group_in, columns, rows, OUTS), and
// the constants have each group filled up to whole panels.
#include "conv.clh"

// If it is `interior`, no input is padding, and those of a vector are adjacent.
INLINE void add_products(const Layer* layer, bool interior, long corner, int y0, int x0,
                         global const float* weights, Totals totals[OUTS][ROWS]) {
  const Conv conv = layer->conv;
  const Images source = layer->source;
  const long down = conv.y.stride * source.row;
  Floats sums[OUTS][ROWS];
  EACH(o, OUTS) EACH(i, ROWS) sums[o][i] = 0.0f;
  int pending = 0;
  for (int c = 0; c < conv.group_in; ++c)
    for (int s = 0; s < conv.x.taps; ++s) {
      const int dx = s * conv.x.dilation;
      const Ints present = VECTOR(as_uint)(lane_numbers()) * conv.x.stride + (x0 + dx) < (uint)conv.x.size;
      long at = corner + place(source, 0, c, 0, dx);
      for (int r = 0; r < conv.y.taps; ++r, weights += OUTS, at += conv.y.dilation * source.row) {
        EACH(i, ROWS) {
          Floats values = 0.0f;
          if (interior) values = inputs(layer, at + i * down);
          else if (inside(conv.y, (uint)i * conv.y.stride + y0 + r * conv.y.dilation))
            values = gather(layer, at + i * down, conv.x.stride * source.column, present);
          EACH(o, OUTS) sums[o][i] += values * weights[o];
        }
        if (++pending % CHUNK == 0)
          EACH(o, OUTS) EACH(i, ROWS) totals[o][i] += AS_TOTALS(sums[o][i]), sums[o][i] = 0.0f;
      }
    }
  EACH(o, OUTS) EACH(i, ROWS) totals[o][i] += AS_TOTALS(sums[o][i]);
}

// Whether the windows of `count` outputs, of which the first starts at `start`, miss the padding.
INLINE bool within(Axis axis, int start, long count) {
  return start >= 0 && start + (count - 1) * axis.stride + (axis.taps - 1) * axis.dilation < axis.size;
}

INLINE void convolve(const Layer* layer, long image, int group, int panel, int top, int left) {
  const Conv conv = layer->conv;
  const int y0 = top * conv.y.stride - conv.y.before, x0 = left * conv.x.stride - conv.x.before;
  const long corner = place(layer->source, image, group * conv.group_in, y0, x0);
  const long constants = ((long)group * ((conv.group_out + OUTS - 1) / OUTS) + panel) * OUTS;
  global const float* weights = layer->weights + constants * conv.group_in * conv.y.taps * conv.x.taps;
  Totals totals[OUTS][ROWS];
  EACH(o, OUTS) EACH(i, ROWS) totals[o][i] = layer->bias[constants + o];
  if (!GPU && conv.x.stride * layer->source.column == 1 && within(conv.y, y0, ROWS) && within(conv.x, x0, WIDTH))
    add_products(layer, true, corner, y0, x0, weights, totals);
  else
    add_products(layer, false, corner, y0, x0, weights, totals);

  const long first = place(layer->result, image, group * conv.group_out + panel * OUTS, top, left);
  LINES(o, OUTS) LINES(i, ROWS) if (panel * OUTS + o < conv.group_out && top + i < conv.y.out)
    finish(layer, totals[o][i], layer->factor[constants + o], first + place(layer->result, 0, o, i, 0),
           layer->result.column, conv.x.out - left);
}

kernel void conv_direct(OPERANDS, CONSTANTS) {
  const Layer layer = LAYER;
  uint image = get_global_id(0), column, row, panel, group;
  if (GPU) TAKE(column, image, conv.x.out);
  TAKE(row, image, (conv.y.out + ROWS - 1u) / ROWS), TAKE(panel, image, (conv.group_out + OUTS - 1u) / OUTS);
  TAKE(group, image, conv.groups);
  if (image >= conv.batch) return;
#if GPU
  convolve(&layer, image, group, panel, row * ROWS, column);
#else
  for (long left = 0; left < conv.x.out; left += WIDTH) convolve(&layer, image, group, panel, row * ROWS, left);
#endif
}
