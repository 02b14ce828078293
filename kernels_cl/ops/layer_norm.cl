// This kernel runs layer normalisation and its relatives on the rows of a matrix.
//
// Tiling: a row goes to a team, whose members take runs of WIDTH elements in turn. It is read once from
// memory and then again from the cache. A layer norm's first pass estimates the mean. Its second sums
// the deviations as well as their squares, which corrects the estimate, so that nothing cancels.
//
// Contract: WIDTH more floats follow `vectors`. The kernel writes all of `dst`.
#include "ops/prescale.clh"

#from opkernels._kernels.norm.problem import KINDS
#from opkernels._kernels.norm.accelerators import LayerArguments

#define SPAN 32  // A member sums this many runs at a time, to keep the rounding error small.

// Returns a member's sum of the deviations from `centre`, and that of their squares or sizes.
INLINE float2 sums_of(global const Src* src, long start, long first, long end, int step, float centre, float prescale) {
  float2 sums = 0.0f, lost = 0.0f;
  for (long span = first; span < end; span += SPAN * step) {
    Floats totals = 0.0f, sizes = 0.0f;
    for (long i = span; i < min(span + SPAN * step, end); i += step) {
      Floats d = (load_run(src, start + i, 1, end - i) - centre) * prescale;
      if (end - i < WIDTH) d = LANE < (int)(end - i) ? d : (Floats)0.0f;
      totals += d, sizes += MODE == L1 ? fabs(d) : d * d;
    }
    // This is Kahan summation, which must not turn an infinite sum into a NaN.
    const float2 term = (float2)(lane_sum(totals), lane_sum(sizes)) - lost, next = sums + term;
    lost = isfinite(next) ? (next - sums) - term : (float2)0.0f, sums = next;
  }
  return sums;
}

kernel void layer_norm(RESULT(dst), INPUT(src), global const float* vectors, constant LayerArguments* s) {
  local float2 exchange[GROUP];
  local int flag;
  long row = get_global_id(0);
  const long first = unravel(&row, s->team) * WIDTH, start = row * s->columns;
  const long end = row < s->rows ? s->columns : 0;
  const int stride = s->team * WIDTH;

  const bool floored = MODE == L1 || MODE == L2;
  // Starting from the first value makes a constant row's mean exact.
  float mean = MODE == LAYER && end ? WIDEN_ONE(SRC, src[src_at + start]) : 0, prescale = 1, excess = 0, norm = 0;
  // Pass 0 estimates the mean, pass 1 measures the row, and pass 2 does so again with a prescale.
  for (int pass = MODE != LAYER; pass < 3; ++pass) {
    if (pass == 1) mean += excess;
    if (pass == 2 && !any_in_group((prescale = PRESCALE_FOR(norm)) != 1, &flag)) break;
    float2 sums = sums_of(src, src_at + start, first, end, stride, mean, prescale);
    TEAM_REDUCE(sums, s->team, 1, PLUS, exchange)
    sums *= s->weight, excess = MODE == LAYER ? sums.x : 0;
    const float spread = sums.y - excess * excess, epsilon = s->epsilon * prescale;
    const float size = MODE == L1 ? spread : sqrt(spread);
    norm = floored ? MAXIMUM_OF(size, epsilon) : sqrt(MAXIMUM_OF(spread, 0.0f) + epsilon * prescale);
  }
  const float gain = floored && norm == 0 ? 0 : 1 / norm;
  for (long i = first; i < end; i += stride) {
    const Floats y = ((load_run(src, src_at + start + i, 1, end - i) - mean) * prescale - excess) * gain;
    store_run(y * LOAD(vectors + i) + LOAD(vectors + end + i), dst, dst_at + start + i, end - i);
  }
}
