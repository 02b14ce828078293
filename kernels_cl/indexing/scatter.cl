// This kernel scatters updates into a copy of `src`. Its elements are floats of type SRC, which are
// combined in float32, or else integers of type WORD.
//
// Tiling: a work-item writes `chunk` elements. It finds its first row among the sorted rows by
// bisection, and applies each row's updates in order, so there are no atomics and no race.
//
// Contract: the kernel writes all of `dst`, and reads only updates that exist.
#include "indexing/indexing.clh"

#ifdef WORD
typedef WORD Stored;
typedef WORD Value;
typedef ulong Wrapping;
#define VALUE_OF(stored) (stored)
#define STORED(value) (value)
#else
typedef Src Stored;
typedef float Value;
typedef float Wrapping;
#define VALUE_OF(stored) WIDEN_ONE(SRC, stored)
#define STORED(value) NARROW_ONE(SRC, value)
#endif

#from opkernels._kernels.indexing.scatter import Arguments, REDUCTIONS

INLINE Value combine(int reduction, Value x, Value y) {
  if (reduction == ADD || reduction == MEAN) return (Wrapping)x + (Wrapping)y;
  if (reduction == MUL) return (Wrapping)x * (Wrapping)y;
  return reduction == NONE || y != y || (reduction == MAX ? y > x : y < x) ? y : x;
}

INLINE Value mean(Value sum, Value terms) {
#ifdef WORD
  return sum / terms - (sum % terms < 0);
#else
  return sum / terms;
#endif
}

kernel void scatter(ARRAY(Stored, dst), ARRAY(const Stored, src), ARRAY(const long, rows),
                    ARRAY(const long, order), ARRAY(const Stored, updates), constant Arguments* args) {
  constant Sizes* s = &args->sizes;
  const long first = get_global_id(0) * s->chunk, end = min(first + s->chunk, s->elements);
  long row = first, column = unravel(&row, s->run), low = 0;
  for (long high = s->updates; low < high;) {
    const long middle = (low + high) / 2;
    if (rows[rows_at + middle] < row) low = middle + 1;
    else high = middle;
  }
  for (long at = first; at < end; ++at) {
    Value value = VALUE_OF(src[src_at + at]), terms = 1;
    long i = low;
    for (; i < s->updates && rows[rows_at + i] == row; ++i) {
      const long update = order[order_at + i];
      if (update >= 0 && update < s->updates)
        value = combine(s->reduction, value, VALUE_OF(updates[updates_at + update * s->run + column])), ++terms;
    }
    if (s->reduction == MEAN) value = mean(value, terms);
    dst[dst_at + at] = STORED(value);
    if (++column == s->run) column = 0, ++row, low = i;
  }
}
