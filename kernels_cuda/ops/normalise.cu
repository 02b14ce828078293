// This kernel computes softmax or LRN along the middle axis of an (outer, size, inner) array. A
// line is the `size` elements at one (outer, inner) position.
//
// Tiling: for softmax, a line goes to THREADS threads: one, a warp or a block of GROUP. The
// line is read three times: for the maximum, the sum and the results. For LRN, a thread handles
// WIDTH elements of a line.
//
// Contract: the kernel reads only `src`, and writes all of `dst`.
#include "common/elements.cuh"

#from opkernels._kernels.normalise.problem import MODES
#from opkernels._kernels.normalise.accelerators import Arguments

// Reduce over a line's threads. Each lambda instantiates the template anew, so each call has its
// own shared memory.
template <typename Combine>
inline float reduce_line(float value, Combine combine) {
  if constexpr (THREADS <= 32) return warp_reduce<THREADS, 1>(value, combine);
  __shared__ float warps[GROUP / 32];
  value = warp_reduce<32, 1>(value, combine);
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_reduce<GROUP / 32, 1>(warps[threadIdx.x % (GROUP / 32)], combine);
}

inline void softmax(const Arguments& args, const Src* src, Dst* dst) {
  const Index first = threadIdx.x % THREADS;
  float line_max = -INFINITE, rest = 0, error = 0, max_count = 0;
#pragma unroll 4
  for (Index i = first; i < args.size; i += THREADS)
    line_max = maximum(line_max, float(src[i * args.inner]));
  line_max = reduce_line(line_max, [](float a, float b) { return maximum(a, b); });
  // A line may be long, so this uses Kahan summation. Elements equal to the maximum are counted
  // separately, so that log1p keeps full precision when the log-softmax is close to 0.
  for (Index i = first; i < args.size; i += THREADS) {
    const float x = float(src[i * args.inner]) - line_max;
    const float term = (x == 0 ? 0 : expf(x)) - error, sum = rest + term;
    error = (sum - rest) - term, rest = sum, max_count += x == 0;
  }
  rest = reduce_line(rest, [](float a, float b) { return a + b; });
  rest += reduce_line(max_count, [](float a, float b) { return a + b; }) - 1;
  const float total = MODE == SOFTMAX ? 1 / (1 + rest) : log1pf(rest);
  for (Index i = first; i < args.size; i += THREADS) {
    const float x = float(src[i * args.inner]) - line_max;
    dst[i * args.inner] = Dst(MODE == SOFTMAX ? expf(x) * total : x - total);
  }
}

inline void lrn(const Arguments& args, const Src* src, Dst* dst, Index first) {
  float squares[WIDTH] = {};
  const Index end = min(first + WIDTH + args.after, args.size);
  for (Index j = max(first - args.before, 0ll); j < end; ++j) {
    const float x = float(src[j * args.inner]);
    EACH(i, WIDTH)
      if (first + i - j <= args.before && j - first - i <= args.after) squares[i] += x * x;
  }
  EACH(i, WIDTH) {
    const Index at = (first + i) * args.inner;
    if (first + i < args.size)
      dst[at] = Dst(float(src[at]) * exp2f(args.power * log2f(args.bias + args.gain * squares[i])));
  }
}

extern "C" __global__ void normalise(const __grid_constant__ Arguments args) {
  Index outer = global_index() / THREADS;
  const bool in_range = outer < args.items;
  const Index inner = unravel(outer, args.inner);
  const Index first = MODE == LRN ? unravel(outer, (args.size + WIDTH - 1) / WIDTH) * WIDTH : 0;
  const Index start = outer * args.size * args.inner + inner;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (!in_range) return;
  if (MODE == LRN) lrn(args, args.src + start, args.dst + start, first);
  else softmax(args, args.src + start, args.dst + start);
}
