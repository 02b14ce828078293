// This kernel is a depthwise convolution on the tensor cores. A row of taps becomes a banded
// (Toeplitz) matrix, which turns 16 inputs of a row into their shares of 8 outputs.
//
// Tiling: a block computes up to 16 cells of CHANNELS channels. A cell is ROWS rows of 8 SPANS
// outputs, and is one row of the MMA's first operand. The block stages each channel's patch as a
// plain array in a slot of its own. One warp multiplies a channel, loading each row of inputs once
// for all the rows of outputs that it serves, and then puts the sums in the patch's place.
//
// Contract: there is no stride or dilation, and the window has TAPS_Y rows. IN_OCTETS means NHWC
// with channels in multiples of 8. `weights` is (channels, z taps, steps, TAPS_Y, PAIRS) of words.
// Word i of step s holds tap 16 s + i - 7 and the next, with zeros for taps outside the window.
#include "conv/conv.cuh"
#include "ptx/mma.cuh"
#include "ptx/shared.cuh"

#from opkernels.conv_direct.cuda.banded import Arguments, CELLS, PAIRS, THREADS
constexpr int OCTETS = CHANNELS / 8, WIDTH = 8 * SPANS, WARPS = THREADS / 32, IN_FLIGHT = IN_OCTETS ? 4 : 2;

struct Place {
  int z, y, x;
};

// Returns where a cell starts in its tile. Spare cells lie behind the tile.
inline Place start_of(unsigned cell, const Arguments& args) {
  const unsigned row = cell / args.cells_across;
  return {int(row / args.cells_down), int(row % args.cells_down * ROWS), int(cell % args.cells_across * WIDTH)};
}

inline unsigned bytes_to(Place at, const Arguments& args) {
  return at.z * args.plane_pitch + at.y * args.row_pitch + 2 * at.x;
}

inline const unsigned* weights_of(int channel, int q, int step, const Arguments& args) {
  return static_cast<const unsigned*>(args.layer.weights) +
         ((channel * planes_of_taps(args.layer.conv) + q) * args.steps + step) * TAPS_Y * PAIRS + 7;
}

// Sums one window directly. The band's zeros would otherwise spread a NaN or an Inf along a row.
inline float window_sum(int image, int channel, int top, int left, const Arguments& args) {
  const Conv& conv = args.layer.conv;
  const Images images = source(conv);
  float sum = args.layer.bias[channel];
#pragma unroll 1
  for (int tap = 0; tap < planes_of_taps(conv) * TAPS_Y * conv.x.taps; ++tap) {
    const int s = tap % conv.x.taps, r = tap / conv.x.taps % TAPS_Y, q = tap / conv.x.taps / TAPS_Y;
    const int z = front(conv, image) + q, y = top + r - conv.y.before, x = left + s - conv.x.before;
    const Index at = images.at(image, channel, y, x) + images.offset(0, q, 0, 0) + moved(conv, images, z, y, x);
    const unsigned pair = weights_of(channel, q, s / 16, args)[r * PAIRS + s % 16];
    if (has_input(conv, z, y, x)) sum += float(args.src[at]) * float(reinterpret_cast<const Element&>(pair));
  }
  return sum;
}

