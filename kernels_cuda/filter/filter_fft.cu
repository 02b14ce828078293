// This kernel runs each stage of a filter by FFT, as opkernels/_kernels/filter/spectra.py describes.
//
// Tiling: a launch takes a batch of tiles, and a thread takes HELD numbers of one. A sweep runs up
// to four levels of the tree on as many complex points, in registers.
//
// Contract: `tiles` holds the weights' tile, then the batch's, and then two ints for each of those.
// They survey its inputs: the high word of the greatest size, and whether any has a fraction.
#include "filter/filter.cuh"

#from opkernels._kernels.filter.gpu.structs import STAGES, Spectra as Arguments

constexpr int LEVELS = 4, HELD = 1 << LEVELS;

// Runs the levels from `skipped` on below `node`, or undoes them.
template <bool UNDOES>
inline void transform(Real (&x)[HELD], Real (&y)[HELD], const Real* twiddles, unsigned node, int skipped) {
  EACH(step, LEVELS) {
    const int level = UNDOES ? LEVELS - 1 - step : step, half = HELD / 2 >> level;
    if (level >= skipped) EACH(i, HELD / 2) {
      const int a = i / half * 2 * half + i % half, b = a + half;
      const auto w = reinterpret_cast<const Pack<Real, 2>*>(twiddles)[(node << level) + i / half];
      const Real c = w.at[0], s = w.at[1];
      if (UNDOES) {
        const Real re = x[a] - x[b], im = y[a] - y[b];
        x[a] += x[b], y[a] += y[b], x[b] = re * c + im * s, y[b] = im * c - re * s;
      } else {
        const Real re = x[b] * c - y[b] * s, im = y[b] * c + x[b] * s;
        x[b] = x[a] - re, y[b] = y[a] - im, x[a] += re, y[a] += im;
      }
    }
  }
}

inline void sweep(const Arguments& args, Real* tile, unsigned thread) {
  const unsigned points = 1u << args.levels - 1, part = points >> args.level + LEVELS;
  const unsigned node = (1u << args.level) + thread / part, first = thread / part * part * HELD + thread % part;
  Real x[HELD], y[HELD];
  EACH(i, HELD) x[i] = tile[first + i * part], y[i] = tile[points + first + i * part];
  if (args.stage != INVERSE) transform<false>(x, y, args.twiddles, node, args.skipped);
  if (args.stage == MULTIPLY) EACH(i, HELD) {
    const Real u = args.tiles[first + i], v = args.tiles[points + first + i], re = x[i] * u - y[i] * v;
    y[i] = x[i] * v + y[i] * u, x[i] = re;
  }
  if (args.stage != FORWARD) transform<true>(x, y, args.twiddles, node, args.skipped);
  EACH(i, HELD) tile[first + i * part] = x[i], tile[points + first + i * part] = y[i];
}

extern "C" __global__ void __launch_bounds__(128) filter_fft(const __grid_constant__ Arguments args) {
  const Arrays& a = args.arrays;
  const unsigned threads = (1u << args.levels) / (2 * HELD), thread = global_index() % threads,
                 own = global_index() / threads;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (own >= args.tile_count) return;
  Real* tile = args.tiles + ((Index)(args.slot + own) << args.levels);
  int* survey = reinterpret_cast<int*>(args.tiles + ((Index)(1 + args.batch) << args.levels)) + 2 * own;
  if (args.stage >= FORWARD) return sweep(args, tile, thread);
  if (args.stage == CLEAR) {
    if (thread < 2) survey[thread] = 0;
    return;
  }

  Index outer = args.first + own;
  const Index channel = unravel(outer, a.inner);
  const int wide = args.width - a.x.taps + 1, high = args.height - a.y.taps + 1, deep = args.depth - a.z.taps + 1;
  const int left = unravel(outer, (a.x.out + wide - 1) / wide) * wide, top = unravel(outer, (a.y.out + high - 1) / high) * high,
            front = unravel(outer, (a.z.out + deep - 1) / deep) * deep;
  double least = 0;
  bool rounds = ROUNDING != TO_FLOAT && ROUNDING != NEAREST;
  if (GUARDED && args.stage == SCATTER) {
    const double noise = __longlong_as_double((Index)survey[0] << 32 | 0xFFFFFFFF) * number(args.noise);
    const bool whole = args.whole_weights && !survey[1];
    rounds = whole && noise < 0.25;
    least = rounds || !survey[0] ? 0 : whole || noise != noise ? INFINITE : noise * number(args.margin);
  }
  int peak = 0, fraction = 0;
#pragma unroll 4
  for (unsigned i = thread; i < 2 * HELD * threads; i += threads) {
    const unsigned line = i / args.width;
    const int x = i - line * args.width, z = line / args.height, y = line - z * args.height;
    if (args.stage == WEIGHTS) {
      const bool is_tap = z < a.z.taps && y < a.y.taps && x < a.x.taps;
      tile[i] = is_tap ? args.weights[(z * a.y.taps + y) * a.x.taps + x] : 0;
    } else if (args.stage == GATHER) {
      const Index row = find_row(a, outer, front + z - a.z.before, top + y - a.y.before);
      const Real value = tile[i] = z < args.depth ? input(a, args.src, row, left + x - a.x.before, channel) : 0;
      if (GUARDED) peak = max(peak, int(__double_as_longlong(fabs(value)) >> 32) | (value != 0)), fraction |= value != rint(value);
    } else {
      const int plane = front + z - a.z.taps + 1, row = top + y - a.y.taps + 1, column = left + x - a.x.taps + 1;
      if (plane < front || row < top || column < left || z >= args.depth) continue;
      if (plane >= a.z.out || row >= a.y.out || column >= a.x.out) continue;
      const Real sum = rounds ? rint(tile[i]) : tile[i];
      args.dst[find_result(a, outer, plane, row) + column * a.inner + channel] =
          finished(a, GUARDED && fabs(sum) < least ? INFINITE : sum, 1);
    }
  }
  if (GUARDED && args.stage == GATHER) {
#pragma unroll
    for (int step = 1; step < 32; step *= 2)
      peak = max(peak, __shfl_xor_sync(~0u, peak, step)), fraction |= __shfl_xor_sync(~0u, fraction, step);
    if (thread % 32 == 0) atomicMax(survey, peak), atomicMax(survey + 1, fraction);
  }
}
