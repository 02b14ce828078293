// Winograd's transforms, on either side of a GEMM that has a group for each point of each group.
//
// Tiling: an item transforms one tile, first down and then across, a vector of channels at a time.
// It takes RUN vectors, and its neighbours the next ones. A launch does a batch of the tiles.
//
// Contract: the host defines RUN, INVERSE, and the matrices DOWN and ACROSS: B for the inputs, or A
// for the outputs. A tile is TILE_ROWS x TILE_COLUMNS outputs. `points` is (tiles, points, groups,
// padded). The forward transform fills all of it, and the inverse needs `padded` to be whole vectors.
// The constants have each group filled up likewise. No stride or dilation.
#include "repair.clh"

#define HEIGHT (INVERSE ? TILE_ROWS : POINT_ROWS)
#define BREADTH (INVERSE ? TILE_COLUMNS : POINT_COLUMNS)

// The matrix is known when compiling, so its zeros cost nothing.
#define COMBINE(sum, row, values, count)                                                           \
  sum = -0.0f;                                                                                     \
  EACH(k, count) if (row[k] != 0) sum += row[k] * values[k];

typedef struct {
  uint count, across, down;  // in a launch, and in an image
  uint padded, runs;         // of a group
  int direct;                // whether to sum every output directly
} Tiles;

kernel void conv_winograd(global float* points, long points_at, OPERANDS, uint first, CONSTANTS, Tiles tiles) {
  const float down[HEIGHT][POINT_ROWS] = DOWN, across[BREADTH][POINT_COLUMNS] = ACROSS;
  const Layer layer = LAYER;
  uint tile = get_global_id(0), run, group;
  TAKE(run, tile, tiles.runs), TAKE(group, tile, conv.groups);
  if (tile >= tiles.count) return;
  uint image = first + tile;
  int top, left;
  TAKE(left, image, tiles.across), TAKE(top, image, tiles.down);
  top *= TILE_ROWS, left *= TILE_COLUMNS;
  if (INVERSE && image >= conv.batch) return;
  const long pitch = (long)conv.groups * tiles.padded;
  points += points_at + tile * pitch * (POINT_ROWS * POINT_COLUMNS) + group * tiles.padded;

  const int channels = INVERSE ? conv.group_out : conv.group_in;
  ROLLED for (int turn = 0; turn < RUN; ++turn) {
    const int c = (run * RUN + turn) * WIDTH, channel = group * channels + c;
    if (c >= (INVERSE ? channels : tiles.padded)) return;
    const int y0 = top - conv.y.before, x0 = left - conv.x.before;
    const long corner = INVERSE ? place(layer.result, image, channel, top, left)
                                : place(layer.source, image, channel, y0, x0);

    Floats halfway[HEIGHT][POINT_COLUMNS];
    LINES(x, POINT_COLUMNS) {
      Floats column[POINT_ROWS];
      const long at = corner + x * layer.source.column;
      if (INVERSE) {
        EACH(y, POINT_ROWS) column[y] = READ(float, points + (y * POINT_COLUMNS + x) * pitch + c);
      } else if (!GPU && conv.channels_last && image < conv.batch && c + WIDTH <= channels) {
        EACH(y, POINT_ROWS) column[y] = inside(conv.x, x0 + x) && inside(conv.y, y0 + y)
                                            ? inputs(&layer, at + y * layer.source.row) : (Floats)0.0f;
      } else {
        Floats gathered[POINT_ROWS];
        LINES(y, POINT_ROWS) {
          gathered[y] = 0.0f;
          if (image < conv.batch && inside(conv.x, x0 + x) && inside(conv.y, y0 + y))
            gathered[y] = gather(&layer, at + y * layer.source.row, layer.source.channel,
                                 lane_numbers() < channels - c);
        }
        EACH(y, POINT_ROWS) column[y] = gathered[y];
      }
      EACH(y, HEIGHT) { COMBINE(halfway[y][x], down[y], column, POINT_ROWS) }
    }

#if INVERSE
    const Floats offset = READ(float, bias + group * tiles.padded + c),
                 slope = READ(float, factor + group * tiles.padded + c);
    Floats spoilt = 0.0f;
#endif
    LINES(y, HEIGHT) {
      Floats row[BREADTH];
      EACH(x, BREADTH) { COMBINE(row[x], across[x], halfway[y], POINT_COLUMNS) }
#if INVERSE
      EACH(x, BREADTH) spoilt += row[x] * 0.0f;
      LINES(x, BREADTH) if (top + y < conv.y.out && left + x < conv.x.out)
        finish(&layer, row[x] + offset, slope, corner + place(layer.result, 0, 0, y, x),
               layer.result.channel, channels - c);
#else
      global float* to = points + y * POINT_COLUMNS * pitch + c;
      if (WIDTH == 1 || c + WIDTH <= tiles.padded) {
        EACH(x, BREADTH) WRITE(float, row[x], to + x * pitch);
      } else {
        float lanes[BREADTH][WIDTH];
        EACH(x, BREADTH) STORE(row[x], lanes[x]);
        ROLLED for (int i = 0; c + i < tiles.padded; ++i) EACH(x, BREADTH) to[x * pitch + i] = lanes[x][i];
      }
#endif
    }

#if INVERSE
    if (!tiles.direct && !ANY(spoilt != 0.0f)) continue;
    ROLLED for (int i = 0; i < HEIGHT * BREADTH * WIDTH; ++i) {
      const int lane = i % WIDTH, x = left + i / WIDTH % BREADTH, y = top + i / WIDTH / BREADTH;
      const long own = group * tiles.padded + c + lane;
      if (c + lane < channels && y < conv.y.out && x < conv.x.out)
        finish(&layer, bias[own] + sum_directly(&layer, image, channel + lane, y, x, EVERYWHERE, true),
               factor[own], place(layer.result, image, channel + lane, y, x), 1, 1);
    }
#endif
  }
}
