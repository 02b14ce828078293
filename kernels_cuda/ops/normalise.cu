// This kernel computes softmax or LRN along the middle axis of an (outer, size, inner) array. A
// line is the `size` elements at one (outer, inner) position.
//
// Tiling: for softmax, a line goes to a team whose threads lie `stride` apart, so that neighbouring
// threads may read neighbouring lines. Each keeps WIDTH elements in its registers, so the line is
// read once. A LONG line is read three times: for the maximum, the sum and the results. For LRN, a
// thread handles WIDTH elements of a line.
//
// Contract: the kernel reads only `src`, and writes all of `dst`.
#include "common/teams.cuh"

#from opkernels._kernels.normalise.problem import MODES
#from opkernels._kernels.normalise.accelerators import Arguments

inline void softmax(const Arguments& args, const Src* src, Dst* dst, Index size) {
  const Index step = args.team * args.inner;
  float held[WIDTH];
  // Calls `use(offset, count)` for each set of elements that this thread holds.
  const auto each_set = [&](bool load, auto use) {
    Index first = team_member(args.team, args.stride);
    do {
      const int left = min(size - first, (Index)WIDTH * args.team);
      const int count = (max(left, 0) + args.team - 1) / args.team;
      if (load) {
        Words<Src, 1> loaded[WIDTH];
        EACH(i, WIDTH) loaded[i] = load_if<1>(src + first * args.inner + i * step, i < count);
        EACH(i, WIDTH) held[i] = i < count ? float(loaded[i][0]) : -INFINITE;
      }
      use(first * args.inner, count);
      first += WIDTH * args.team;
    } while (LONG && first < size);
  };

  float greatest[1] = {-INFINITE};
  each_set(true, [&](Index, int) { EACH(i, WIDTH) greatest[0] = maximum(greatest[0], held[i]); });
  team_reduce(greatest, args.team, args.stride, [](float a, float b) { return maximum(a, b); });

  // A log-softmax counts the maxima separately, so that log1p keeps full precision close to 0.
  constexpr int SUMS = MODE == SOFTMAX ? 1 : 2;
  float sums[SUMS] = {}, lost = 0;
  each_set(LONG, [&](Index, int) {
    float term = -lost;
    EACH(i, WIDTH) {
      const float x = held[i] - greatest[0], power = expf(x);
      if (MODE == LOG_SOFTMAX && x == 0) sums[SUMS - 1] += 1;
      else term += power;
      if (MODE == SOFTMAX && !LONG) held[i] = power;
    }
    const float sum = sums[0] + term;
    lost = (sum - sums[0]) - term, sums[0] = sum;  // This is Kahan summation.
  });
  team_reduce(sums, args.team, args.stride, [](float a, float b) { return a + b; });

  const float total = MODE == SOFTMAX ? 1 / sums[0] : log1pf(sums[0] + (sums[SUMS - 1] - 1));
  each_set(LONG, [&](Index offset, int count) {
    EACH(i, WIDTH) {
      const float x = held[i] - greatest[0];
      const float y = MODE == SOFTMAX ? (LONG ? expf(x) : held[i]) * total : x - total;
      if (i < count) dst[offset + i * step] = Dst(y);
    }
  });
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
  Index outer = team_index(args.team, args.stride);
  const bool in_range = outer < args.items;
  const Index inner = unravel(outer, args.inner);
  const Index first = MODE == LRN ? unravel(outer, (args.size + WIDTH - 1) / WIDTH) * WIDTH : 0;
  const Index start = outer * args.size * args.inner + inner;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (MODE != LRN) softmax(args, args.src + start, args.dst + start, in_range ? args.size : 0);
  else if (in_range) lrn(args, args.src + start, args.dst + start, first);
}
