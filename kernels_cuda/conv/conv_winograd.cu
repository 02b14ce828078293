// This kernel does Winograd's input or output transform. A grouped GEMM runs between the two, with
// one group for each transformed point of each of the layer's groups.
//
// Tiling: a thread transforms one channel of one tile in its registers, first down and then across.
// Neighbouring threads take neighbouring channels. A launch handles one batch of the tiles.
//
// Contract: the host defines INVERSE, and the matrices DOWN and ACROSS: B for the inputs, or A for
// the outputs. A tile is TILE_ROWS x TILE_COLUMNS outputs. `points` is float32 (tiles, points,
// groups, padded), and the forward transform fills all of it. Stride and dilation must be 1.
#include "conv/repair.cuh"

#from opkernels.conv_winograd.cuda.launcher import THREADS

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
  const bool present = image < conv.batch && padded_channel % args.padded < channels;
  float* points =
      args.points + (Index)(tile - args.first) * POINT_ROWS * POINT_COLUMNS * args.all_channels + padded_channel;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (tile - args.first >= args.tiles || (INVERSE && !present)) return;

  const Images images = INVERSE ? result(conv) : source(conv);
  const int y0 = top - conv.y.before, x0 = left - conv.x.before;
  const Element* corner = args.src + images.at(image, channel, y0, x0);
  pin(corner);
  float values[POINT_ROWS][POINT_COLUMNS], half[POINT_COLUMNS][HEIGHT], whole[HEIGHT][WIDTH];
#pragma unroll
  for (int i = 0; i < POINT_ROWS * POINT_COLUMNS; ++i) {
    const int y = i / POINT_COLUMNS, x = i % POINT_COLUMNS;
    if (INVERSE) values[y][x] = points[(Index)i * args.all_channels];
    else
      values[y][x] = float(load_if<1>(corner + images.at(0, 0, y, x),
                                      present && inside(conv.y, y0 + y) && inside(conv.x, x0 + x))[0]);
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
    else finish<false>(sum, layer, layer.factor + channel, images.pixel(image, y, x), channel, 1);
  }
  for (int i = 0; to_repair; ++i, to_repair >>= 1)
    if (to_repair & 1) finish_directly(args.src, layer, image, channel, top + i / WIDTH, left + i % WIDTH);
}
