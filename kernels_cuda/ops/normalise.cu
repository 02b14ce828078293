// Softmax and LRN along the lines of an (outer, size, inner) array.
//
// Tiling: a softmax's line goes to one thread or, if SHARED, to a block of GROUP. It is read three
// times: for its maximum, its sum and its results. For LRN a thread takes WIDTH elements of a line.
//
// Contract: reads only `src`, and writes all of `dst`.
#include "common/elements.cuh"

#from opkernels._kernels.normalise.problem import MODES
constexpr int THREADS = SHARED ? GROUP : 1;  // for a line

#from opkernels._kernels.normalise.accelerators import Arguments

// Each lambda gets shared memory of its own.
template <typename Combine>
inline float across_line(float value, Combine combine) {
  if (!SHARED) return value;
  __shared__ float warps[GROUP / 32];
  value = across_lanes<32, 1>(value, combine);
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
  __syncthreads();
  return across_lanes<GROUP / 32, 1>(warps[threadIdx.x % (GROUP / 32)], combine);
}

inline void softmax(const Arguments& args, const Src* src, Src* dst) {
  const Index first = SHARED ? threadIdx.x : 0;
  float most = -INFINITE, rest = 0, lost = 0, maxima = 0;
#pragma unroll 4
  for (Index i = first; i < args.size; i += THREADS) most = maximum(most, float(src[i * args.inner]));
  most = across_line(most, [](float a, float b) { return maximum(a, b); });
  // Kahan's sum, as a line may be long. The maxima are counted apart, so that a logarithm close to 0
  // keeps its digits.
  for (Index i = first; i < args.size; i += THREADS) {
    const float x = float(src[i * args.inner]) - most;
    const float term = (x == 0 ? 0 : expf(x)) - lost, sum = rest + term;
    lost = (sum - rest) - term, rest = sum, maxima += x == 0;
  }
  rest = across_line(rest, [](float a, float b) { return a + b; });
  rest += across_line(maxima, [](float a, float b) { return a + b; }) - 1;
  const float total = MODE == SOFTMAX ? 1 / (1 + rest) : log1pf(rest);
  for (Index i = first; i < args.size; i += THREADS) {
    const float x = float(src[i * args.inner]) - most;
    dst[i * args.inner] = Src(MODE == SOFTMAX ? expf(x) * total : x - total);
  }
}

inline void lrn(const Arguments& args, const Src* src, Src* dst, Index first) {
  float sums[WIDTH] = {};
  const Index end = min(first + WIDTH + args.after, args.size);
  for (Index j = max(first - args.before, 0ll); j < end; ++j) {
    const float x = float(src[j * args.inner]);
    EACH(i, WIDTH) if (first + i - j <= args.before && j - first - i <= args.after) sums[i] += x * x;
  }
  EACH(i, WIDTH) {
    const Index at = (first + i) * args.inner;
    if (first + i < args.size)
      dst[at] = Src(float(src[at]) * exp2f(args.power * log2f(args.bias + args.gain * sums[i])));
  }
}

extern "C" __global__ void normalise(const __grid_constant__ Arguments args) {
  Index outer = item_number() / THREADS;
  const bool wanted = outer < args.items;
  const Index inner = take(outer, args.inner);
  const Index first = MODE == LRN ? take(outer, (args.size + WIDTH - 1) / WIDTH) * WIDTH : 0;
  const Index start = outer * args.size * args.inner + inner;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (!wanted) return;
  if (MODE == LRN) lrn(args, args.src + start, args.dst + start, first);
  else softmax(args, args.src + start, args.dst + start);
}
