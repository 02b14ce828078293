// This kernel is an implicit GEMM for CPU drivers, with explicit vectors and no barriers.
//
// Tiling: a work-group is one work-item, and computes a block of pixels by a block of panels of
// output channels. For each CHUNK of K (the reduction dimension, `depth`) it stages the block's
// inputs as float32 in local memory (im2col), which on a CPU stays in the cache. Then it runs the
// micro-kernel on one tile of ROWS pixels at a time.
//
// Contract: the host defines CHANNELS_LAST. `weights` is (groups, panels, taps, group_in, PANEL),
// and `bias` and `factor` have each group padded to whole panels. A block's pixel count is a
// multiple of ROWS. `staged` has PITCH floats for each pixel. `block_totals` is (panels, pixels,
// VECTORS). For NCHW, it has WIDTH pixels to spare, and `lines` is (LINES_HELD, pixels + WIDTH).
#include "conv/conv.clh"
#include "gemm/product.clh"
#include "gemm/prologue.clh"

// A tile's staged inputs are (ROWS, CHUNK) for NHWC and (CHUNK, ROWS) for NCHW. PITCH leaves room
// for a vector store to overrun.
#define PITCH (CHUNK + WIDTH)
#define PIXEL_STRIDE (CHANNELS_LAST ? PITCH : 1)
#define K_STRIDE (CHANNELS_LAST ? 1 : ROWS)
#from opkernels.conv_gemm.opencl.cpu_schedule import LINES_HELD

#from opkernels.conv_gemm.opencl.cpu_schedule import Block
// A Window is one output pixel's receptive field. `corner` is the source offset of its top left
// pixel (z, y, x), and `result` is the output's offset. An `interior` window needs no bounds checks.
typedef struct {
  long corner, result;
  int z, y, x, interior;
} Window;
// A Run is a range of K whose inputs are evenly spaced in the source.
typedef struct {
  int channel, dz, dy, dx, length;
} Run;

INLINE void find_windows(const Layer* layer, int group, long first, int count,
                         local Window* windows) {
  const Conv conv = layer->conv;
  const int down = (conv.y.taps - 1) * conv.y.dilation, last_top = conv.y.size - 1 - down,
            across = (conv.x.taps - 1) * conv.x.dilation, last_left = conv.x.size - 1 - across;
  const int deep = (planes_of_taps(conv) - 1) * conv.z.dilation;
  const long last_corner =
      layer->source.size - WIDTH - distance_of(layer->source, conv.group_in, deep, down, across);
  int x, y;
  UNRAVEL(x, first, conv.x.out), UNRAVEL(y, first, conv.y.out);
  for (int i = 0; i < count; ++i) {
    const int top = y * conv.y.stride - conv.y.before, left = x * conv.x.stride - conv.x.before;
    const long corner = offset_of(layer->source, first, group * conv.group_in, top, left);
    const int front = front_of(conv.z, first);
    const bool interior = top >= 0 && top <= last_top && left >= 0 && left <= last_left &&
                          (!VOLUME || (front >= 0 && front + deep < conv.z.size));
    const Window window = {corner, offset_of(layer->result, first, group * conv.group_out, y, x),
                           front, top, left, interior && corner <= last_corner};
    windows[i] = window;
    if (++x == conv.x.out && (x = 0, ++y == conv.y.out)) y = 0, ++first;
  }
}

// Stages a run from NHWC. The run lies in one image row, and may reach the padding at either end.
INLINE void stage_pixels(const Layer* layer, local const Window* windows, int count, Run run,
                         local float* to) {
  const Strides source = layer->source;
  const long offset = distance_of(source, run.channel, run.dz, run.dy, run.dx);
  for (int pixel = 0; pixel < count; ++pixel, to += PITCH) {
    const long at = windows[pixel].corner + offset;
    if (windows[pixel].interior) {
      ROLLED for (int i = 0; i < run.length; i += WIDTH) STORE_LOCAL(inputs(layer, at + i), to + i);
      continue;
    }
    const int z = windows[pixel].z + run.dz, y = windows[pixel].y + run.dy, x = windows[pixel].x + run.dx;
    if (BORDERED) {  // The run then lies in one pixel.
      const long from = at + moved(layer->conv, source, z, y, x);
      ROLLED for (int i = 0; i < run.length; i += WIDTH)
        STORE_LOCAL(gather(layer, from + i, 1, lane_numbers() + i < run.length), to + i);
      continue;
    }
    const long start = x * source.column + run.channel;
    const bool row = has_input(layer->conv, z, y, 0);
    const int begin = clamp(-start, 0L, (long)CHUNK),
              end = row ? clamp(source.row - start, 0L, (long)run.length) : 0;
    ROLLED for (int i = 0; i < run.length; i += WIDTH) {
      const Ints lanes = lane_numbers() + i;
      STORE_LOCAL(
          begin < end ? gather(layer, at + i, 1, lanes >= begin && lanes < end) : (Floats)0.0f,
          to + i);
    }
  }
}

