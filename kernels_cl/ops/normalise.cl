// Softmax and LRN along the lines of an (outer, size, inner) array.
//
// Tiling: a softmax's line goes to one item or, if SHARED, to a work-group, whose size is a power of
// two up to GROUP. It is read three times: for its maximum, its sum and its results. For LRN an item
// takes WIDTH elements of a line.
//
// Contract: reads only `src`, and writes all of `dst`.
#include "common/elements.clh"

#from opkernels._kernels.normalise.problem import MODES
#from opkernels._kernels.normalise.accelerators import Arguments

// Every item of the line gets the same bits.
INLINE float across_line(float value, bool adding, local float* shared) {
  if (!SHARED) return value;
  const int own = get_local_id(0);
  shared[own] = value;
  for (int apart = get_local_size(0) / 2; apart; apart /= 2) {
    barrier(CLK_LOCAL_MEM_FENCE);
    if (own < apart) {
      const float a = shared[own], b = shared[own + apart];
      shared[own] = adding ? a + b : MAXIMUM_OF(a, b);
    }
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  return shared[0];
}

// WIDTH elements of a line from `first` on, and zeros outside it.
INLINE Floats along(global const Src* src, long start, long first, constant Arguments* s) {
  if (first >= 0) return load_run(src, start + first * s->inner, s->inner, s->size - first);
  float lanes[WIDTH];
  EACH(i, WIDTH) {
    const long at = first + i;
    lanes[i] = at >= 0 && at < s->size ? load_one(src, start + at * s->inner) : 0.0f;
  }
  return LOAD(lanes);
}

kernel void normalise(RESULT(dst), INPUT(src), constant Arguments* s) {
  local float shared[3][SHARED ? GROUP : 1];
  long outer = SHARED ? get_group_id(0) : get_global_id(0);
  if (!SHARED && outer >= s->items) return;
  const long inner = take(&outer, s->inner);
  const long run = MODE == LRN ? take(&outer, (s->size + WIDTH - 1) / WIDTH) * WIDTH : 0;
  src_at += outer * s->size * s->inner + inner, dst_at += outer * s->size * s->inner + inner;

  if (MODE == LRN) {
    Floats sums = 0.0f;
    for (long j = -s->before; j <= s->after; ++j) {
      const Floats x = along(src, src_at, run + j, s);
      sums += x * x;
    }
    const Floats base = s->bias + s->gain * sums, root = rsqrt(base);
    Floats factor = root;  // roots serve the two powers that published networks use
    if (s->power == -0.75f) factor *= sqrt(root);
    else if (s->power != -0.5f) factor = exp(s->power * log(base));
    float lanes[WIDTH];
    STORE(along(src, src_at, run, s) * factor, lanes);
    EACH(i, WIDTH) if (run + i < s->size) store_one(lanes[i], dst, dst_at + (run + i) * s->inner);
    return;
  }

  const long first = SHARED ? get_local_id(0) : 0, step = SHARED ? get_local_size(0) : 1;
  float most = -INFINITY, rest = 0, lost = 0, maxima = 0;
  for (long i = first; i < s->size; i += step) {
    const float x = load_one(src, src_at + i * s->inner);
    most = MAXIMUM_OF(most, x);
  }
  most = across_line(most, false, shared[0]);
  // Kahan's sum, as a line may be long. The maxima are counted apart, so that a logarithm close to 0
  // keeps its digits.
  for (long i = first; i < s->size; i += step) {
    const float x = load_one(src, src_at + i * s->inner) - most;
    const float term = (x == 0 ? 0 : exp(x)) - lost, sum = rest + term;
    lost = (sum - rest) - term, rest = sum, maxima += x == 0;
  }
  rest = across_line(rest, true, shared[1]);
  rest += across_line(maxima, true, shared[2]) - 1;
  const float total = MODE == SOFTMAX ? 1 / (1 + rest) : log1p(rest);
  for (long i = first; i < s->size; i += step) {
    const float x = load_one(src, src_at + i * s->inner) - most;
    store_one(MODE == SOFTMAX ? exp(x) * total : x - total, dst, dst_at + i * s->inner);
  }
}
