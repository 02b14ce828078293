// This kernel is a fused Winograd convolution for CPU drivers, with explicit vectors and no
// barriers.
//
// Tiling: a work-group is one work-item, and computes a block of tiles by a block of panels of
// output channels. It transforms a slab of SLAB input channels into local memory, runs a GEMM for
// each point of the transformed tile, and transforms the totals back. If local memory holds all the
// slabs, it finishes one panel after another. Otherwise it holds one slab and every panel's totals.
//
// Contract: `transformed` is (groups, panels, slabs, POINTS, the slab's channels, PANEL), and
// `bias` and `factor` have each group padded to whole panels. A block's tile count is a multiple of
// ROWS / 3. If `direct` is set, every output is recomputed by direct convolution.
#include "conv/conv.clh"
#include "gemm/product.clh"
#include "conv/winograd.clh"

#from opkernels.conv_winograd.opencl.cpu_schedule import SLAB

// `staged` is (vectors, POINTS, tiles) and `block_totals` is (panels, POINTS, tiles, VECTORS).
#from opkernels.conv_winograd.opencl.cpu_schedule import Block

// Applies the input transform to one vector of a tile's channels, of which `count` are valid.
// It stores the points `pitch` vectors apart. If `nans` is given, it clears NaNs and marks them there.
INLINE void transform(const Layer* layer, Tile tile, int channel, int count, local Floats* points,
                      long pitch, local ulong* nans) {
  const Conv conv = layer->conv;
  const Strides source = layer->source;
  const int top = tile.top - conv.y.before, left = tile.left - conv.x.before;
  long at = offset_of(source, tile.image, channel, top, left);
  Floats halfway[POINT_ROWS][POINT_COLUMNS], column[POINT_ROWS];
  GPU_UNROLL(x, POINT_COLUMNS) {
    if (!VOLUME && !BORDERED && source.channel == 1 && count >= WIDTH) {
      const uint rows = inside(conv.x, left + x) ? conv.y.size : 0;
      EACH(y, POINT_ROWS)
        column[y] = (uint)(top + y) < rows ? inputs(layer, at + y * source.row) : (Floats)0.0f;
    } else {
      Floats gathered[POINT_ROWS];
      GPU_UNROLL(y, POINT_ROWS) {
        gathered[y] = 0.0f;
        if (VOLUME || BORDERED)
          gathered[y] = folded_inputs(layer, tile.image, channel, top + y, left + x, true, count);
        else if (inside(conv.x, left + x) && inside(conv.y, top + y))
          gathered[y] = gather(layer, at + y * source.row, source.channel, lane_numbers() < count);
      }
      EACH(y, POINT_ROWS) column[y] = gathered[y];
    }
    if (nans)
      EACH(y, POINT_ROWS)
        if (any(column[y] != column[y])) {
          *nans |= outputs_reading(y, x);
          column[y] = column[y] == column[y] ? column[y] : (Floats)0.0f;
        }
    FORWARD_LINE(halfway[i][x], B_DOWN, column, POINT_ROWS)
    at += source.column;
  }
  GPU_UNROLL(y, POINT_ROWS) {
    FORWARD_LINE(points[i * pitch], B_ACROSS, halfway[y], POINT_COLUMNS)
    points += POINT_COLUMNS * pitch;
  }
}

// Transforms a tile, and does so again if it held a NaN. Along each axis, every input reaches the
// first, the second or the last point.
INLINE void forward(const Layer* layer, Tile tile, int channel, int count, local Floats* points,
                    long pitch, local ulong* nans) {
  ROLLED for (int again = 0; again < 2; ++again) {
    transform(layer, tile, channel, count, points, pitch, again ? nans : 0);
    Floats sum = 0.0f;
    EACH(y, POINT_ROWS)
      EACH(x, POINT_COLUMNS)
        if ((y < 2 || y == POINT_ROWS - 1) && (x < 2 || x == POINT_COLUMNS - 1))
          sum += points[(y * POINT_COLUMNS + x) * pitch];
    if (!any(sum != sum)) break;
  }
}

// Applies the output transform and the epilogue to one vector of a tile's channels. If any output
// is NaN or Inf, `nonfinite` becomes NaN and the tile is repaired. `nans` marks the NaN outputs.
INLINE void inverse(const Layer* layer, Tile tile, int channel, long bias_at, int count,
                    bool direct, local const Floats* points, long pitch, ulong nans) {
  Floats halfway[TILE_ROWS][POINT_COLUMNS], column[POINT_ROWS], row[TILE_COLUMNS], nonfinite = 0.0f;
  GPU_UNROLL(x, POINT_COLUMNS) {
    EACH(y, POINT_ROWS) column[y] = points[y * POINT_COLUMNS * pitch];
    INVERSE_LINE(halfway[i][x], A_DOWN, column, TILE_ROWS, POINT_ROWS)
    points += pitch;
  }
  const Strides result = layer->result;
  const Floats bias = READ(float, layer->bias + bias_at),
               factor = READ(float, layer->factor + bias_at);
  const int columns = min(layer->conv.x.out - tile.left, TILE_COLUMNS);
  long at = offset_of(result, tile.image, channel, tile.top, tile.left);
  GPU_UNROLL(y, min(layer->conv.y.out - tile.top, TILE_ROWS)) {
    INVERSE_LINE(row[i], A_ACROSS, halfway[y], TILE_COLUMNS, POINT_COLUMNS)
    Floats sum = 0.0f;
    EACH(x, TILE_COLUMNS) sum += row[x];
    nonfinite += sum * 0.0f;
    if (nans) EACH(x, TILE_COLUMNS) if (nans >> (y * TILE_COLUMNS + x) & 1) row[x] = NAN;
    GPU_UNROLL(x, columns)
      epilogue(layer, row[x] + bias, factor, at + x * result.column, result.channel, count);
    at += result.row;
  }
  if (direct || any(nonfinite != 0.0f)) repair(layer, tile, channel, bias_at, min(count, WIDTH));
}