// Stages a run from NCHW. For each k, the inputs of all the pixels are gathered into one of
// `lines`, which is then split among the tiles.
INLINE void stage_planes(const Layer* layer, local const Window* windows, int count, Run run,
                         local float* lines, local float* to) {
  const Axis x = layer->conv.x;
  const long offset = distance_of(layer->source, run.channel, run.dz, run.dy, run.dx),
             pitch = count + WIDTH;
  for (int pixel = 0, adjacent; pixel < count; pixel += adjacent) {
    const Window window = windows[pixel];
    const int last = (x.out - 1) * x.stride - x.before, left = last - window.x;
    adjacent = min(min(count - pixel, WIDTH), (x.stride == 1 ? left : left / x.stride) + 1);
    ROLLED for (int c = 0; c < run.length; ++c) STORE(
        gather_row(layer, window.corner + offset + c * layer->source.channel, window.z + run.dz,
                   window.y + run.dy, window.x + run.dx, x.stride),
        lines + c * pitch + pixel);
  }
  for (int c = 0; c < run.length; ++c) STORE((Floats)0.0f, lines + c * pitch + count);
  for (int pixel = 0; pixel < count; pixel += ROWS)
    for (int c = 0; c < run.length; ++c)
      EACH(i, (ROWS + 7) / 8)
        if (i == 0 || pixel + 8 * i < count)
          vstore8(vload8(i, lines + c * pitch + pixel), i, to + pixel * PITCH + c * ROWS);
}

// Stages `depth` elements of K, from `first` on, for `count` pixels.
INLINE void stage(const Layer* layer, local const Window* windows, int count, int first, int depth,
                  local float* lines, local float* staged) {
  const Conv conv = layer->conv;
  // Where a whole row of the window is contiguous in the source, one run covers it.
  const bool whole_rows = CHANNELS_LAST && !BORDERED && conv.group_in == conv.src_pixel_stride && conv.x.dilation == 1;
  const int longest = conv.group_in * (whole_rows ? conv.x.taps : 1),
            across = whole_rows ? 1 : conv.x.taps;
  int along, s, r = first;
  UNRAVEL(along, r, longest), UNRAVEL(s, r, across);
  for (int k = 0; k < depth;) {
    const int length = min(min(longest - along, depth - k), CHANNELS_LAST ? CHUNK : LINES_HELD);
    const int q = VOLUME ? r / conv.y.taps : 0;
    const Run run = {along, q * conv.z.dilation, (r - q * conv.y.taps) * conv.y.dilation, s * conv.x.dilation, length};
    if (CHANNELS_LAST) stage_pixels(layer, windows, count, run, staged + k * K_STRIDE);
    else stage_planes(layer, windows, count, run, lines, staged + k * K_STRIDE);
    k += length, along += length;
    if (along == longest && (along = 0, ++s == across)) s = 0, ++r;
  }
}

// Adds one chunk's products to the totals of `rows` pixels. The first chunk passes `bias`, which
// initialises the totals, and later chunks pass null.
INLINE void multiply(int rows, local const float* staged, global const Floats* weights, int depth,
                     global const Totals* bias, local Totals* totals, Prefetcher* prefetcher) {
  Floats acc[ROWS][VECTORS];
  EACH(row, ROWS)
    EACH(v, VECTORS) acc[row][v] = 0.0f;
  accumulate(acc, rows, staged, PIXEL_STRIDE, K_STRIDE, weights, depth, prefetcher);
  EACH(row, ROWS)
    EACH(v, VECTORS)
      if (row < rows)
        totals[row * VECTORS + v] =
            (bias ? bias[v] : totals[row * VECTORS + v]) + AS_TOTALS(acc[row][v]);
}

