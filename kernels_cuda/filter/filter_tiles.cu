// This kernel runs a dense filter, or a pass along y and then one along x, from shared memory.
//
// Tiling: a block converts the inputs of `rows` by `columns` outputs of one plane, with their
// border. Channels stay interleaved, and rows lie end to end, so a term is one offset for every
// output. A thread sums HELD outputs at a time. Those that fall between the rows are dropped.
//
// Contract: the host defines NUMBERS, the size of shared memory. It holds the inputs, and from
// `line_start` on the first pass's result, each followed by a warp's outputs to spare.
#include "filter/filter.cuh"

#from opkernels._kernels.filter.gpu.structs import CHUNK, HELD, THREADS, Tiles as Arguments

inline void add_up(Real (&totals)[HELD], const Real* first, const Pass& pass, const int* offsets, const Real* weights) {
  EACH(i, HELD) totals[i] = 0;
  for (int t = pass.first; t < pass.end;) {
    Real sums[HELD] = {};
    for (const int end = DOUBLES ? pass.end : min(t + CHUNK, pass.end); t < end; ++t) {
      const Real *line = first + offsets[2 * t], *mirror = STRICT ? first + offsets[2 * t + 1] : line;
      const Real weight = weights[2 * t], sign = STRICT ? weights[2 * t + 1] : 0;
      EACH(i, HELD) sums[i] = with_term(sums[i], line[32 * i], mirror[32 * i], sign, weight);
    }
    EACH(i, HELD) totals[i] += sums[i];
  }
}

// Some compilers spill doubles to fit a fourth block, unless they are told that three will do.
#if DOUBLES
#define BOUNDS THREADS, 3
#else
#define BOUNDS THREADS
#endif

extern "C" __global__ void __launch_bounds__(BOUNDS) filter_tiles(const __grid_constant__ Arguments args) {
  __shared__ Real numbers[NUMBERS];
  const Arrays& a = args.arrays;
  Index outer = blockIdx.x;
  const int left = unravel(outer, args.across) * args.columns, top = unravel(outer, args.down) * args.rows,
            plane = unravel(outer, a.z.out);
  const int inner = a.inner, pitch = args.pitch, x0 = left - a.x.before, height = args.rows + a.y.taps - 1;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  // These elements of a row lie inside the source.
  const int begin = min(max(-x0, 0), pitch / inner) * inner, end = max(min(a.x.size - x0, pitch / inner), 0) * inner;
  let_next_kernel_start();
  wait_for_previous_kernel();

  // A warp takes a row, or all warps share each row if there are few.
  const bool shares = a.z.taps * height < THREADS / 32;
  for (int line = shares ? 0 : warp; line < a.z.taps * height; line += shares ? 1 : THREADS / 32) {
    const int dz = a.z.taps > 1 ? line / height : 0;
    const Index row = find_row(a, outer, plane - a.z.before + dz, top - a.y.before + line - dz * height);
    const Src* first = args.src + row + (Index)x0 * inner;
    const int start = shares ? threadIdx.x : lane, step = shares ? THREADS : 32, inside = row < 0 ? 0 : max(end - begin, 0);
    Real* own = numbers + line * pitch;
#pragma unroll 4
    for (int i = begin + start; i < begin + inside; i += step) own[i] = widen(first[i]) * number(a.headroom);
    for (int j = start; j < pitch - inside; j += step) {
      const int i = j < begin ? j : j + inside;
      own[i] = input(a, args.src, row, x0 + i / inner, i % inner);
    }
  }
  __syncthreads();

  Real totals[HELD];
  const int count = min(args.rows, a.y.out - top) * pitch, own = warp * 32 * HELD + lane;
  for (int first = own; args.line_start && first < count; first += THREADS * HELD) {
    add_up(totals, numbers + first, args.down_pass, args.offsets, args.weights);
    EACH(i, HELD) {
      Real total = divided(totals[i], args.down_pass.divisor);
      if (ROUNDS_BETWEEN) total = widen(rounded(a, total));
      if (args.refills) {
        const int x = (first + 32 * i) % pitch;
        if (x < begin || x >= end) total = number(a.fill) * number(a.headroom);
      }
      numbers[args.line_start + first + 32 * i] = total;
    }
  }
  __syncthreads();

  Dst* corner = args.dst + find_result(a, outer, plane, top) + (Index)left * inner;
  const int length = min(args.columns, a.x.out - left) * inner;
  const float per_pitch = 1.0f / pitch;
  for (int first = own; first < count; first += THREADS * HELD) {
    add_up(totals, numbers + args.line_start + first, args.last_pass, args.offsets, args.weights);
    EACH(i, HELD) {
      const int at = first + 32 * i, y = (at + 0.5f) * per_pitch, x = at - y * pitch;
      if (at < count && x < length) corner[y * (a.x.out * a.inner) + x] = finished(a, totals[i], args.last_pass.divisor);
    }
  }
}