// Adds one slab's products to the totals of one point of `rows` tiles. The `first` slab sets them.
INLINE void multiply(int rows, local const Floats* staged, long pitch, global const Floats* weights,
                     int depth, bool first, local Floats* totals, Prefetcher* prefetcher) {
  Floats acc[ROWS][VECTORS];
  EACH(row, ROWS)
    EACH(v, VECTORS) acc[row][v] = 0.0f;
  for (; depth > 0; depth -= WIDTH, staged += pitch, weights += WIDTH * VECTORS)
    accumulate(acc, rows, (local const float*)staged, WIDTH, 1, weights, min(depth, WIDTH),
               prefetcher);
  if (!first)
    EACH(row, ROWS)
      EACH(v, VECTORS)
        if (row < rows) acc[row][v] += totals[row * VECTORS + v];
  EACH(row, ROWS)
    EACH(v, VECTORS)
      if (row < rows) totals[row * VECTORS + v] = acc[row][v];
}

kernel __attribute__((reqd_work_group_size(1, 1, 1))) void conv_winograd_cpu(
    OPERANDS, CONSTANTS, global const Floats* transformed, Block block, uint direct,
    local Floats* restrict staged, local Floats* restrict block_totals,
    local Tile* restrict tiles, local ulong* restrict nans) {
  const Layer layer = LAYER;
  const uint all_tiles =
      conv.batch * CEIL_DIV(conv.y.out, TILE_ROWS) * CEIL_DIV(conv.x.out, TILE_COLUMNS);
  const int panels = (conv.group_out + PANEL - 1) / PANEL;
  long group = get_global_id(0), first_tile, first_panel;
  UNRAVEL(first_tile, group, (all_tiles + block.tiles - 1) / block.tiles);
  UNRAVEL(first_panel, group, (panels + block.panels - 1) / block.panels);
  first_tile *= block.tiles, first_panel *= block.panels;
  const int count = min(all_tiles - first_tile, (long)block.tiles),
            padded_count = (count + ROWS / 3 - 1) / (ROWS / 3) * (ROWS / 3);
  const int end_panel = min(first_panel + block.panels, (long)panels),
            live_panels = block.all_slabs ? 1 : block.panels;
  for (int t = 0; t < padded_count; ++t)
    tiles[t] = tile_at(conv, first_tile + min(t, count - 1)), nans[t] = 0;
  const long pitch = block.tiles;
  Prefetcher prefetcher = {0, prefetch_step(count)};

  for (int start = first_panel; start < end_panel; start += live_panels)
    for (int done = 0; done < conv.group_in; done += SLAB) {
      const int depth = min(conv.group_in - done, SLAB);
      local Floats* slab = staged + (block.all_slabs ? done / WIDTH * POINTS * pitch : 0);
      if (start == first_panel)
        for (int t = 0; t < padded_count; ++t)
          for (int c = 0; c < depth; c += WIDTH)
            forward(&layer, tiles[t], group * conv.group_in + done + c, depth - c,
                    slab + c / WIDTH * POINTS * pitch + t, pitch, nans + t);

      for (int panel = start; panel < min(start + live_panels, end_panel); ++panel) {
        const long column = group * panels + panel;
        local Floats* totals = block_totals + (panel - start) * POINTS * pitch * VECTORS;
        global const Floats* point_weights =
            transformed + (column * conv.group_in + done) * POINTS * VECTORS;
        for (int point = 0; point < POINTS; ++point, point_weights += depth * VECTORS) {
          prefetcher.address = (size_t)(point_weights + depth * VECTORS);
          for (int t = 0; t < count; t += ROWS) {
#define MULTIPLY(rows)                                                                             \
  multiply(rows, slab + point * pitch + t, POINTS * pitch, point_weights, depth, done == 0,        \
           totals + (point * pitch + t) * VECTORS, &prefetcher)
            DISPATCH_ROWS(MULTIPLY, count - t);
          }
        }
        if (done + depth == conv.group_in)
          for (int t = 0; t < count; ++t)
            GPU_UNROLL(v, VECTORS) {
              const int channel = panel * PANEL + v * WIDTH;
              if (channel < conv.group_out)
                inverse(&layer, tiles[t], group * conv.group_out + channel,
                        column * PANEL + v * WIDTH, conv.group_out - channel, direct,
                        totals + t * VECTORS + v, pitch * VECTORS, nans[t]);
            }
      }
    }
}
