// A strided copy, through a chain of functions.
//
// Tiling: an item takes a run of WIDTH columns, and interprets the chain, so one build serves every
// chain. The host orders the axes, fastest first.
//
// Contract: reads and writes only the copy's elements.
#include "common/elements.clh"

#from opkernels._kernels.strided.accelerators import Arguments, VIEWS

INLINE Real apply(int function, Real x, Real y) {
#define CASE(NUMBER, STATEMENTS) case NUMBER: { STATEMENTS break; }
  switch (function) { FUNCTION_CASES }
  return x;
}

kernel void strided(RESULT(dst), INPUT(a), INPUT(b), INPUT(c), INPUT(d), constant Arguments* args) {
  long rest = get_global_id(0), count = args->columns;
  if (rest >= args->items) return;
  long at[VIEWS] = {dst_at, a_at, b_at, c_at, d_at};
  EACH(w, VIEWS) at[w] += args->starts[w];
  for (int i = 0; i < args->axes; ++i) {
    constant Axis* axis = args->axis + i;
    const long index = i + 1 < args->axes ? take(&rest, axis->size) : rest;
    count -= index * axis->column;
    EACH(w, VIEWS) at[w] += index * axis->steps[w];
  }

  Floats values = load_run(a, at[1], args->column_steps[1], count);
  for (int op = 0; op < args->ops; ++op) {
    const int w = args->taken[op];
    Floats other = args->values[op];
    if (w)
      other = load_run(w == 2 ? b : w == 3 ? c : d, w == 2 ? at[2] : w == 3 ? at[3] : at[4],
                       args->column_steps[w], count);
    values = apply(args->functions[op], values, other);
  }
  store_run(values, dst, at[0], count);
}
