// Implicit GEMM for CPU drivers: explicit vectors, and no barriers.
//
// Tiling: a work-group is one item, and computes a block of pixels by a block of panels of output
// channels. For each CHUNK of the depth it stages the block's inputs as float32 in local memory,
// which on a CPU is a piece of its cache. Then it multiplies them, a tile of ROWS pixels at a time.
//
// Contract: the host defines CHANNELS_LAST. `weights` is (groups, panels, taps, group_in, PANEL),
// and the constants have each group filled up to whole panels. A block's pixels are a multiple of
// ROWS. `staged` has PITCH floats for each pixel. `kept` is (panels, pixels, VECTORS). For NCHW,
// `kept` has WIDTH pixels to spare, and `lines` is (LINES_HELD, pixels + WIDTH).
#include "gemm/product.clh"

// A tile's inputs are (ROWS, CHUNK) in NHWC and (CHUNK, ROWS) in NCHW, with room for a vector to
// overrun.
#define PITCH (CHUNK + WIDTH)
#define APART (CHANNELS_LAST ? PITCH : 1)
#define ALONG (CHANNELS_LAST ? 1 : ROWS)
#define LINES_HELD 8

#from opkernels.conv_gemm.opencl.cpu_schedule import Block
typedef struct {
  long corner, result;
  int y, x, inner;
} Window;  // `corner` is at (y, x) in the source. An `inner` one is clear of every edge.
typedef struct {
  int channel, dy, dx, length;
} Run;  // of products whose inputs are evenly spaced

INLINE void find_windows(const Layer* layer, int group, long first, int count,
                         local Window* windows) {
  const Conv conv = layer->conv;
  const int down = (conv.y.taps - 1) * conv.y.dilation, last_top = conv.y.size - 1 - down,
            across = (conv.x.taps - 1) * conv.x.dilation, last_left = conv.x.size - 1 - across;
  const long last_corner =
      layer->source.size - WIDTH - place(layer->source, 0, conv.group_in, down, across);
  int x, y;
  TAKE(x, first, conv.x.out), TAKE(y, first, conv.y.out);
  for (int i = 0; i < count; ++i) {
    const int top = y * conv.y.stride - conv.y.before, left = x * conv.x.stride - conv.x.before;
    const long corner = place(layer->source, first, group * conv.group_in, top, left);
    const bool inner = top >= 0 && top <= last_top && left >= 0 && left <= last_left;
    const Window window = {corner, place(layer->result, first, group * conv.group_out, y, x), top,
                           left, inner && corner <= last_corner};
    windows[i] = window;
    if (++x == conv.x.out && (x = 0, ++y == conv.y.out)) y = 0, ++first;
  }
}

// For NHWC, where a run lies in one row of the image, and may cross its ends.
INLINE void stage_pixels(const Layer* layer, local const Window* windows, int count, Run run,
                         local float* to) {
  const Images source = layer->source;
  const long offset = place(source, 0, run.channel, run.dy, run.dx);
  for (int pixel = 0; pixel < count; ++pixel, to += PITCH) {
    const long at = windows[pixel].corner + offset;
    if (windows[pixel].inner) {
      ROLLED for (int i = 0; i < run.length; i += WIDTH) KEEP(inputs(layer, at + i), to + i);
      continue;
    }
    const long start = (windows[pixel].x + run.dx) * source.column + run.channel;
    const bool row = inside(layer->conv.y, windows[pixel].y + run.dy);
    const int begin = clamp(-start, 0L, (long)CHUNK),
              end = row ? clamp(source.row - start, 0L, (long)run.length) : 0;
    ROLLED for (int i = 0; i < run.length; i += WIDTH) {
      const Ints lanes = lane_numbers() + i;
      KEEP(begin < end ? gather(layer, at + i, 1, lanes >= begin && lanes < end) : (Floats)0.0f,
           to + i);
    }
  }
}

