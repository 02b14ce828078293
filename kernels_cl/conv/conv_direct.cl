// This kernel is a direct convolution of any layer, vectorised along an output row.
//
// Tiling: a tile is ROWS rows by one vector of columns, for OUTS output channels. On a GPU a
// work-item computes one tile, and its neighbours take the next columns. On a CPU it computes whole
// rows. Where TAPS and STRIDE are fixed, each input is loaded once for all the rows that need it.
//
// Contract: the host defines ROWS, OUTS, TAPS and STRIDE, with TAPS 0 to take any window. With any
// other TAPS, the layer must be depthwise and NCHW. `weights` is (groups, panels, group_in,
// planes, columns, rows, OUTS), and `bias` and `factor` have each group padded to whole panels.
#include "conv/conv.clh"

#if TAPS
#define EACH_TAP(i, count) GPU_UNROLL(i, TAPS)
#else
#define EACH_TAP(i, count) for (int i = 0; i < (count); ++i)
#endif

// These are the ways to load a tile's vectors. All but GATHER are fast paths that need every lane,
// even a masked one, to be within the array.
enum { NO_PADDING, ADJACENT, EVERY_OTHER, GATHER };

INLINE Floats read(const Layer* layer, int mode, long at, Ints present) {
#if WIDTH > 1
  if (mode == NO_PADDING) return inputs(layer, at);
  if (mode == ADJACENT) return present ? inputs(layer, at) : (Floats)0.0f;
  if (mode == EVERY_OTHER)
    return present ? (Floats)(inputs(layer, at).even, inputs(layer, at + WIDTH).even)
                   : (Floats)0.0f;
#endif
  return gather(layer, at, layer->conv.x.stride * layer->source.column, present);
}

INLINE void add_products(const Layer* layer, int mode, long corner, int front, int y0, int x0,
                         global const float* weights, Totals totals[OUTS][ROWS]) {
  const Conv conv = layer->conv;
  const Strides source = layer->source;
  Floats acc[OUTS][ROWS];
  EACH(o, OUTS)
    EACH(i, ROWS) acc[o][i] = 0.0f;
#if !TAPS
  uint pending = 0;
#endif
#define FLUSH_ACC()                                                                                \
  EACH(o, OUTS)                                                                                    \
    EACH(i, ROWS) totals[o][i] += AS_TOTALS(acc[o][i]), acc[o][i] = 0.0f
  for (int plane = 0; plane < conv.group_in * planes_of_taps(conv); ++plane)
    EACH_TAP(s, conv.x.taps) {
      const int c = plane / planes_of_taps(conv), dz = plane % planes_of_taps(conv) * conv.z.dilation;
      const int dx = s * conv.x.dilation;
      const Ints present =
          VECTOR(as_uint)(lane_numbers()) * conv.x.stride + (x0 + dx) < (uint)conv.x.size;
      long at = corner + distance_of(source, c, dz, 0, dx);
#if TAPS
      EACH(y, (ROWS - 1) * STRIDE + TAPS) {
        Floats values = 0.0f;
        if (mode == NO_PADDING || inside(conv.y, (uint)y0 + y))
          values = read(layer, mode, at + y * source.row, present);
        EACH(i, ROWS)
          EACH(o, OUTS)
            if (y >= i * STRIDE && y < i * STRIDE + TAPS)
              acc[o][i] += values * weights[(y - i * STRIDE) * OUTS + o];
      }
      weights += TAPS * OUTS;
#else
      for (int r = 0; r < conv.y.taps; ++r, weights += OUTS, at += conv.y.dilation * source.row) {
        EACH(i, ROWS) {
          Floats values = 0.0f;
          if (mode == GATHER && (VOLUME || BORDERED))
            values = gather_row(layer, at + i * (conv.y.stride * source.row), front + dz,
                                y0 + i * conv.y.stride + r * conv.y.dilation, x0 + dx, conv.x.stride);
          else if (mode == NO_PADDING ||
              (ulong)((long)i * conv.y.stride + (y0 + r * conv.y.dilation)) < conv.y.size)
            values = read(layer, mode, at + i * (conv.y.stride * source.row), present);
          EACH(o, OUTS) acc[o][i] += values * weights[o];
        }
        if (++pending % CHUNK == 0) FLUSH_ACC();
      }
#endif
    }
  FLUSH_ACC();
}

// Returns the distance from the first to the last input of `count` consecutive outputs.
INLINE long span(Axis axis, long count) {
  return (count - 1) * axis.stride + (axis.taps - 1) * axis.dilation;
}

INLINE void convolve(const Layer* layer, long image, int group, int panel, int top, int left) {
  const Conv conv = layer->conv;
  const int y0 = top * conv.y.stride - conv.y.before, x0 = left * conv.x.stride - conv.x.before;
  const long corner = offset_of(layer->source, image, group * conv.group_in, y0, x0);
  const long bias_at = ((long)group * ((conv.group_out + OUTS - 1) / OUTS) + panel) * OUTS;
  global const float* weights =
      layer->weights + bias_at * conv.group_in * planes_of_taps(conv) * conv.y.taps * conv.x.taps;
  Totals totals[OUTS][ROWS];
  EACH(o, OUTS)
    EACH(i, ROWS) totals[o][i] = layer->bias[bias_at + o];
  // Rows outside the image are not read at all.
  const long step = conv.x.stride * layer->source.column, bottom = y0 + span(conv.y, ROWS);
  const long lowest = corner + max(-y0, 0) * layer->source.row,
             highest =
                 corner + distance_of(layer->source, conv.group_in - 1, 0,
                                    min(bottom, conv.y.size - 1L) - y0, span(conv.x, WIDTH + 1));
#define ADD_PRODUCTS(mode) add_products(layer, mode, corner, front_of(conv.z, image), y0, x0, weights, totals)
  if (GPU || VOLUME || BORDERED || step > 2 || lowest < 0 || highest >= layer->source.size) ADD_PRODUCTS(GATHER);
  else if (STRIDE == 2 || step == 2) ADD_PRODUCTS(EVERY_OTHER);
  else if (y0 < 0 || x0 < 0 || bottom >= conv.y.size || x0 + span(conv.x, WIDTH) >= conv.x.size)
    ADD_PRODUCTS(ADJACENT);
  else ADD_PRODUCTS(NO_PADDING);

  const long first =
      offset_of(layer->result, image, group * conv.group_out + panel * OUTS, top, left);
  GPU_UNROLL(o, OUTS)
    GPU_UNROLL(i, ROWS)
      if (panel * OUTS + o < conv.group_out && i < conv.y.out - top)
        epilogue(layer, totals[o][i], layer->factor[bias_at + o],
                 first + distance_of(layer->result, o, 0, i, 0), layer->result.column,
                 conv.x.out - left);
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
  UNRAVEL(column, image, conv.x.out);
#endif
  UNRAVEL(row, image, CEIL_DIV(conv.y.out, ROWS)), UNRAVEL(panel, image, CEIL_DIV(conv.group_out, OUTS));
  UNRAVEL(group, image, conv.groups);
  if (image >= conv.batch) return;
#if GPU
  convolve(&layer, image, group, panel, row * ROWS, column);
#else
  for (long left = 0; left < conv.x.out; left += WIDTH)
    convolve(&layer, image, group, panel, row * ROWS, left);
#endif
}