// Convolves the patch of one channel, and replaces it with the sums as (ROWS, SPANS, CELLS, 8).
inline void multiply(unsigned slot, int channel, const Arguments& args) {
  const unsigned lane = threadIdx.x % 32, cell = lane % CELLS < args.cells ? lane % CELLS : 0;
  const unsigned inputs = slot + bytes_to(start_of(cell, args), args) + lane / CELLS * 16;
  float acc[ROWS][SPANS][4] = {};
#pragma unroll 1
  for (int q = 0; q < planes_of_taps(args.layer.conv); ++q)
#pragma unroll 1
    for (int step = 0; step < args.steps; ++step) {
      const unsigned* pairs = weights_of(channel, q, step, args) + lane % 4 * 2 - lane / 4;
      unsigned band[TAPS_Y][2], row[(SPANS + 1) / 2][4], at = inputs + q * args.plane_pitch + 32 * step;
      EACH(y, ROWS + TAPS_Y - 1) {
        if (y < TAPS_Y) EACH(i, 2) band[y][i] = pairs[y * PAIRS + 8 * i];
        EACH(i, (SPANS + 1) / 2) load_matrices(row[i], at + 32 * i);
        // Otherwise the compiler would keep every row's offset in a register.
        pin(at += args.row_pitch);
        EACH(span, SPANS) EACH(i, ROWS) if (y >= i && y - i < TAPS_Y) {
          const unsigned* in = row[0] + 2 * span;
          mma(acc[i][span], {in[0], in[1], in[2], in[3]}, band[y - i][0], band[y - i][1]);
        }
      }
    }

  __syncwarp();
  const float *sums = acc[0][0], bias = args.layer.bias[channel];
  EACH(i, 2 * ROWS * SPANS)
    shared<Pack<float, 2>>(slot + 256 * i + 8 * lane) = {sums[2 * i] + bias, sums[2 * i + 1] + bias};
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
conv_banded(const __grid_constant__ Arguments args) {
  const Layer& layer = args.layer;
  Conv conv = layer.conv;
  if (IN_OCTETS) conv.channels_last = true;
  let_next_kernel_start();
  wait_for_weights(layer);

  unsigned rest = blockIdx.x;
  const int panel = unravel(rest, args.panels) * CHANNELS;
  const int left = unravel(rest, args.across) * args.cells_across * WIDTH;
  const int top = unravel(rest, args.down) * args.cells_down * ROWS;
  // In two dimensions, a tile's planes are images of the batch.
  const int depth = VOLUME ? conv.z.out : conv.batch, near = unravel(rest, args.deep) * args.cells_deep;
  const int image = rest * depth + near, planes = min(args.cells_deep, depth - near);
  const int octet = threadIdx.x % OCTETS * 8, channel = panel + octet, count = conv.groups - channel;
  // The second eight slots are shifted by half the banks.
  const auto slot = [&](int c) { return shared_start() + c * args.slot_bytes + c / 8 * 64; };
  const Images images = source(conv);
  const Element* src = args.src + images.at(image, channel, 0, 0);
  wait_for_previous_kernel();

  // An item is eight channels of two pixels. A thread keeps the loads of several in flight.
  for (unsigned first = threadIdx.x / OCTETS; first < args.patch_pairs; first += IN_FLIGHT * THREADS / OCTETS) {
    unsigned bits[IN_FLIGHT][2][IN_OCTETS ? 4 : 8], offsets[IN_FLIGHT];
    EACH(k, IN_FLIGHT) {
      const unsigned item = first + k * THREADS / OCTETS, line = item / args.row_pairs;
      const Place at = {int(line / args.patch_height), int(line % args.patch_height), int(item % args.row_pairs * 2)};
      const int z = front(conv, image) + at.z, y = top + at.y - conv.y.before;
      offsets[k] = bytes_to(at, args);
      EACH(i, 2) {
        const int x = left + at.x + i - conv.x.before;
        const Element* pixel = src + (VOLUME ? 0 : at.z * images.image) + images.offset(0, at.z, y, x) +
                               moved(conv, images, z, y, x);
        const bool present = has_input(conv, z, y, x) && at.z < planes + planes_of_taps(conv) - 1;
        if constexpr (IN_OCTETS) {
          const auto loaded = load_if<8>(pixel, present && count > 0);
          EACH(c, 4) bits[k][i][c] = loaded.words[c];
        } else {
          EACH(c, 8) bits[k][i][c] = load_if<1>(pixel + c * images.channel, present && c < count).words[0];
        }
      }
    }
    EACH(k, IN_FLIGHT) if (first + k * THREADS / OCTETS < args.patch_pairs) EACH(c, 8) {
      const int word = IN_OCTETS ? c / 2 : c;
      shared<unsigned>(slot(octet) + c * args.slot_bytes + offsets[k]) =
          __byte_perm(bits[k][0][word], bits[k][1][word], IN_OCTETS && c % 2 ? 0x7632 : 0x5410);
    }
  }
  __syncthreads();
#pragma unroll 1
  for (int c = threadIdx.x / 32; c < min(CHANNELS, conv.groups - panel); c += WARPS) multiply(slot(c), panel + c, args);
  __syncthreads();

  // A thread finishes eight channels of one pixel at a time, and stays in its column of one cell.
  constexpr int LINE = 8 * CELLS, TOGETHER = THREADS / OCTETS / LINE;
  const unsigned place = threadIdx.x / OCTETS;
  const Place at = start_of(place % LINE / 8, args);
  if (at.z >= planes || count <= 0) return;
  const Pixel first = result(conv).pixel(image + at.z, 0, 0);
  for (int i = place / LINE; i < ROWS * SPANS; i += TOGETHER) {
    const int y = top + at.y + i / SPANS, x = left + at.x + i % SPANS * 8 + place % 8;
    if (y >= conv.y.out || x >= conv.x.out) break;
    const auto sum = [&](int c) -> float& {
      return shared<float>(slot(octet) + c * args.slot_bytes + 4 * (i * LINE + place % LINE));
    };
    float acc[8], total = 0;
    EACH(c, 8) total += acc[c] = sum(c);
    if (__builtin_expect(!is_finite(total), 0)) {
#pragma unroll 1
      for (int c = 0; c < min(count, 8); ++c)
        if (!is_finite(sum(c))) sum(c) = window_sum(image + at.z, channel + c, y, x, args);
      EACH(c, 8) acc[c] = sum(c);
    }
    finish<IN_OCTETS>(acc, layer, layer.factor + channel, {first.start + result(conv).offset(0, 0, y, x), first.step},
                      channel, count);
  }
}