// For NCHW: each product's inputs become a line, which is then dealt out to the tiles.
INLINE void stage_planes(const Layer* layer, local const Window* windows, int count, Run run,
                         local float* lines, local float* to) {
  const Axis x = layer->conv.x;
  const long offset = place(layer->source, 0, run.channel, run.dy, run.dx), pitch = count + WIDTH;
  for (int pixel = 0, together; pixel < count; pixel += together) {
    const Window window = windows[pixel];
    const int last = (x.out - 1) * x.stride - x.before, left = last - window.x;
    together = min(min(count - pixel, WIDTH), (x.stride == 1 ? left : left / x.stride) + 1);
    const uint size = inside(layer->conv.y, window.y + run.dy) ? x.size : 0;
    const Ints present = VECTOR(as_uint)(lane_numbers()) * x.stride + (window.x + run.dx) < size;
    ROLLED for (int c = 0; c < run.length; ++c) STORE(
        size ? gather(layer, window.corner + offset + c * layer->source.channel, x.stride, present)
             : (Floats)0.0f,
        lines + c * pitch + pixel);
  }
  for (int c = 0; c < run.length; ++c) STORE((Floats)0.0f, lines + c * pitch + count);
  for (int pixel = 0; pixel < count; pixel += ROWS)
    for (int c = 0; c < run.length; ++c)
      EACH(i, (ROWS + 7) / 8)
        if (i == 0 || pixel + 8 * i < count)
          vstore8(vload8(i, lines + c * pitch + pixel), i, to + pixel * PITCH + c * ROWS);
}

// Stages `depth` products from `first` on, for `count` pixels.
INLINE void stage(const Layer* layer, local const Window* windows, int count, int first, int depth,
                  local float* lines, local float* staged) {
  const Conv conv = layer->conv;
  const bool rows =
      CHANNELS_LAST && conv.groups == 1 && conv.x.dilation == 1;  // a run takes all of one
  const int longest = conv.group_in * (rows ? conv.x.taps : 1), across = rows ? 1 : conv.x.taps;
  int along, s, r = first;
  TAKE(along, r, longest), TAKE(s, r, across);
  for (int k = 0; k < depth;) {
    const int length = min(min(longest - along, depth - k), CHANNELS_LAST ? CHUNK : LINES_HELD);
    const Run run = {along, r * conv.y.dilation, s * conv.x.dilation, length};
    if (CHANNELS_LAST) stage_pixels(layer, windows, count, run, staged + k * ALONG);
    else stage_planes(layer, windows, count, run, lines, staged + k * ALONG);
    k += length, along += length;
    if (along == longest && (along = 0, ++s == across)) s = 0, ++r;
  }
}

// Adds a chunk's products to the totals of `rows` pixels. The first chunk's are added to the bias.
INLINE void multiply(int rows, local const float* staged, global const Floats* weights, int depth,
                     global const Totals* bias, local Totals* totals, Ahead* ahead) {
  Floats sums[ROWS][VECTORS];
  EACH(row, ROWS)
    EACH(v, VECTORS) sums[row][v] = 0.0f;
  accumulate(sums, rows, staged, APART, ALONG, weights, depth, ahead);
  EACH(row, ROWS)
    EACH(v, VECTORS)
      if (row < rows)
        totals[row * VECTORS + v] =
            (bias ? bias[v] : totals[row * VECTORS + v]) + AS_TOTALS(sums[row][v]);
}