// Runs the epilogue on one panel of `count` pixels, with vectors along the output's innermost axis.
INLINE void write_panel(const Layer* layer, local const Window* windows, int count,
                        local const Totals* totals, int first_channel, global const float* factor) {
  const int channels = min(layer->conv.group_out - first_channel, PANEL);
#if CHANNELS_LAST
  if (channels == PANEL) {  // A full panel takes a fast path that checks no lane count.
    ROLLED for (int pixel = 0; pixel < count; ++pixel)
      EACH(v, VECTORS)
        epilogue(layer, totals[pixel * VECTORS + v], READ(float, factor + v * WIDTH),
                 windows[pixel].result + first_channel + v * WIDTH, 1, WIDTH);
    return;
  }
  ROLLED for (int c = 0; c < channels; c += WIDTH) {
    const Floats factors = READ(float, factor + c);
    ROLLED for (int pixel = 0; pixel < count; ++pixel)
        epilogue(layer, totals[pixel * VECTORS + c / WIDTH], factors,
                 windows[pixel].result + first_channel + c, 1, channels - c);
  }
#else
  for (int pixel = 0, adjacent; pixel < count; pixel += adjacent) {
    const long at = windows[pixel].result;
    adjacent = min(count - pixel, WIDTH);
    while (windows[pixel + adjacent - 1].result != at + adjacent - 1) --adjacent;
    ROLLED for (int c = 0; c < channels; ++c) {
      Total lanes[WIDTH];
      EACH(i, WIDTH) lanes[i] = ((local const Total*)totals)[(pixel + i) * PANEL + c];
      epilogue(layer, LOAD(lanes), factor[c], at + (first_channel + c) * layer->result.channel, 1,
               adjacent);
    }
  }
#endif
}

kernel __attribute__((reqd_work_group_size(1, 1, 1))) void conv_gemm_cpu(
    OPERANDS, PROLOGUE_OPERANDS CONSTANTS, Block block, local Totals* restrict block_totals,
    local float* restrict staged, local float* restrict lines, local Window* restrict windows) {
  conv.channels_last = CHANNELS_LAST;
  const Layer layer = LAYER;
  const long pixels = (long)conv.batch * conv.y.out * conv.x.out;
  const int panels = (conv.group_out + PANEL - 1) / PANEL,
            depth = planes_of_taps(conv) * conv.y.taps * conv.x.taps * conv.group_in;
  long group = get_global_id(0), first_panel, first_pixel;
  UNRAVEL(first_pixel, group, (pixels + block.pixels - 1) / block.pixels);
  UNRAVEL(first_panel, group, (panels + block.panels - 1) / block.panels);
  first_panel *= block.panels, first_pixel *= block.pixels;
  const int count = min(pixels - first_pixel, (long)block.pixels),
            panel_count = min(panels - first_panel, (long)block.panels);
  find_windows(&layer, group, first_pixel, count, windows);
  for (int pixel = count; CHANNELS_LAST && pixel % (ROWS / 3); ++pixel)
    for (int k = 0; k < min(depth, CHUNK); ++k) staged[pixel * PITCH + k] = 0.0f;

  for (int done = 0; done < depth; done += CHUNK) {
    const int chunk_depth = min(depth - done, CHUNK);
    const bool last = done + chunk_depth == depth;
    stage(&layer, windows, count, done, chunk_depth, lines, staged);
#if PROLOGUE
    for (int pixel = 0; pixel < count; ++pixel) {
      const long image = PER_IMAGE ? (first_pixel + pixel) / ((long)conv.y.out * conv.x.out) : 0;
      local float* own = staged + pixel * PITCH;
      ROLLED for (int k = 0; k < chunk_depth; k += WIDTH)
        STORE_LOCAL(APPLY_PROLOGUE(LOAD(own + k), image, done + k), own + k);
    }
#endif
    for (int i = 0; i < panel_count; ++i) {
      const long panel = group * panels + first_panel + i;
      const int channel = (first_panel + i) * PANEL;
      global const Floats* panel_weights =
          (global const Floats*)weights + (panel * depth + done) * VECTORS;
      global const Totals* start = done ? 0 : (global const Totals*)bias + panel * VECTORS;
      local Totals* totals = block_totals + (depth > CHUNK ? i * block.pixels * VECTORS : 0);
      const long next = i + 1 < panel_count ? depth : CHUNK - (long)i * depth;
      Prefetcher prefetcher = {(size_t)(panel_weights + next * VECTORS), prefetch_step(count)};
      for (int pixel = 0; pixel < count; pixel += ROWS) {
#define MULTIPLY(rows)                                                                             \
  multiply(rows, staged + pixel * PITCH, panel_weights, chunk_depth, start,                        \
           totals + pixel * VECTORS, &prefetcher)
        DISPATCH_ROWS(MULTIPLY, count - pixel);
        // The tile is written at once, so that its stores overlap the next tile's arithmetic.
        if (last && CHANNELS_LAST)
          write_panel(&layer, windows + pixel, min(count - pixel, ROWS), totals + pixel * VECTORS,
                      channel, factor + panel * PANEL);
      }
      if (last && !CHANNELS_LAST)
        write_panel(&layer, windows, count, totals, channel, factor + panel * PANEL);
    }
  }
}
