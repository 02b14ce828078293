// This kernel is a depthwise convolution in NHWC, vectorised along the channels.
//
// Tiling: a tile is COLUMNS pixels of a row by one vector of channels. On a GPU a work-item
// computes one tile, and its neighbours take the next channels. On a CPU it computes a whole output
// row. Where TAPS and STRIDE are fixed, each input is loaded once for all of the tile's windows.
//
// Contract: the host defines COLUMNS, TAPS and STRIDE, with TAPS 0 to take any window. `weights` is
// (taps, channels). On a GPU the channel count is a multiple of WIDTH. On a CPU it is at least
// WIDTH, and the last vector may overlap the one before it.
#include "conv/conv.clh"

// Loads the inputs `x` pixels to the right of `at`, which is in column `x0`, or zeros for padding.
// `row` says whether the row is inside the image.
INLINE Floats load_padded(const Layer* layer, bool row, long at, int x0, long x) {
  const bool present = (ulong)(x0 + x) < layer->conv.x.size;
  if (GPU || !TAPS)
    return row && present ? inputs(layer, at + x * layer->source.column) : (Floats)0.0f;
  // With branches, a CPU's compiler would load a whole row first, and run out of registers.
  const Floats any_pixel = inputs(layer, at + (present ? x : -(long)x0) * layer->source.column);
  return VECTOR(as_float)(VECTOR(as_int)(any_pixel) & -(int)present);
}

INLINE void convolve(const Layer* layer, long image, int y, int left, int channel) {
  const Conv conv = layer->conv;
  const Strides source = layer->source;
  const int y0 = y * conv.y.stride - conv.y.before, x0 = left * conv.x.stride - conv.x.before;
  const long corner = offset_of(source, image, channel, y0, x0);
  global const float* weights = layer->weights + channel;
  Totals totals[COLUMNS];
  Floats acc[COLUMNS];
  EACH(i, COLUMNS) totals[i] = READ(TOTAL, layer->bias + channel), acc[i] = 0.0f;

#if TAPS
  GPU_UNROLL(r, TAPS) {
    const bool row = inside(conv.y, y0 + r);
    if (!GPU && !row) continue;
    Floats taps[TAPS];
    EACH(s, TAPS) taps[s] = READ(float, weights + (long)(r * TAPS + s) * conv.groups);
    EACH(x, (COLUMNS - 1) * STRIDE + TAPS) {
      const Floats values = load_padded(layer, row, corner + r * source.row, x0, x);
      EACH(i, COLUMNS)
        if (x >= i * STRIDE && x < i * STRIDE + TAPS) acc[i] += values * taps[x - i * STRIDE];
    }
  }
#else
  int pending = 0;
  for (int r = 0; r < conv.y.taps; ++r) {
    if (!inside(conv.y, y0 + r * conv.y.dilation)) continue;
    for (int s = 0; s < conv.x.taps; ++s) {
      const Floats tap = READ(float, weights + ((long)r * conv.x.taps + s) * conv.groups);
      EACH(i, COLUMNS) {
        const long x = (long)i * conv.x.stride + s * conv.x.dilation;
        acc[i] += load_padded(layer, true, corner + r * conv.y.dilation * source.row, x0, x) * tap;
      }
      if (++pending % CHUNK == 0)
        EACH(i, COLUMNS) totals[i] += AS_TOTALS(acc[i]), acc[i] = 0.0f;
    }
  }
#endif

  const Floats factor = READ(float, layer->factor + channel);
  EACH(i, COLUMNS)
    if (i < conv.x.out - left)
      epilogue(layer, totals[i] + AS_TOTALS(acc[i]), factor,
               offset_of(layer->result, image, channel, y, left + i), 1, WIDTH);
}

kernel void conv_depthwise(OPERANDS, CONSTANTS) {
  conv.channels_last = conv.group_in = conv.group_out = 1;
  if (TAPS) conv.y.stride = conv.x.stride = STRIDE;
  const Layer layer = LAYER;
  uint image = get_global_id(0), y;
#if GPU
  uint vector, column;
  UNRAVEL(vector, image, conv.groups / WIDTH), UNRAVEL(column, image, CEIL_DIV(conv.x.out, COLUMNS));
  UNRAVEL(y, image, conv.y.out);
  if (image < conv.batch) convolve(&layer, image, y, column * COLUMNS, vector * WIDTH);
#else
  UNRAVEL(y, image, conv.y.out);
  for (long left = 0; left < conv.x.out; left += COLUMNS)
    for (int channel = 0; channel < conv.groups; channel += WIDTH)
      convolve(&layer, image, y, left, min(channel, conv.groups - WIDTH));
#endif
}
