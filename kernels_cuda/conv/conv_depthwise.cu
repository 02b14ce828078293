// This kernel is a depthwise convolution from a patch in shared memory. It can compute that patch by
// a 1x1 expansion on the tensor cores, and can average its result, so that most of an inverted
// residual block is one launch and its widest tensor never reaches global memory.
//
// Tiling: a block computes one tile of one image, for PANEL channels. A thread takes two channels of
// a strip of ROWS x COLUMNS pixels at a time, and loads each input once for all the strip's windows.
// In the expansion, a warp multiplies 16 pixels at a time, straight from global memory. A chunk is
// 32 input channels, of which each thread holds 8 neighbours, and GROUP chunks are loaded together.
//
// Contract: the host defines TAPS, STRIDE, ROWS, COLUMNS, GROUP (0 for no expansion),
// EXPANSION_CASES, POOLED and MEAN. Elements have 16 bits, and all channel counts are multiples of 8.
// `weights` is (panels, taps, PANEL) floats. Shared memory holds one panel's weights and bias, the
// expansion's bias and weights, and then the patch.
#include "conv/conv.cuh"
#include "ptx/mma.cuh"
#include "ptx/shared.cuh"

#from opkernels.conv_direct.cuda.depthwise import Arguments, CHUNK_BYTES, MAX_THREADS, PANEL

constexpr int PIXEL_BYTES = PANEL * sizeof(Element), ROW_OF_FLOATS = PANEL * sizeof(float);
constexpr int BIAS = TAPS * TAPS * ROW_OF_FLOATS, EXPANSION_BIAS = BIAS + ROW_OF_FLOATS,
              EXPANSION_WEIGHTS = EXPANSION_BIAS + ROW_OF_FLOATS;
using Piece = Pack<unsigned, 4>;

// A Patch is a tile's input. Only `height` by `width` pixels from (first_y, first_x) lie in the image.
struct Patch {
  unsigned start;
  int first_y, first_x, height, width;
  const Element* corner;  // the first of those pixels in the source
  float per_width;

  Patch(const Arguments& args, unsigned start, int image, int top, int left) : start(start) {
    const Conv& conv = args.layer.conv;
    const int y = top * STRIDE - conv.y.before, x = left * STRIDE - conv.x.before;
    first_y = max(-y, 0), first_x = max(-x, 0);
    height = max(min(args.patch_height, conv.y.size - y) - first_y, 0);
    width = max(min(args.patch_width, conv.x.size - x) - first_x, 0);
    corner = args.src + (((Index)image * conv.y.size + y + first_y) * conv.x.size + x + first_x) *
                            conv.src_pixel_stride;
    per_width = 1.0f / max(width, 1);
  }

  // These two locate the pixel that is number `i` of those in the image.
  const Element* source(const Arguments& args, int i) const {
    const int y = (i + 0.5f) * per_width;
    return corner + (unsigned)(i + y * (args.layer.conv.x.size - width)) * args.layer.conv.src_pixel_stride;
  }
  unsigned target(const Arguments& args, int i) const {
    const int y = (i + 0.5f) * per_width;
    return start + (first_y + y) * args.row_pitch + (first_x + i - y * width) * PIXEL_BYTES;
  }
};

inline void copy_patch(const Arguments& args, const Patch& patch, int channel) {
  const int piece = threadIdx.x % 4;
  for (int i = threadIdx.x / 4; i < patch.height * patch.width; i += blockDim.x / 4)
    cp_async_16(patch.target(args, i) + 16 * piece, patch.source(args, i) + channel + 8 * piece,
                channel + 8 * piece < args.layer.conv.groups);
  cp_async_commit();
  cp_async_wait<0>();
}

