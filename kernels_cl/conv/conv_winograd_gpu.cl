// Winograd's transforms for GPUs, on either side of a GEMM that has a group for each point of each
// group.
//
// Tiling: an item transforms one channel of one tile in its registers, first down and then across.
// Its neighbours take the next channels. A launch does `count` of the tiles.
//
// Contract: the host defines INVERSE. `points` is (count, POINTS, groups, padded), and the forward
// transform fills all of it. With `direct`, every output is summed directly.
#include "conv/winograd.clh"

#from opkernels.conv_winograd.opencl.gpu_schedule import Batch

kernel void conv_winograd_gpu(global float* points, long points_at, OPERANDS, uint first, CONSTANTS,
                              Batch batch) {
  const Layer layer = LAYER;
  const uint lanes = conv.groups * batch.padded,
             channels = INVERSE ? conv.group_out : conv.group_in;
  uint number = get_global_id(0), lane;
  TAKE(lane, number, lanes);
  const Tile tile = tile_at(conv, first + number);
  const int channel = lane / batch.padded * channels + lane % batch.padded;
  const bool real = tile.image < conv.batch && lane % batch.padded < channels;
  if (number >= batch.tiles) return;
  points += points_at + (long)number * POINTS * lanes + lane;

  float halfway[POINT_ROWS][POINT_COLUMNS], column[POINT_ROWS];
#if INVERSE
  if (!real) return;
  EACH(x, POINT_COLUMNS) {
    EACH(y, POINT_ROWS) column[y] = points[(y * POINT_COLUMNS + x) * (ulong)lanes];
    INVERSE_LINE(halfway[i][x], A_DOWN, column, TILE_ROWS, POINT_ROWS)
  }
  const float offset = bias[channel], slope = factor[channel];
  const long corner = place(layer.result, tile.image, channel, tile.top, tile.left);
  float spoilt = 0, row[TILE_COLUMNS];
  EACH(y, TILE_ROWS) {
    INVERSE_LINE(row[i], A_ACROSS, halfway[y], TILE_COLUMNS, POINT_COLUMNS)
    EACH(x, TILE_COLUMNS) {
      spoilt += row[x] * 0.0f;
      if (y < conv.y.out - tile.top && x < conv.x.out - tile.left)
        finish(&layer, row[x] + offset, slope, corner + place(layer.result, 0, 0, y, x), 1, 1);
    }
  }
  if (batch.direct || spoilt != 0) repair(&layer, tile, channel, channel, 1);
#else
  // Every load is from the nearest pixel of the image, so none waits on a test.
  const int top = tile.top - conv.y.before, left = tile.left - conv.x.before;
  global const Element* plane =
      layer.src + (real ? place(layer.source, tile.image, channel, 0, 0) : 0);
  EACH(x, POINT_COLUMNS) {
    global const Element* line =
        plane + (ulong)(uint)clamp(left + x, 0, conv.x.size - 1) * (uint)layer.source.column;
    EACH(y, POINT_ROWS) {
      const float value =
          widen_one(conv, line[clamp(top + y, 0, conv.y.size - 1) * layer.source.row]);
      column[y] = real && inside(conv.x, left + x) && inside(conv.y, top + y) ? value : 0.0f;
    }
    FORWARD_LINE(halfway[i][x], B_DOWN, column, POINT_ROWS)
  }
  EACH(y, POINT_ROWS) {
    FORWARD_LINE(points[(y * POINT_COLUMNS + i) * (ulong)lanes], B_ACROSS, halfway[y],
                 POINT_COLUMNS)
  }
#endif
}
