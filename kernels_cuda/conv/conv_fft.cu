// Overlap-save convolution: tiles into spectra (FORWARD), spectra into results (INVERSE), or with
// both, a tile straight through its filter.
//
// Tiling: a block transforms one tile of 2 * POINTS pixels, for one term or one output channel. A
// term is an input channel under one piece of the kernel; only a kernel too large for a tile has
// more than one piece. A launch does a batch of the tiles.
//
// Contract: the host defines LEVELS, FORWARD and INVERSE, and gives shared memory for the points.
// `spectra` is (tiles, groups, terms or outputs, POINTS), and with both flags (outputs, POINTS),
// there being one term. Spectra have each thread's first leaf, then each one's second, and so on.
// No stride or dilation.
#include "conv/fft.cuh"
#include "conv/repair.cuh"


#from opkernels.conv_fft.cuda.launcher import Arguments

extern "C" __global__ void __launch_bounds__(THREADS, THREADS < 512 ? 512 / THREADS : 1024 / THREADS)
conv_fft(const __grid_constant__ Arguments args) {
  const Layer& layer = args.layer;
  const Conv& conv = layer.conv;
  const unsigned pieces = args.y.pieces * args.x.pieces,
                 lanes = conv.groups * (INVERSE ? conv.group_out : conv.group_in * pieces);
  const unsigned lane = blockIdx.x % lanes, tile = args.first + blockIdx.x / lanes;
  const int image = tile / args.x.tiles / args.y.tiles;
  const int top = tile / args.x.tiles % args.y.tiles * args.y.step,
            left = tile % args.x.tiles * args.x.step;
  float2* spectrum =
      args.spectra + (Index)(FORWARD && INVERSE ? lane : blockIdx.x) * POINTS + threadIdx.x;
  // A thread's number i is at `threadIdx.x + i * THREADS` in the tile, and the two parts share no
  // bit. The real parts are the tile's upper half, and the imaginary its lower.
  const auto row = [&](int place) { return place >> args.column_bits; };
  const auto column = [&](int place) { return place & ((1 << args.column_bits) - 1); };
  float2 values[HELD];
  const auto number = [&](int i) -> float& {
    return i < HELD ? values[i % HELD].x : values[i % HELD].y;
  };
  let_next_kernel_start();
  wait_for_previous_kernel();

  if (FORWARD) {
    const Images images = source(conv);
    const int channel = INVERSE ? lane / conv.group_out : lane / pieces;
    const int y0 =
        top - conv.y.before + lane % pieces / args.x.pieces * args.y.piece + row(threadIdx.x);
    const int x0 = left - conv.x.before + lane % args.x.pieces * args.x.piece + column(threadIdx.x);
    const float* from[2 * HELD] = {args.src + images.at(image, channel, y0, x0)};
#pragma unroll
    for (int i = 0; i < 2 * HELD; ++i) {
      const int y = row(i * THREADS), x = column(i * THREADS);
      const int bit = i & -i;  // each address follows from an earlier one, which spares registers
      from[i] = from[i - bit] + images.at(0, 0, row(bit * THREADS), column(bit * THREADS));
      pin(from[i]);
      number(i) = load_if<1>(from[i], inside(conv.y, y0 + y) && inside(conv.x, x0 + x))[0];
    }
    // The rounding errors of a huge number, such as a marker for missing data, would spoil the
    // tile unseen. If its square is not finite, this makes it NaN, and the tile is repaired.
#pragma unroll
    for (int i = 0; i < 2 * HELD; ++i) number(i) += number(i) * number(i) * 0.0f;
    fft<false>(values, args.factors);
  }

#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    if (!INVERSE) spectrum[i * THREADS] = values[i];
    else values[i] = FORWARD ? times(values[i], spectrum[i * THREADS]) : spectrum[i * THREADS];
  }

  if (INVERSE) {
    fft<true>(values, args.factors);
    const Images images = result(conv);
    const int y0 = top + row(threadIdx.x), x0 = left + column(threadIdx.x);
    const int rows = min(top + args.y.step, conv.y.out) - y0,
              columns = min(left + args.x.step, conv.x.out) - x0;
    const float bias = args.direct ? __uint_as_float(~0u) : layer.bias[lane];  // NaN spoils all
    const Index first = images.at(image, lane, y0, x0);
    unsigned spoilt = 0;
#pragma unroll 1  // the real parts, and then the imaginary
    for (int half = 0; half < 2 * HELD; half += HELD)
#pragma unroll
      for (int i = 0; i < HELD; ++i) {
        const int y = row((half + i) * THREADS), x = column((half + i) * THREADS);
        float sum[1] = {values[i].x + bias};
        values[i].x = values[i].y;
        const bool wanted = y < rows && x < columns, sound = is_finite(sum[0]);
        spoilt |= unsigned(wanted && !sound) << (half + i);
        const Pixel target(first + images.at(0, 0, y, x), 1);
        finish<true>(sum, layer, layer.factor + lane, target, 0, wanted && sound);
      }
    for (int i = 0; spoilt; ++i, spoilt >>= 1)
      if (spoilt & 1)
        finish_directly(args.src, layer, image, lane, y0 + row(i * THREADS),
                        x0 + column(i * THREADS));
  }
}