#if GROUP
inline void expand_patch(const Arguments& args, const Patch& patch, unsigned constants) {
  const int lane = threadIdx.x % 32, own = lane % 4 * 8, pixels = patch.height * patch.width;
  Words<Element, 8> next[GROUP][2];
  const auto fetch = [&](int first, int chunk) {
    EACH(row, 2) {
      const int i = first + lane / 4 + 8 * row;
      const Element* from = patch.source(args, i) + 32 * chunk + own;
      EACH(g, GROUP) next[g][row] = load_if<8>(from + 32 * g, i < pixels && 32 * (chunk + g) + own < args.ins);
    }
  };
  const auto bias = shared<Pack<float, 8>>(constants + EXPANSION_BIAS + own * sizeof(float));
  fetch(threadIdx.x / 32 * 16, 0);
  for (int first = threadIdx.x / 32 * 16; first < pixels; first += blockDim.x / 2) {
    // The host permutes the weights so that a thread's accumulators are its own 8 channels.
    float acc[4][4];
    EACH(j, 4) EACH(i, 4) acc[j][i] = bias.at[2 * j + i % 2];
    for (int chunk = 0; chunk < args.chunks; chunk += GROUP) {
      Words<Element, 8> inputs[GROUP][2];
      EACH(g, GROUP) EACH(row, 2) inputs[g][row] = next[g][row];
      const bool last = chunk + GROUP >= args.chunks;
      fetch(last ? first + blockDim.x / 2 : first, last ? 0 : chunk + GROUP);
      EACH(g, GROUP) {
        if (g && chunk + g >= args.chunks) break;
        const unsigned *upper = inputs[g][0].words, *lower = inputs[g][1].words;
        EACH(j, 4) {
          const Piece b = shared<Piece>(constants + EXPANSION_WEIGHTS + (chunk + g) * CHUNK_BYTES + (32 * j + lane) * 16);
          EACH(k, 2)
            mma(acc[j], {upper[2 * k], lower[2 * k], upper[2 * k + 1], lower[2 * k + 1]}, b.at[2 * k], b.at[2 * k + 1]);
        }
      }
    }
    EACH(row, 2) {
      float values[8];
      EACH(c, 8) {
        Real x = acc[c / 2][2 * row + c % 2];
#define CASE(NUMBER, STATEMENTS) STATEMENTS
        EXPANSION_CASES
#undef CASE
        values[c] = x;
      }
      const int i = first + lane / 4 + 8 * row;
      const Pack<Element, 8> rounded = narrow(values, Element());
      if (i < pixels) shared<Piece>(patch.target(args, i) + own * sizeof(Element)) = reinterpret_cast<const Piece&>(rounded);
    }
  }
}
#endif

inline void convolve_strip(float (&acc)[ROWS * COLUMNS][2], unsigned window, int row_pitch, unsigned weights) {
  using Pair = Pack<float, 2>;
  const Pair bias = shared<Pair>(weights + BIAS);
  EACH(i, ROWS * COLUMNS) EACH(c, 2) acc[i][c] = bias.at[c];
  EACH(y, (ROWS - 1) * STRIDE + TAPS) {
    EACH(x, (COLUMNS - 1) * STRIDE + TAPS) {
      const Words<Element, 2> pixel = {shared<unsigned>(window + y * row_pitch + x * PIXEL_BYTES)};
      const float inputs[2] = {float(pixel[0]), float(pixel[1])};
      EACH(i, ROWS * COLUMNS) {
        const int r = y - i / COLUMNS * STRIDE, s = x - i % COLUMNS * STRIDE;
        if (r < 0 || r >= TAPS || s < 0 || s >= TAPS) continue;
        const Pair weight = shared<Pair>(weights + (r * TAPS + s) * ROW_OF_FLOATS);
        EACH(c, 2) acc[i][c] += inputs[c] * weight.at[c];
      }
    }
  }
}

