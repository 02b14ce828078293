// This kernel warps: it locates, gathers, converts colour, interpolates, normalises and writes.
//
// Tiling: a block computes one slice of the channels of a tile, which is COLUMNS wide and ROWS * PASSES
// high. A thread computes one pixel in each pass. Inside the source, it loads whole aligned words.
//
// Contract: the host defines COLUMNS, ROWS, PASSES and the macros in opkernels/_kernels/warp/accelerators.py.
// Offsets within a source image fit in 32 bits. Nothing outside its rows is read.
#include "image/image.cuh"

#from opkernels._kernels.warp.problem import COORDINATES, MATRIX_WORDS
#from opkernels._kernels.warp.cuda import Arguments

// Return word K of the run of BYTES that starts at `samples`.
template <int K, int BYTES>
inline int word_at(const Sample* samples) {
  const size_t address = (size_t)samples, skew = sizeof(Sample) == 4 ? 0 : address % 4;
  const unsigned* aligned = reinterpret_cast<const unsigned*>(address - skew) + K;
  // The next word is loaded only if a needed byte may lie in it.
  constexpr bool spills = sizeof(Sample) < 4 && BYTES + 4 - sizeof(Sample) > 4 * (K + 1);
  return sizeof(Sample) == 4 ? __ldg(aligned) : __funnelshift_r(__ldg(aligned), spills ? __ldg(aligned + 1) : 0, 8 * unsigned(address));
}

#define VARIABLE(name) name
#define MATRIX(i) matrix[i]
#define GAIN(c) s.gains[c]
#define OFFSET(c) s.offsets[c]
#define FILL(c) (TRANSPARENT ? float(args.background[at + c]) : s.fills[c])
#define ADDRESS(plane, down, across, row, start) (planes[plane] + (((row) + down) * pitches[plane] + (start)) + across)
#define FETCH(...) __ldg(ADDRESS(__VA_ARGS__))
#define WORD(plane, down, across, bytes, k, row, start) word_at<k, bytes>(ADDRESS(plane, down, across, row, start))

extern "C" __global__ void __launch_bounds__(ROWS * COLUMNS)
warp(const __grid_constant__ Arguments args) {
  const Settings& s = args.settings;
  // The images of a batch take turns, so that they find a shared map in L2.
  const unsigned item = blockIdx.x / SLICES, skip = blockIdx.x % SLICES * CHANNELS, tile = item / args.images;
  const int image = item % args.images, own = s.own_coordinates ? image : 0;
  const int column = tile % args.across * COLUMNS + threadIdx.x % COLUMNS;
  const int top = tile / args.across * (ROWS * PASSES) + threadIdx.x / COLUMNS;
  if (column >= s.width) return;

  const int height = s.source_height, width = s.source_width;
  const Index area = (Index)s.height * s.width;
  const Sample* planes[3];
  int pitches[3];
  EACH(p, 3) planes[p] = args.src.row(p, s.own_source ? image : 0, 0) + skip, pitches[p] = args.src.pitches.of[p].row;
  float matrix[MATRIX_WORDS];
  if (POSITIONS < MAP) EACH(i, MATRIX_WORDS) matrix[i] = __ldg(args.coordinates + (Index)own * MATRIX_WORDS + i);

  const auto point = [&](int pass, float& y, float& x) {
    const int line = min(top + pass * ROWS, s.height - 1);
    const Index mapped = own * area + (Index)line * s.width + column;
    y = line, x = column;
    if (POSITIONS == MAP) x = args.coordinates[2 * mapped], y = args.coordinates[2 * mapped + 1];
    if (POSITIONS == TWO_MAPS) x = args.coordinates[mapped], y = args.map_y[mapped];
  };
  const Index step = CHANNELS_FIRST ? 1 : SLICES * CHANNELS;
  const Index first = image * area * (SLICES * CHANNELS) + ((Index)top * s.width + column) * step + skip;
  const auto write = [&](int pass, const float (&colour)[CHANNELS]) {
    RESULT* dst = args.dst + first + pass * (ROWS * step * s.width);
    Pack<RESULT, CHANNELS> pixel;
    EACH(c, CHANNELS) pixel.at[c] = rounded_to(colour[c], RESULT());
    if (CHANNELS_FIRST || CHANNELS % 2) EACH(c, CHANNELS) dst[CHANNELS_FIRST ? c * area : c] = pixel.at[c];
    else *reinterpret_cast<Pack<RESULT, CHANNELS>*>(dst) = pixel;
  };

  // With no branch between the passes, all their loads are in flight together.
  float ys[PASSES], xs[PASSES];
  bool all_inside = top + (PASSES - 1) * ROWS < s.height, test;
  EACH(pass, PASSES) point(pass, ys[pass], xs[pass]);
  EACH(pass, PASSES) {
    const float y = ys[pass], x = xs[pass];
    IS_INSIDE
    all_inside &= test;
  }
  if (all_inside) {
    float colours[PASSES][CHANNELS];
    EACH(pass, PASSES) {
      const float y = ys[pass], x = xs[pass];
      float* colour = colours[pass];
      INSIDE
    }
    EACH(pass, PASSES) write(pass, colours[pass]);
    return;
  }
#pragma unroll 1
  for (int pass = 0; pass < PASSES && top + pass * ROWS < s.height; ++pass) {
    const Index at = first + pass * (ROWS * step * s.width);
    float y, x, colour[CHANNELS];
    point(pass, y, x);
    { IS_NEAR }
    if (test) { ANYWHERE } else { FILLED }
    write(pass, colour);
  }
}
