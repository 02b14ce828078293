// This kernel does Winograd's input or output transform. A grouped GEMM runs between the two, with
// one group for each transformed point of each of the layer's groups.
//
// Tiling: a thread transforms one channel of one tile in its registers, first down and then across.
// Neighbouring threads take neighbouring channels. A launch handles one batch of the tiles.
//
// Contract: the host defines INVERSE, and the matrices DOWN and ACROSS: B for the inputs, or A for
// the outputs. A tile is TILE_ROWS x TILE_COLUMNS outputs. `points` is float32 (tiles, points,
// groups, padded), and the forward transform fills all of it. Stride and dilation must be 1.
//
// A NaN input would spoil its whole tile. So the forward transform replaces it by zero, and marks
// the outputs whose windows hold it, which the inverse then sets to NaN. `nans` has such a mask for
// every PACK input channels of a tile, with a bit for each output in row-major order.
#include "conv/repair.cuh"

#from opkernels.conv_winograd.cuda.launcher import PACK, THREADS

#from opkernels.conv_winograd.cuda.launcher import Arguments

// Sets `to` to the transpose of matrix * values. The matrix is a compile-time constant, so its
// zeros cost nothing.
template <int OUT, int IN, int OTHER>
inline void transform(const float (&matrix)[OUT][IN], const float (&values)[IN][OTHER],
                      float (&to)[OTHER][OUT]) {
#pragma unroll
  for (int i = 0; i < OTHER * OUT; ++i) {
    float sum = -0.0f;
#pragma unroll
    for (int k = 0; k < IN; ++k)
      if (matrix[i % OUT][k] != 0) sum += matrix[i % OUT][k] * values[k][i / OUT];
    to[i / OUT][i % OUT] = sum;
  }
}

// Returns the mask of the outputs whose windows hold the tile's input (y, x).
inline unsigned outputs_reading(int y, int x) {
  const int top = max(y - POINT_ROWS + TILE_ROWS, 0), left = max(x - POINT_COLUMNS + TILE_COLUMNS, 0);
  const unsigned row = (2u << min(x, TILE_COLUMNS - 1)) - (1u << left);
  unsigned mask = 0;
  EACH(i, TILE_ROWS) mask |= top <= i && i <= y ? row << i * TILE_COLUMNS : 0;
  return mask;
}

// Combines the masks of PACK neighbouring threads, which share a tile and a group.
inline unsigned combined(unsigned mask) {
#pragma unroll
  for (int step = 1; step < PACK; step *= 2) mask |= __shfl_xor_sync(~0u, mask, step);
  return mask;
}

extern "C" __global__ void __launch_bounds__(THREADS, 4)
conv_winograd(const __grid_constant__ Arguments args) {
  constexpr int HEIGHT = INVERSE ? TILE_ROWS : POINT_ROWS,
                WIDTH = INVERSE ? TILE_COLUMNS : POINT_COLUMNS;
  constexpr float down[HEIGHT][POINT_ROWS] = DOWN, across[WIDTH][POINT_COLUMNS] = ACROSS;
  const Layer& layer = args.layer;
  const Conv& conv = layer.conv;
  const unsigned thread = blockIdx.x * THREADS + threadIdx.x, padded_channel = thread % args.all_channels,
                 tile = args.first + thread / args.all_channels;
  const int image = tile / args.across / args.down;
  const int top = tile / args.across % args.down * TILE_ROWS, left = tile % args.across * TILE_COLUMNS;
  const int channels = INVERSE ? conv.group_out : conv.group_in,
            channel = padded_channel / args.padded * channels + padded_channel % args.padded;
  const bool in_batch = tile - args.first < args.tiles,
             present = in_batch && image < conv.batch && padded_channel % args.padded < channels;
  float* points =
      args.points + (Index)(tile - args.first) * POINT_ROWS * POINT_COLUMNS * args.all_channels + padded_channel;
  let_next_kernel_start();
  wait_for_previous_kernel();
  unsigned nans = 0;
  if (INVERSE) {
    const unsigned packs = (conv.group_in + PACK - 1) / PACK;
    for (unsigned i = thread % PACK; in_batch && i < packs; i += PACK)
      nans |= args.nans[thread / args.padded * packs + i];
    nans = combined(nans);
    if (!present) return;
  }

  const Images images = INVERSE ? result(conv) : source(conv);
  const int y0 = top - conv.y.before, x0 = left - conv.x.before;
  const Element* corner = args.src + images.at(image, channel, y0, x0);
  pin(corner);
  const FoldedPlane plane(args.src, conv, image, channel, present);
  float values[POINT_ROWS][POINT_COLUMNS], half[POINT_COLUMNS][HEIGHT], whole[HEIGHT][WIDTH];
#pragma unroll
  for (int i = 0; i < POINT_ROWS * POINT_COLUMNS; ++i) {
    const int y = i / POINT_COLUMNS, x = i % POINT_COLUMNS;
    if (INVERSE) values[y][x] = points[(Index)i * args.all_channels];
    else if (VOLUME || BORDERED) values[y][x] = plane.at(conv, y0 + y, x0 + x);
    else
      values[y][x] = float(load_if<1>(corner + images.offset(0, 0, y, x),
                                      present && inside(conv.y, y0 + y) && inside(conv.x, x0 + x))[0]);
  }
  if (!INVERSE) {
    EACH(y, POINT_ROWS)
      EACH(x, POINT_COLUMNS)
        if (values[y][x] != values[y][x]) values[y][x] = 0, nans |= outputs_reading(y, x);
    nans = combined(nans);
    if (!in_batch) return;
    if (thread % PACK == 0) args.nans[thread / PACK] = nans;
  }
  transform(down, values, half);
  transform(across, half, whole);

  const float bias = INVERSE ? layer.bias[channel] : 0;
  unsigned to_repair = 0;
#pragma unroll
  for (int i = 0; i < HEIGHT * WIDTH; ++i) {
    const int y = top + i / WIDTH, x = left + i % WIDTH;
    float sum[1] = {whole[i / WIDTH][i % WIDTH] + bias};
    if (!INVERSE) points[(Index)i * args.all_channels] = whole[i / WIDTH][i % WIDTH];
    else if (y >= conv.y.out || x >= conv.x.out) continue;
    else if (args.direct || !is_finite(sum[0])) to_repair |= 1u << i % 32;
    else {
      if (nans >> i % 32 & 1) sum[0] = __uint_as_float(~0u >> 1);
      finish<false>(sum, layer, layer.factor + channel, images.pixel(image, y, x), channel, 1);
    }
  }
  for (int i = 0; to_repair; ++i, to_repair >>= 1)
    if (to_repair & 1) finish_directly(args.src, layer, image, channel, top + i / WIDTH, left + i % WIDTH);
}