// Adds up the block's sums in a fixed order, and stores their share of each channel's mean.
inline void store_means(const Arguments& args, float (&sums)[2], unsigned scratch, Index at, int channels) {
  EACH(c, 2) sums[c] += __shfl_xor_sync(~0u, sums[c], 16);
  __syncthreads();
  if (threadIdx.x % 32 < 16)
    shared<Pack<float, 2>>(scratch + threadIdx.x / 32 * ROW_OF_FLOATS + threadIdx.x % 16 * 8) = {sums[0], sums[1]};
  __syncthreads();
  if (threadIdx.x >= min(channels, PANEL)) return;
  float total = 0;
  for (int warp = 0; warp < blockDim.x / 32; ++warp)
    total += shared<float>(scratch + warp * ROW_OF_FLOATS + threadIdx.x * sizeof(float));
  total /= (float)args.layer.conv.y.out * args.layer.conv.x.out;
  if (args.across * args.down == 1) static_cast<MEAN*>(args.means)[at + threadIdx.x] = MEAN(total);
  else static_cast<float*>(args.means)[at + threadIdx.x] = total;
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS, GROUP || TAPS > 5 ? 2 : 3)
conv_depthwise(const __grid_constant__ Arguments args) {
  const Layer& layer = args.layer;
  Conv conv = layer.conv;
  conv.channels_last = true;
  const unsigned panel = blockIdx.x % args.panels, tile = blockIdx.x / args.panels,
                 image = tile / args.across / args.down, constants = shared_start();
  const int top = tile / args.across % args.down * args.strips_down * ROWS,
            left = tile % args.across * args.strips_across * COLUMNS;
  let_next_kernel_start();
  wait_for_weights(layer);

  const auto fetch_panel = [&](int offset, const void* panels, int bytes) {
    for (int i = threadIdx.x * 16; i < bytes; i += blockDim.x * 16)
      cp_async_16(constants + offset + i, static_cast<const char*>(panels) + (Index)panel * bytes + i);
  };
  fetch_panel(0, layer.weights, BIAS);
  fetch_panel(BIAS, layer.bias, ROW_OF_FLOATS);
  if (GROUP) fetch_panel(EXPANSION_BIAS, args.expansion_bias, ROW_OF_FLOATS);
  if (GROUP) fetch_panel(EXPANSION_WEIGHTS, args.expansion_weights, args.chunks * CHUNK_BYTES);
  cp_async_commit();
  const Patch patch(args, constants + EXPANSION_WEIGHTS + args.chunks * CHUNK_BYTES, image, top, left);
  if (patch.height < args.patch_height || patch.width < args.patch_width)
    for (int i = threadIdx.x * 16; i < args.patch_height * args.row_pitch; i += blockDim.x * 16)
      shared<Piece>(patch.start + i) = {};
  if (GROUP) cp_async_wait<0>();
  __syncthreads();
  wait_for_previous_kernel();
#if GROUP
  expand_patch(args, patch, constants);
#else
  copy_patch(args, patch, panel * PANEL);
#endif
  __syncthreads();

  const int pair = threadIdx.x % 16, channel = panel * PANEL + 2 * pair;
  float sums[2] = {};
  // A warp's halves take strips that lie one above the other, and `row_pitch` puts those in different banks.
  for (unsigned strip = threadIdx.x / 16; strip < args.strips_down * args.strips_across; strip += blockDim.x / 16) {
    const int y = strip % args.strips_down * ROWS, x = strip / args.strips_down * COLUMNS;
    const int rows = conv.y.out - top - y, columns = conv.x.out - left - x;
    if (rows <= 0 || columns <= 0 || channel >= conv.groups) continue;
    unsigned weights = constants + pair * 2 * sizeof(float);
    pin(weights);  // Otherwise the compiler would hold every weight in a register for all the strips.
    float acc[ROWS * COLUMNS][2];
    convolve_strip(acc, patch.start + STRIDE * (y * args.row_pitch + x * PIXEL_BYTES) + 4 * pair, args.row_pitch, weights);
    finish_tile<true, ROWS, COLUMNS>(acc, layer, layer.factor + channel, conv, image, top + y, left + x, channel, 2);
    EACH(i, ROWS * COLUMNS)
      if (POOLED && i / COLUMNS < rows && i % COLUMNS < columns) EACH(c, 2) sums[c] += acc[i][c];
  }
  if (POOLED) store_means(args, sums, patch.start, (Index)tile * conv.groups + panel * PANEL, conv.groups - panel * PANEL);
}
