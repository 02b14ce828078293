// This kernel does the transforms of overlap-save convolution. FORWARD turns input tiles into
// spectra, and INVERSE turns spectra into results. With both, it transforms a tile, multiplies it
// by its filter's spectrum and transforms it back.
//
// Tiling: a block transforms one tile of 2 * POINTS pixels, for one term or one output channel. A
// term is an input channel under one piece of the filter; only a filter too large for a tile has
// more than one piece. A launch handles one batch of the tiles.
//
// Contract: the host defines LEVELS, FORWARD and INVERSE, and provides shared memory for the
// points. `spectra` is (tiles, groups, terms or outputs, POINTS). With both flags there is only one
// term, and `spectra` holds the filters, as (outputs, POINTS). A spectrum is stored as every
// thread's first point, then every thread's second, and so on. Stride and dilation must be 1.
// With GUARDED, the kernel writes bare sums, and surveys each tile for conv_fft_guard.cu.
#include "common/elements.cuh"
#include "conv/fft.cuh"
#include "conv/repair.cuh"

#from opkernels.conv_fft.cuda.launcher import Survey, Arguments

// Stores this warp's part of a tile's survey. `term` gives what each number adds to the total.
template <typename Term>
inline void survey(Survey* surveys, const float2 (&values)[HELD], Term term) {
  float total = 0, peak = 0;
  EACH(i, HELD) {
    total += term(values[i].x) + term(values[i].y);
    peak = fmaxf(peak, fmaxf(fabsf(values[i].x), fabsf(values[i].y)));
  }
  total = warp_reduce<32, 1>(total, [](float a, float b) { return a + b; });
  peak = warp_reduce<32, 1>(peak, [](float a, float b) { return fmaxf(a, b); });
  if (threadIdx.x % 32 == 0) surveys[threadIdx.x / 32] = {total, peak};
}

extern "C" __global__ void __launch_bounds__(THREADS, THREADS < 512 ? 512 / THREADS : 1024 / THREADS)
conv_fft(const __grid_constant__ Arguments args) {
  const Layer& layer = args.layer;
  const Conv& conv = layer.conv;
  const unsigned pieces = args.y.pieces * args.x.pieces,
                 transforms = conv.groups * (INVERSE ? conv.group_out : conv.group_in * pieces);
  const unsigned transform = blockIdx.x % transforms, tile = args.first + blockIdx.x / transforms;
  const int image = tile / args.x.tiles / args.y.tiles;
  const int top = tile / args.x.tiles % args.y.tiles * args.y.step,
            left = tile % args.x.tiles * args.x.step;
  float2* spectrum =
      args.spectra + (Index)(FORWARD && INVERSE ? transform : blockIdx.x) * POINTS + threadIdx.x;
  // A thread's `number(i)` is pixel `threadIdx.x + i * THREADS` of the tile. Those two addends
  // share no bit, so their rows and columns can be found separately. The real parts are the tile's
  // upper half, and the imaginary parts its lower half.
  const auto row = [&](int place) { return place >> args.column_bits; };
  const auto column = [&](int place) { return place & ((1 << args.column_bits) - 1); };
  float2 values[HELD];
  const auto number = [&](int i) -> float& {
    return i < HELD ? values[i % HELD].x : values[i % HELD].y;
  };
  const auto own_surveys = [&] { return args.surveys + (args.first * transforms + blockIdx.x) * (THREADS / 32); };
  let_next_kernel_start();
  wait_for_previous_kernel();

  if (FORWARD) {
    const Images images = source(conv);
    const int channel = INVERSE ? transform / conv.group_out : transform / pieces;
    const int y0 =
        top - conv.y.before + transform % pieces / args.x.pieces * args.y.piece + row(threadIdx.x);
    const int x0 = left - conv.x.before + transform % args.x.pieces * args.x.piece + column(threadIdx.x);
    const FoldedPlane plane(args.src, conv, image, channel);
    const float* from[2 * HELD] = {plane.start + images.offset(0, 0, y0, x0)};
#pragma unroll
    for (int i = 0; i < 2 * HELD; ++i) {
      const int y = row(i * THREADS), x = column(i * THREADS);
      if (BORDERED) {
        number(i) = plane.at(conv, y0 + y, x0 + x);
        continue;
      }
      // Deriving each address from an earlier one saves registers.
      const int bit = i & -i;
      from[i] = from[i - bit] + images.offset(0, 0, row(bit * THREADS), column(bit * THREADS));
      pin(from[i]);
      number(i) = load_if<1>(from[i], (!VOLUME || plane.present) && inside(conv.y, y0 + y) && inside(conv.x, x0 + x))[0];
    }
    // The rounding errors of a huge input, such as a marker for missing data, would silently
    // corrupt the whole tile. An input whose square is not finite becomes NaN here, so the tile is
    // repaired.
#pragma unroll
    for (int i = 0; i < 2 * HELD; ++i) number(i) += number(i) * number(i) * 0.0f;
    if (GUARDED)
      survey(own_surveys() + args.inputs_start, values, [](float x) { return fabsf(x - rintf(x)); });
    fft<false>(values, args.twiddles);
  }

#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    if (!INVERSE) spectrum[i * THREADS] = values[i];
    else values[i] = FORWARD ? complex_mul(values[i], spectrum[i * THREADS]) : spectrum[i * THREADS];
  }

  if (INVERSE) {
    fft<true>(values, args.twiddles);
    if (GUARDED) survey(own_surveys(), values, [](float y) { return fabsf(y); });
    const Images images = result(conv);
    const int y0 = top + row(threadIdx.x), x0 = left + column(threadIdx.x);
    const int rows = min(top + args.y.step, conv.y.out) - y0,
              columns = min(left + args.x.step, conv.x.out) - x0;
    // A NaN bias sends every output to the repair loop, which sums it directly.
    const float bias = GUARDED ? 0 : args.direct ? __uint_as_float(~0u) : layer.bias[transform];
    const Index first = images.at(image, transform, y0, x0);
    unsigned to_repair = 0;
    // The first pass writes the real parts, and the second the imaginary parts.
#pragma unroll 1
    for (int half = 0; half < 2 * HELD; half += HELD)
#pragma unroll
      for (int i = 0; i < HELD; ++i) {
        const int y = row((half + i) * THREADS), x = column((half + i) * THREADS);
        float sum[1] = {values[i].x + bias};
        values[i].x = values[i].y;
        const bool wanted = y < rows && x < columns, finite = GUARDED || is_finite(sum[0]);
        to_repair |= unsigned(wanted && !finite) << (half + i);
        const Pixel target(first + images.offset(0, 0, y, x), 1);
        finish<true>(sum, layer, layer.factor + transform, target, 0, wanted && finite);
      }
    for (int i = 0; to_repair; ++i, to_repair >>= 1)
      if (to_repair & 1)
        finish_directly(args.src, layer, image, transform, y0 + row(i * THREADS),
                        x0 + column(i * THREADS));
  }
}
