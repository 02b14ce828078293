// This kernel is Winograd's input or output transform for GPUs. Between the two runs a grouped
// GEMM, which has a group for each point of the transformed tile and each group of the layer.
//
// Tiling: a work-item transforms one channel of one tile in registers, first down and then across.
// Its neighbours take the next channels. A launch covers `batch.tiles` tiles, from `first` on.
//
// Contract: the host sets INVERSE for the output transform. `points` is (batch.tiles, POINTS,
// groups, batch.padded), and the input transform fills all of it. If `batch.direct` is set, every
// output is recomputed by direct convolution. `nans` has a word for each work-item of the input
// transform. Of the work-items that share a work-group, a tile and a group of channels, the first
// stores their mask of NaN outputs there.
#include "conv/winograd.clh"

#from opkernels.conv_winograd.opencl.gpu_schedule import ITEMS, Batch

kernel void conv_winograd_gpu(global float* points, long points_at, global uint* nans, long nans_at,
                              OPERANDS, uint first, CONSTANTS, Batch batch) {
  local uint masks[ITEMS];
  const Layer layer = LAYER;
  const uint all_channels = conv.groups * batch.padded,
             channels = INVERSE ? conv.group_out : conv.group_in;
  uint number = get_global_id(0), padded_channel;
  UNRAVEL(padded_channel, number, all_channels);
  const Tile tile = tile_at(conv, first + number);
  const int channel = padded_channel / batch.padded * channels + padded_channel % batch.padded;
  const bool valid = number < batch.tiles && tile.image < conv.batch && padded_channel % batch.padded < channels;
  uint mask = 0;
  points += points_at + (long)number * POINTS * all_channels + padded_channel;

  float halfway[POINT_ROWS][POINT_COLUMNS], column[POINT_ROWS];
#if INVERSE
  if (!valid) return;
  const uint start = (number * conv.groups + padded_channel / batch.padded) * batch.padded_inputs;
  for (uint i = start; i < start + batch.padded_inputs; i = (i / batch.input_items + 1) * batch.input_items)
    mask |= nans[nans_at + i];
  EACH(x, POINT_COLUMNS) {
    EACH(y, POINT_ROWS) column[y] = points[(y * POINT_COLUMNS + x) * (ulong)all_channels];
    INVERSE_LINE(halfway[i][x], A_DOWN, column, TILE_ROWS, POINT_ROWS)
  }
  const float offset = bias[channel], slope = factor[channel];
  const long corner = offset_of(layer.result, tile.image, channel, tile.top, tile.left);
  float nonfinite = 0, row[TILE_COLUMNS];
  EACH(y, TILE_ROWS) {
    INVERSE_LINE(row[i], A_ACROSS, halfway[y], TILE_COLUMNS, POINT_COLUMNS)
    EACH(x, TILE_COLUMNS) {
      nonfinite += row[x] * 0.0f;
      if (y < conv.y.out - tile.top && x < conv.x.out - tile.left)
        epilogue(&layer, mask >> (y * TILE_COLUMNS + x) & 1 ? NAN : row[x] + offset, slope,
                 corner + distance_of(layer.result, 0, 0, y, x), 1, 1);
    }
  }
  if (batch.direct || nonfinite != 0) repair(&layer, tile, channel, channel, 1);
#else
  // Coordinates are clamped to the image and padding is masked later, so no load waits on a branch.
  const int top = tile.top - conv.y.before, left = tile.left - conv.x.before;
  global const Element* plane =
      layer.src + (valid ? offset_of(layer.source, tile.image, channel, 0, 0) : 0);
  EACH(x, POINT_COLUMNS) {
    global const Element* line =
        plane + (ulong)(uint)clamp(left + x, 0, conv.x.size - 1) * (uint)layer.source.column;
    EACH(y, POINT_ROWS) {
#if VOLUME || BORDERED
      column[y] = valid ? folded_input(&layer, tile.image, channel, top + y, left + x) : 0.0f;
#else
      const float value =
          widen_one(conv, line[clamp(top + y, 0, conv.y.size - 1) * layer.source.row]);
      column[y] = valid && inside(conv.x, left + x) && inside(conv.y, top + y) ? value : 0.0f;
#endif
      if (column[y] != column[y]) column[y] = 0.0f, mask |= outputs_reading(y, x);
    }
    FORWARD_LINE(halfway[i][x], B_DOWN, column, POINT_ROWS)
  }
  if (number < batch.tiles)
    EACH(y, POINT_ROWS) {
      FORWARD_LINE(points[(y * POINT_COLUMNS + i) * (ulong)all_channels], B_ACROSS, halfway[y],
                   POINT_COLUMNS)
    }
  const uint item = get_local_id(0), leader = item - min(padded_channel % batch.padded, item);
  masks[item] = 0;
  barrier(CLK_LOCAL_MEM_FENCE);
  if (mask) atomic_or(masks + leader, mask);
  barrier(CLK_LOCAL_MEM_FENCE);
  if (item == leader && number < batch.tiles) nans[nans_at + get_global_id(0)] = masks[item];
#endif
}
