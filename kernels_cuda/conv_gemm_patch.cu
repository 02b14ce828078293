// Implicit GEMM for first layers and others with few input channels, on any card's tensor cores.
//
// Tiling: a block keeps the weights of BN channels in shared memory, and walks over tiles of 16
// pixels by BM / 16 lines. It stages a tile's inputs once, as a patch whose pixels are filled up to
// whole units of 8 bytes. A slice is any four units of the window, so taps run together and three
// channels cost no more than four. Each of four warps takes M lines, straight from the patch.
//
// Contract: the host defines BM and BN, and gives shared memory for the weights, a word for each of
// their units, and the patch. The grid is a multiple of the columns. `src` has either layout.
#include "mma.cuh"

constexpr int THREADS = 128, WIDTH = 16, LINES = BM / WIDTH, M = LINES / 4;
constexpr int UNIT = 8, UNIT_CHANNELS = UNIT / sizeof(Element), BATCH = 4;
using Unit = Pack<Element, UNIT_CHANNELS>;

struct Arguments {
  const Element* src;
  TensorLayer layer;
  int slices, units;       // of a window, and of a pixel
  int height, width;       // of the patch
  unsigned across, down;   // tiles in an image
};

// For the small numbers that index a patch, this is exact, and quicker than dividing.
inline int quotient(int dividend, float reciprocal) { return (dividend + 0.5f) * reciprocal; }

inline void stage(const Arguments& args, unsigned patch, int image, int group, int top, int left) {
  const Conv& conv = args.layer.conv;
  const Images images = source(conv);
  const Element* corner = args.src + images.at(image, group * conv.group_in, top, left);
  const int count = args.height * args.width * args.units;
  const float per_unit = 1.0f / args.units, per_column = 1.0f / args.width;
  for (int first = threadIdx.x; first < count; first += BATCH * THREADS) {
    Unit units[BATCH] = {};
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {  // all the loads come before the first use
      const int index = first + i * THREADS, pixel = quotient(index, per_unit);
      const int channel = (index - pixel * args.units) * UNIT_CHANNELS, y = quotient(pixel, per_column), x = pixel - y * args.width;
      const int present = index < count && inside(conv.y, top + y) && inside(conv.x, left + x) ? conv.group_in - channel : 0;
      const Element* from = corner + images.at(0, channel, y, x);
#pragma unroll
      for (int c = 0; c < UNIT_CHANNELS; ++c)
        if (c < present) units[i].at[c] = from[c * images.channel];
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      if (first + i * THREADS < count) shared<Unit>(patch + (first + i * THREADS) * UNIT) = units[i];
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
conv_gemm_patch(const __grid_constant__ Arguments args) {
  const TensorLayer& layer = args.layer;
  const Conv& conv = layer.conv;
  const unsigned columns = conv.groups * layer.panels, column = blockIdx.x % columns;
  const unsigned weights = shared_start(), offsets = weights + args.slices * SLICE_BYTES, patch = offsets + args.slices * 16;
  const int lane = threadIdx.x % 32, first_line = threadIdx.x / 32 * M;
  let_next_kernel_start();

  const char* packed = (const char*)layer.weights + (Index)column * args.slices * SLICE_BYTES;
  for (int i = threadIdx.x * 16; i < args.slices * SLICE_BYTES; i += THREADS * 16) copy_piece(weights + i, packed + i);
  commit_pieces();
  // Where each unit of a window lies, from its corner. Those past the end must read nothing: 0 NaN is NaN.
  for (int i = threadIdx.x; i < 4 * args.slices; i += THREADS) {
    const int tap = i / args.units, r = tap / conv.x.taps, s = tap % conv.x.taps;
    const int pixel = r * conv.y.dilation * args.width + s * conv.x.dilation;
    shared<int>(offsets + 4 * i) = r < conv.y.taps ? (pixel * args.units + i % args.units) * UNIT : -1;
  }

  const Channels channels(layer, column, 0);
  const int across = conv.x.stride * args.units * UNIT, down = conv.y.stride * args.width * args.units * UNIT;
  const unsigned corner = patch + first_line * down + lane / 4 * across;
  for (unsigned tile = blockIdx.x / columns; tile < conv.batch * args.down * args.across; tile += gridDim.x / columns) {
    const int image = tile / args.across / args.down, top = tile / args.across % args.down * LINES, left = tile % args.across * WIDTH;
    const int y = top + first_line, x = left + lane / 4;
    Fragment<BN> fragments[M];
#pragma unroll
    for (int m = 0; m < M; ++m) fragments[m].start(layer, channels, {border(layer, y + m, x), border(layer, y + m, x + 8)});

    wait_for_previous_kernel();
    stage(args, patch, image, column / layer.panels, top * conv.y.stride - conv.y.before, left * conv.x.stride - conv.x.before);
    wait_for_pieces<0>();
    __syncthreads();
#pragma unroll 2
    for (int slice = 0; slice < args.slices; ++slice) {
      const int offset = shared<int>(offsets + 16 * slice + lane % 4 * 4);
      unsigned inputs[M][4];
#pragma unroll
      for (int i = 0; i < 2 * M; ++i) {
        Pack<unsigned, 2> unit = {};
        if (offset >= 0) unit = shared<Pack<unsigned, 2>>(corner + offset + i / 2 * down + i % 2 * 8 * across);
        inputs[i / 2][i % 2] = unit.at[0], inputs[i / 2][i % 2 + 2] = unit.at[1];
      }
      multiply(fragments, inputs, weights + slice * SLICE_BYTES);
    }
    __syncthreads();

#pragma unroll
    for (int m = 0; m < M; ++m) fragments[m].add_offsets(layer, channels);
    write(fragments, layer, channels, [&](int m, int row) {
      return y + m < conv.y.out && x + 8 * row < conv.x.out ? (image * conv.y.out + y + m) * conv.x.out + x + 8 * row : NOWHERE;
    });
  }
}
