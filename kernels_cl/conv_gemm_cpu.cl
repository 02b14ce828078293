// Implicit GEMM for CPU drivers: explicit vectors, and no barriers.
//
// Tiling: a work-group is one item, and computes a block of pixels by a block of panels of output
// channels. For each CHUNK of the depth it stages the block's inputs as float32 in local memory,
// which on a CPU is a piece of its cache. Then it multiplies them, a tile at a time: ROWS pixels by
// VECTORS vectors of channels, in registers.
//
// Contract: the host defines CHANNELS_LAST. `weights` is
// (groups, panels, taps, group_in, PANEL), and the constants have each group filled up to whole
// panels. A block's pixels are a multiple of ROWS.
#include "product.clh"

// Staged inputs are (pixels, CHUNK) in NHWC and (CHUNK, pixels) in NCHW, with a vector to spare in a row.
#define PIXEL_STEP (CHANNELS_LAST ? CHUNK + WIDTH : 1)
#define DEPTH_STEP (CHANNELS_LAST ? 1 : block.pixels + WIDTH)

typedef struct { int pixels, panels; } Block;
typedef struct { long corner, result; int y, x; } Window;  // `corner` is at (y, x) in the source

INLINE void find_windows(const Layer* layer, int group, long first, int count, local Window* windows) {
  const Conv conv = layer->conv;
  int x, y;
  TAKE(x, first, conv.x.out), TAKE(y, first, conv.y.out);
  for (int i = 0; i < count; ++i) {
    const int top = y * conv.y.stride - conv.y.before, left = x * conv.x.stride - conv.x.before;
    const Window window = {place(layer->source, first, group * conv.group_in, top, left),
                           place(layer->result, first, group * conv.group_out, y, x), top, left};
    windows[i] = window;
    if (++x == conv.x.out && (x = 0, ++y == conv.y.out)) y = 0, ++first;
  }
}

// Stages `depth` products from `first` on, for `count` pixels.
INLINE void stage(const Layer* layer, local const Window* restrict windows, int count, int first,
                  int depth, Block block, local float* restrict staged) {
  const Conv conv = layer->conv;
  const Images source = layer->source;
  // A run's inputs are evenly spaced. Where they can, runs take a whole row of the window.
  const bool rows = CHANNELS_LAST && conv.groups == 1 && conv.x.dilation == 1;
  const int run = conv.group_in * (rows ? conv.x.taps : 1), across = rows ? 1 : conv.x.taps;
  int along, s, r = first;
  TAKE(along, r, run), TAKE(s, r, across);
  for (int k = 0, length; k < depth; k += length) {
    length = min(run - along, depth - k);
    const int dy = r * conv.y.dilation, dx = s * conv.x.dilation;
    const long offset = place(source, 0, along, dy, dx);
#if CHANNELS_LAST
    for (int pixel = 0; pixel < count; ++pixel) {
      const Window window = windows[pixel];
      local float* to = staged + pixel * PIXEL_STEP + k;
      const long at = window.corner + offset, start = (window.x + dx) * source.column + along;
      if (!inside(conv.y, window.y + dy) || start + length <= 0 || start >= source.row) {
        for (int i = 0; i < length; i += WIDTH) STORE((Floats)0.0f, to + i);
      } else if (start >= 0 && start + length <= source.row && at + length + WIDTH <= source.size) {
        ROLLED for (int i = 0; i < length; i += WIDTH) STORE(inputs(layer, at + i), to + i);
      } else {
        const int begin = max(-start, 0L), end = min(source.row - start, (long)length);
        for (int i = 0; i < length; i += WIDTH) {
          const Ints lanes = lane_numbers() + i;
          STORE(gather(layer, at + i, 1, lanes >= begin && lanes < end), to + i);
        }
      }
    }
#else
    for (int pixel = 0, together; pixel < count; pixel += together) {
      const Window window = windows[pixel];
      together = min(count - pixel, conv.x.out - (window.x + conv.x.before) / conv.x.stride);
      for (int c = 0; c < length; ++c) {
        local float* to = staged + (k + c) * DEPTH_STEP + pixel;
        const long at = window.corner + offset + c * source.channel;
        ROLLED for (int i = 0; i < together; i += WIDTH) {
          const VECTOR(uint) x = VECTOR(as_uint)(lane_numbers() + i) * conv.x.stride + (window.x + dx);
          Floats values = 0.0f;
          if (inside(conv.y, window.y + dy))
            values = gather(layer, at + (long)i * conv.x.stride, conv.x.stride, x < conv.x.size);
          STORE(values, to + i);
        }
      }
    }
#endif
    along = 0;
    if (++s == across) s = 0, ++r;
  }
}

