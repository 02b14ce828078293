// This kernel is an implicit GEMM on any GPU's tensor cores, for first layers and others with few
// input channels.
//
// Tiling: a persistent block keeps the weights of BN channels in shared memory, and loops over
// tiles of 16 pixels by BM / 16 lines. It stages a tile's inputs once, as a patch whose pixels are
// padded to whole units of UNIT bytes. A slice is a run of the window's units, so it may span taps,
// and three channels cost no more than four. Each of four warps multiplies M lines straight from
// the patch, while the first loads of the next patch are in flight. A volume's patch has a plane for
// each plane of taps.
//
// Contract: the host defines BM, BN, UNIT, BLOCKS (per SM), the BATCH of units that a thread holds, and
// the channels that are LOADED into a unit. ONE_BATCH means that a batch is a whole patch, of a plain
// image with one unit in a pixel. The host provides shared memory for the weights, a 32-bit offset for
// each unit of the window, and the patch. The number of blocks is a multiple of the number of columns.
// `src` is NCHW or NHWC, and a patch spans fewer than 2^32 of its elements.
#include "gemm/mma.cuh"

#from opkernels.conv_gemm.cuda.patch import THREADS
constexpr int WIDTH = 16, LINES = BM / WIDTH, M = LINES / 4;
constexpr int SLICE_UNITS = SLICE / UNIT, OWN_UNITS = SLICE_UNITS / 4, UNIT_WORDS = UNIT / 4;
using Unit = Pack<unsigned, UNIT_WORDS>;
using Offsets = Pack<int, OWN_UNITS>;
#if BORDERED
using Offset = int;  // A border may lead to an input before a patch's corner.
#else
using Offset = unsigned;
#endif

#from opkernels.conv_gemm.cuda.patch import Arguments

struct Tile {
  int image, top, left;
  Tile(const Arguments& args, unsigned tile)
      : image(tile / args.across / args.down),
        top(tile / args.across % args.down * LINES),
        left(tile % args.across * WIDTH) {}
};

// A Batch holds some of a thread's units of a patch in registers, on their way to shared memory.
struct Batch {
  unsigned values[BATCH][LOADED];
  // With ONE_BATCH, a thread has the same pixels of every patch. These are their offsets, and their y and x.
  unsigned offsets[BATCH], spots[BATCH];

  static Conv as_read(const Arguments& args) {
    Conv conv = args.layer.conv;
    return conv.channels_last = args.reads_channels_last, conv;
  }

  explicit Batch(const Arguments& args) {
    const Images images = source(as_read(args));
    EACH(i, ONE_BATCH ? BATCH : 0) {
      const unsigned pixel = threadIdx.x + i * THREADS, y = min(pixel / args.width, args.height - 1), x = pixel % args.width;
      offsets[i] = y * unsigned(images.row) + x * images.column, spots[i] = y << 16 | x;
      pin(offsets[i]), pin(spots[i]);
    }
  }

