// This kernel computes softmax or LRN along the middle axis of an (outer, size, inner) array. A
// line is the `size` elements at one (outer, inner) position.
//
// Tiling: for softmax, a line goes to one work-item or, if SHARED, to a work-group whose size is a
// power of two up to GROUP. The line is read three times: for the maximum, the sum and the results.
// For LRN, a work-item handles WIDTH elements of a line.
//
// Contract: the kernel reads only `src`, and writes all of `dst`.
#include "common/elements.clh"

#from opkernels._kernels.normalise.problem import MODES
#from opkernels._kernels.normalise.accelerators import Arguments
#define SHARED (GROUP > 1)

// Return the sum or the maximum over a line's work-items. All of them get an identical result.
INLINE float reduce_line(float value, bool adding, local float* shared) {
  if (!SHARED) return value;
  const int id = get_local_id(0);
  shared[id] = value;
  for (int stride = get_local_size(0) / 2; stride; stride /= 2) {
    barrier(CLK_LOCAL_MEM_FENCE);
    if (id < stride) {
      const float a = shared[id], b = shared[id + stride];
      shared[id] = adding ? a + b : MAXIMUM_OF(a, b);
    }
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  return shared[0];
}

// Load WIDTH elements of a line, starting at `first`. Positions outside the line read as zero.
INLINE Floats load_padded(global const Src* src, long start, long first, constant Arguments* s) {
  if (first >= 0) return load_run(src, start + first * s->inner, s->inner, s->size - first);
  float lanes[WIDTH];
  EACH(i, WIDTH) {
    const long at = first + i;
    lanes[i] = at >= 0 && at < s->size ? load_one(src, start + at * s->inner) : 0.0f;
  }
  return LOAD(lanes);
}

kernel void normalise(RESULT(dst), INPUT(src), constant Arguments* s) {
  local float shared[3][GROUP];
  long outer = SHARED ? get_group_id(0) : get_global_id(0);
  if (!SHARED && outer >= s->items) return;
  const long inner = unravel(&outer, s->inner);
  const long run = MODE == LRN ? unravel(&outer, (s->size + WIDTH - 1) / WIDTH) * WIDTH : 0;
  src_at += outer * s->size * s->inner + inner, dst_at += outer * s->size * s->inner + inner;

  if (MODE == LRN) {
    Floats squares = 0.0f;
    for (long j = -s->before; j <= s->after; ++j) {
      const Floats x = load_padded(src, src_at, run + j, s);
      squares += x * x;
    }
    const Floats base = s->bias + s->gain * squares, root = rsqrt(base);
    // Published networks use the powers -0.5 and -0.75, which need only square roots.
    Floats factor = root;
    if (s->power == -0.75f) factor *= sqrt(root);
    else if (s->power != -0.5f) factor = exp(s->power * log(base));
    float lanes[WIDTH];
    STORE(load_padded(src, src_at, run, s) * factor, lanes);
    EACH(i, WIDTH) if (run + i < s->size) store_one(lanes[i], dst, dst_at + (run + i) * s->inner);
    return;
  }

  const long first = SHARED ? get_local_id(0) : 0, step = SHARED ? get_local_size(0) : 1;
  float line_max = -INFINITY, rest = 0, error = 0, max_count = 0;
  for (long i = first; i < s->size; i += step) {
    const float x = load_one(src, src_at + i * s->inner);
    line_max = MAXIMUM_OF(line_max, x);
  }
  line_max = reduce_line(line_max, false, shared[0]);
  // A line may be long, so this uses Kahan summation. Elements equal to the maximum are counted
  // separately, so that log1p keeps full precision when the log-softmax is close to 0.
  for (long i = first; i < s->size; i += step) {
    const float x = load_one(src, src_at + i * s->inner) - line_max;
    const float term = (x == 0 ? 0 : exp(x)) - error, sum = rest + term;
    error = (sum - rest) - term, rest = sum, max_count += x == 0;
  }
  rest = reduce_line(rest, true, shared[1]);
  rest += reduce_line(max_count, true, shared[2]) - 1;
  const float total = MODE == SOFTMAX ? 1 / (1 + rest) : log1p(rest);
  for (long i = first; i < s->size; i += step) {
    const float x = load_one(src, src_at + i * s->inner) - line_max;
    store_one(MODE == SOFTMAX ? exp(x) * total : x - total, dst, dst_at + i * s->inner);
  }
}