// Adds a chunk's products to the totals of `rows` pixels. The first chunk's are added to the bias.
INLINE void multiply(int rows, local const float* restrict staged, global const Floats* weights,
                     int depth, Block block, global const Totals* bias, local Totals* restrict totals,
                     Ahead* ahead) {
  Floats sums[ROWS][VECTORS];
  EACH(row, ROWS) EACH(v, VECTORS) sums[row][v] = 0.0f;
  accumulate(sums, rows, staged, PIXEL_STEP, DEPTH_STEP, weights, depth, ahead);
  EACH(row, ROWS) EACH(v, VECTORS) if (row < rows)
    totals[row * VECTORS + v] = (bias ? bias[v] : totals[row * VECTORS + v]) + AS_TOTALS(sums[row][v]);
}

kernel __attribute__((reqd_work_group_size(1, 1, 1)))
void conv_gemm_cpu(OPERANDS, CONSTANTS, Block block, local Totals* restrict kept,
                   local float* restrict staged, local Window* restrict windows) {
  conv.channels_last = CHANNELS_LAST;
  const Layer layer = LAYER;
  const long pixels = (long)conv.batch * conv.y.out * conv.x.out;
  const int panels = (conv.group_out + PANEL - 1) / PANEL, depth = conv.y.taps * conv.x.taps * conv.group_in;
  long group = get_global_id(0), first_panel, first_pixel;
  TAKE(first_pixel, group, (pixels + block.pixels - 1) / block.pixels);
  TAKE(first_panel, group, (panels + block.panels - 1) / block.panels);
  first_panel *= block.panels, first_pixel *= block.pixels;
  const int count = min(pixels - first_pixel, (long)block.pixels),
            own_panels = min(panels - first_panel, (long)block.panels);
  find_windows(&layer, group, first_pixel, count, windows);
  for (int pixel = count; pixel % (ROWS / 3); ++pixel)
    for (int k = 0; k < min(depth, CHUNK); ++k) staged[pixel * PIXEL_STEP + k * DEPTH_STEP] = 0.0f;

  for (int done = 0; done < depth; done += CHUNK) {
    const int now = min(depth - done, CHUNK);
    stage(&layer, windows, count, done, now, block, staged);
    for (int i = 0; i < own_panels; ++i) {
      const long panel = group * panels + first_panel + i;
      global const Floats* own = (global const Floats*)weights + (panel * depth + done) * VECTORS;
      const long next = i + 1 < own_panels ? depth : CHUNK - (long)i * depth;
      Ahead ahead = {(size_t)(own + next * VECTORS), ahead_step(count)};
      for (int pixel = 0; pixel < count; pixel += ROWS) {
        const int rows = min(count - pixel, ROWS);
        local Totals* totals = kept + (depth > CHUNK ? (i * block.pixels + pixel) * VECTORS : 0);
#define MULTIPLY(rows)                                                                             \
  multiply(rows, staged + pixel * PIXEL_STEP, own, now, block,                                     \
           done ? 0 : (global const Totals*)bias + panel * VECTORS, totals, &ahead)
        IN_THIRDS(MULTIPLY, rows);
        if (done + now < depth) continue;

        ROLLED for (int v = 0; v < VECTORS; ++v) {
          const int channel = (first_panel + i) * PANEL + v * WIDTH;
          if (channel >= conv.group_out) break;
          const Floats factors = ((global const Floats*)factor)[panel * VECTORS + v];
          ROLLED for (int row = 0; row < rows; ++row)
            finish(&layer, totals[row * VECTORS + v], factors,
                   windows[pixel + row].result + channel * layer.result.channel, layer.result.channel,
                   conv.group_out - channel);
        }
      }
    }
  }
}