  void load(const Arguments& args, Tile tile, int group, unsigned first) {
    const Conv conv = as_read(args);
    const Images images = source(conv);
    const int top = tile.top * conv.y.stride - conv.y.before,
              left = tile.left * conv.x.stride - conv.x.before;
    const int near = front(conv, tile.image);
    const Element* corner = args.src + images.at(tile.image, group * conv.group_in, top, left);
    pin(corner);
#if ONE_BATCH
    wait_for_previous_kernel();
    EACH(i, BATCH) {
      const bool present = has_input(conv, 0, top + (spots[i] >> 16), left + (spots[i] & 0xFFFF));
      EACH(c, LOADED) values[i][c] = load_if<1>(corner + c * images.channel + offsets[i], present).words[0];
    }
#else
    unsigned at[BATCH];
    int present[BATCH];  // how many channels exist from this unit on
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const unsigned index = first + i * THREADS, pixel = index / args.units,
                     line = pixel / args.width, x = pixel % args.width;
      const unsigned tap = VOLUME ? line / args.height : 0, y = line - tap * args.height, z = tap * conv.z.dilation;
      const int channel = index % args.units * (UNIT / sizeof(Element));
      present[i] = line < planes_of_taps(conv) * args.height && has_input(conv, near + z, top + y, left + x)
                       ? conv.group_in - channel
                       : 0;
      at[i] = y * unsigned(images.row) + x * images.column + channel * unsigned(images.channel) +
              (VOLUME ? z * unsigned(images.plane) : 0) + unsigned(moved(conv, images, near + z, top + y, left + x));
    }
    pin(at), pin(present);
    wait_for_previous_kernel();
    EACH(c, LOADED) EACH(i, BATCH)
      values[i][c] = load_if<1>(corner + Offset(at[i] + c * unsigned(images.channel)), c < present[i]).words[0];
#endif
  }

  void put(unsigned patch, unsigned first, unsigned count) const {
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      Unit unit = {};
      EACH(c, LOADED) unit.at[c * sizeof(Element) / 4] += values[i][c] << c * sizeof(Element) % 4 * 8;
      if (first + i * THREADS < count) shared<Unit>(patch + (first + i * THREADS) * UNIT) = unit;
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
conv_gemm_patch(const __grid_constant__ Arguments args) {
  const TensorLayer& layer = args.layer;
  const Conv& conv = layer.conv;
  const unsigned columns = conv.groups * layer.panels, column = blockIdx.x % columns;
  const unsigned weights = shared_start(), offsets = weights + args.slices * SLICE_BYTES,
                 patch = offsets + args.slices * SLICE_UNITS * 4;
  const int lane = threadIdx.x % 32, first_line = threadIdx.x / 32 * M;
  let_next_kernel_start();
  wait_for_weights(layer);

  const char* packed = (const char*)layer.weights + (Index)column * args.slices * SLICE_BYTES;
  for (int i = threadIdx.x * 16; i < args.slices * SLICE_BYTES; i += THREADS * 16)
    cp_async_16(weights + i, packed + i);
  cp_async_commit();
  // Tabulate each unit's byte offset from its window's corner. Units past the end of the window are
  // masked: their weights are zero, but 0 * Inf is NaN.
  for (unsigned i = threadIdx.x; i < SLICE_UNITS * args.slices; i += THREADS) {
    const int tap = i / args.units, line = tap / conv.x.taps, s = tap % conv.x.taps;
    const int q = VOLUME ? line / conv.y.taps : 0, r = line - q * conv.y.taps;
    const int pixel = (q * args.height + r * conv.y.dilation) * args.width + s * conv.x.dilation;
    shared<int>(offsets + 4 * i) = line < planes_of_taps(conv) * conv.y.taps ? int(pixel * args.units + i % args.units) * UNIT : -1;
  }

  const Channels channels(layer, column, 0);
  prefetch_line(layer.bias + column * BN + threadIdx.x % BN);
  const int across = conv.x.stride * args.units * UNIT,
            down = conv.y.stride * args.width * args.units * UNIT;
  unsigned corners[2 * M];
#pragma unroll
  for (int i = 0; i < 2 * M; ++i)
    corners[i] = patch + (first_line + i / 2) * down + (i % 2 * 8 + lane / 4) * across;
  pin(corners);
  const unsigned tiles = conv.batch * args.down * args.across, stride = gridDim.x / columns;
  const unsigned count = planes_of_taps(conv) * args.height * args.width * args.units, group = column / layer.panels;
  Batch batch(args);
  batch.load(args, Tile(args, blockIdx.x / columns), group, threadIdx.x);
  for (unsigned number = blockIdx.x / columns; number < tiles; number += stride) {
    const Tile tile(args, number);
    for (unsigned first = 0;; batch.load(args, tile, group, first + threadIdx.x)) {
      batch.put(patch, first + threadIdx.x, count);
      if (ONE_BATCH || (first += BATCH * THREADS) >= count) break;
    }
    cp_async_wait<0>();
    __syncthreads();
    if (number + stride < tiles) batch.load(args, Tile(args, number + stride), group, threadIdx.x);

    const int y = tile.top + first_line, x = tile.left + lane / 4;
    const auto pixel = [&](int m, int row) {
      return y + m < conv.y.out && x + 8 * row < conv.x.out
                 ? (tile.image * conv.y.out + y + m) * conv.x.out + x + 8 * row
                 : INVALID;
    };
    prefetch_residual<M, BN>(layer, channels, pixel);
    Fragment<BN> fragments[M];
    const auto offsets_in = [&](int slice) { return shared<Offsets>(offsets + (4 * slice + lane % 4) * sizeof(Offsets)); };
    int slice = 0;
    Offsets next = offsets_in(0);
#pragma unroll 1
    do {
      const Offsets own = next;
      next = offsets_in(min(slice + 1, args.slices - 1));
      unsigned inputs[M][4];
      EACH(u, OWN_UNITS) EACH(i, 2 * M) {
        const Unit unit = shared<Unit>(corners[i] + max(own.at[u], 0));
        const unsigned mask = FORMAT == INT8 ? ~0u : ~(own.at[u] >> 31);
        EACH(w, UNIT_WORDS) inputs[i / 2][i % 2 + 2 * (u + w)] = unit.at[w] & mask;
      }
      multiply(fragments, inputs, weights + slice * SLICE_BYTES);
    } while (++slice < args.slices);
    __syncthreads();

#pragma unroll
    for (int m = 0; m < M; ++m) {
      fragments[m].add_bias(layer, channels, {border(layer, y + m, x), border(layer, y + m, x + 8)});
      fragments[m].add_offsets(layer, channels);
    }
    write(fragments, layer, channels, pixel);
  }
}
