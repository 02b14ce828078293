// This kernel runs one stage of a reduction or a scan along the middle axis of an (outer, size, inner)
// array. opkernels/_kernels/reduce/stages.py defines the stages.
//
// Tiling: a team has a run of WIDTH neighbouring lines, in one part of the axis. Its members take the
// positions in turn, BATCH at a time, and lie `stride` apart, so that neighbouring work-items read
// neighbouring runs. If `inner` is 1, a reduction's runs lie along the axis instead, and their lanes are
// combined at the end. In a scan, a team is one work-item.
//
// Contract: the kernel writes all of `dst`. `carries` may be null.
#include "ops/prescale.clh"

#from opkernels._kernels.reduce.problem import COMBINES, FUNCTIONS
#from opkernels._kernels.reduce.accelerators import Arguments, BATCH

#if WHOLE
typedef long Value;
typedef VECTOR(long) Values;
// Unsigned arithmetic wraps round, where a signed overflow would be undefined.
#define WRAPPING(a, operator, b) VECTOR(as_long)(VECTOR(as_ulong)(a) operator VECTOR(as_ulong)(b))
#define ABSOLUTE_OF(x) VECTOR(as_long)(abs(x))
#define IDENTITY s->identity
#define VALUES_OF VECTOR(convert_long)
#define VALUE_OF

INLINE Values combine(Values a, Values b) {
  if (MODE == ADD) return WRAPPING(a, +, b);
  return MODE == MULTIPLY ? WRAPPING(a, *, b) : MODE == GREATER ? max(a, b) : min(a, b);
}

INLINE Value finish(Value x, constant Arguments* s) {
  if (s->after == UNCHANGED) return x;
  if (s->after == AVERAGE) return x / max(s->divisor, 1L);
  if (x <= 0) return 0;
  if (s->after == LOGARITHM) return log((float)x);
  const ulong guess = sqrt((float)x), root = (guess + x / guess) / 2;  // This is Newton's step.
  return root - (root * root > x);
}

INLINE void write_run(Values values, global Dst* array, long at, long count, constant Arguments* s) {
  Value lanes[WIDTH];
  STORE(values, lanes);
  for (int i = 0; i < min(count, (long)WIDTH); ++i) array[at + i] = finish(lanes[i], s);
}
#else
typedef float Value;
typedef Floats Values;
#define WRAPPING(a, operator, b) (a operator b)
#define ABSOLUTE_OF fabs
#define IDENTITY (MODE == ADD ? 0 : MODE == MULTIPLY ? 1 : MODE == LESSER ? INFINITY : -INFINITY)
#define VALUES_OF(stored) WIDEN(SRC, stored)
#define VALUE_OF(stored) WIDEN_ONE(SRC, stored)

INLINE Values combine(Values a, Values b) {
  if (MODE == ADD) return a + b;
  if (MODE == MULTIPLY) return a * b;
  if (MODE == LESSER) return MINIMUM_OF(a, b);
  const Values greater = MAXIMUM_OF(a, b);
  return MODE == GREATER ? greater : greater + log1p(exp(a == b ? (Values)0.0f : -fabs(a - b)));
}

INLINE void write_run(Values x, global Dst* array, long at, long count, constant Arguments* s) {
  if (s->after == AVERAGE) x /= (float)s->divisor;
  else if (s->after != UNCHANGED && !PRESCALES) x = s->after == ROOT ? sqrt(x) : log(x);
  store_run(x, array, at, count);
}
#endif

// Loads the first `count` lanes, and fills the others.
INLINE Values read_run(global const Src* at, long count, Value fill) {
  if (count >= WIDTH) return VALUES_OF(LOAD(at));
  Value lanes[WIDTH];
  EACH(i, WIDTH) lanes[i] = i < count ? VALUE_OF(at[i]) : fill;
  return LOAD(lanes);
}

// Combines all the lanes into each of them.
INLINE Values folded(Values x) {
#if WIDTH == 16
  x = combine(x, x.s89abcdef01234567), x = combine(x, x.s45670123cdef89ab);
  x = combine(x, x.s23016745ab89efcd);
  return combine(x, x.s1032547698badcfe);
#else
  x = combine(x, x.s2301);
  return combine(x, x.s1032);
#endif
}

kernel void reduce(RESULT(dst), INPUT(src), global const Value* carries, long carries_at,
                   constant Arguments* s) {
  long outer = get_global_id(0);
  const long neighbour = unravel(&outer, s->stride), member = unravel(&outer, s->team);
  outer = outer * s->stride + neighbour;
  const long column = unravel(&outer, (s->inner + WIDTH - 1) / WIDTH) * WIDTH, lines = s->inner - column;
  const long result = outer * s->inner + column, first = unravel(&outer, s->parts) * s->span;
  const long start = outer * s->length + first + column;
  const long end = outer < s->outer ? min(s->span, s->length - first) : 0;
  Values total = IDENTITY;
#if SCAN
  Value lanes[WIDTH];
  EACH(i, WIDTH) lanes[i] = s->parts > 1 && end && i < lines ? carries[carries_at + result + i] : 0;
  for (long i = 0; i < end; i += s->inner) {
    const long at = start + (s->reverse ? end - s->inner - i : i);
    const Values next = combine(total, read_run(src + src_at + at, lines, 0));
    write_run(combine(LOAD(lanes), s->exclusive ? total : next), dst, dst_at + at, lines, s);
    total = next;
  }
#else
  local Values exchange[GROUP];
  local int flag;
  const bool along = s->inner == 1;
  const long pitch = along ? WIDTH : s->inner, jump = s->team * pitch;
  Values prescale = 1;
  for (int pass = 0; pass <= PRESCALES; ++pass) {
    total = IDENTITY;
    for (long from = member * pitch; from < end; from += BATCH * jump) {
      Values batch = IDENTITY;
      EACH(b, BATCH) if (from + b * jump < end) {
        const long i = from + b * jump;
        Values x = read_run(src + src_at + start + i, along ? end - i : lines, IDENTITY);
        if (PRESCALES) x *= prescale;
        if (MODE == ADD && s->before != UNCHANGED) x = s->before == SQUARE ? WRAPPING(x, *, x) : ABSOLUTE_OF(x);
        batch = combine(batch, x);
      }
      total = combine(total, batch);
    }
    TEAM_REDUCE(total, s->team, s->stride, combine, exchange)
    if (along) total = folded(total);
#if PRESCALES
    // The root is taken here, and not in `write_run`, since it decides the prescale.
    total = sqrt(total) / prescale, prescale = PRESCALE_FOR(total);
    const bool again = end && any(prescale != 1 && LANE < (int)min(lines, (long)WIDTH));
    if (pass || !any_in_group(again, &flag)) break;
#endif
  }
  if (outer < s->outer && !member) write_run(total, dst, dst_at + result, lines, s);
#endif
}