// Finishes one panel of `count` pixels, in vectors of what is adjacent in the result.
INLINE void write(const Layer* layer, local const Window* windows, int count,
                  local const Totals* totals, int first_channel, global const float* factor) {
  const int channels = min(layer->conv.group_out - first_channel, PANEL);
#if CHANNELS_LAST
  if (channels == PANEL) {  // with no test of the count
    ROLLED for (int pixel = 0; pixel < count; ++pixel)
      EACH(v, VECTORS)
        finish(layer, totals[pixel * VECTORS + v], READ(float, factor + v * WIDTH),
               windows[pixel].result + first_channel + v * WIDTH, 1, WIDTH);
    return;
  }
  ROLLED for (int c = 0; c < channels; c += WIDTH) {
    const Floats factors = READ(float, factor + c);
    ROLLED for (int pixel = 0; pixel < count; ++pixel)
        finish(layer, totals[pixel * VECTORS + c / WIDTH], factors,
               windows[pixel].result + first_channel + c, 1, channels - c);
  }
#else
  for (int pixel = 0, together; pixel < count; pixel += together) {
    const long at = windows[pixel].result;
    together = min(count - pixel, WIDTH);
    while (windows[pixel + together - 1].result != at + together - 1) --together;
    ROLLED for (int c = 0; c < channels; ++c) {
      Total lanes[WIDTH];
      EACH(i, WIDTH) lanes[i] = ((local const Total*)totals)[(pixel + i) * PANEL + c];
      finish(layer, LOAD(lanes), factor[c], at + (first_channel + c) * layer->result.channel, 1,
             together);
    }
  }
#endif
}

kernel __attribute__((reqd_work_group_size(1, 1, 1))) void conv_gemm_cpu(
    OPERANDS, CONSTANTS, Block block, local Totals* restrict kept, local float* restrict staged,
    local float* restrict lines, local Window* restrict windows) {
  conv.channels_last = CHANNELS_LAST;
  const Layer layer = LAYER;
  const long pixels = (long)conv.batch * conv.y.out * conv.x.out;
  const int panels = (conv.group_out + PANEL - 1) / PANEL,
            depth = conv.y.taps * conv.x.taps * conv.group_in;
  long group = get_global_id(0), first_panel, first_pixel;
  TAKE(first_pixel, group, (pixels + block.pixels - 1) / block.pixels);
  TAKE(first_panel, group, (panels + block.panels - 1) / block.panels);
  first_panel *= block.panels, first_pixel *= block.pixels;
  const int count = min(pixels - first_pixel, (long)block.pixels),
            own_panels = min(panels - first_panel, (long)block.panels);
  find_windows(&layer, group, first_pixel, count, windows);
  for (int pixel = count; CHANNELS_LAST && pixel % (ROWS / 3); ++pixel)
    for (int k = 0; k < min(depth, CHUNK); ++k) staged[pixel * PITCH + k] = 0.0f;

  for (int done = 0; done < depth; done += CHUNK) {
    const int now = min(depth - done, CHUNK);
    const bool last = done + now == depth;
    stage(&layer, windows, count, done, now, lines, staged);
    for (int i = 0; i < own_panels; ++i) {
      const long panel = group * panels + first_panel + i;
      const int channel = (first_panel + i) * PANEL;
      global const Floats* own = (global const Floats*)weights + (panel * depth + done) * VECTORS;
      global const Totals* start = done ? 0 : (global const Totals*)bias + panel * VECTORS;
      local Totals* totals = kept + (depth > CHUNK ? i * block.pixels * VECTORS : 0);
      const long next = i + 1 < own_panels ? depth : CHUNK - (long)i * depth;
      Ahead ahead = {(size_t)(own + next * VECTORS), ahead_step(count)};
      for (int pixel = 0; pixel < count; pixel += ROWS) {
#define MULTIPLY(rows)                                                                             \
  multiply(rows, staged + pixel * PITCH, own, now, start, totals + pixel * VECTORS, &ahead)
        IN_THIRDS(MULTIPLY, count - pixel);
        // At once, so that the stores overlap the next tile's products.
        if (last && CHANNELS_LAST)
          write(&layer, windows + pixel, min(count - pixel, ROWS), totals + pixel * VECTORS,
                channel, factor + panel * PANEL);
      }
      if (last && !CHANNELS_LAST)
        write(&layer, windows, count, totals, channel, factor + panel * PANEL);
    }
  }
}
