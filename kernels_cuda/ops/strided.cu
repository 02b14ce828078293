// A strided copy, through a chain of functions.
//
// Tiling: a thread takes a run of WIDTH columns. It loads all its sources, and then interprets the
// chain, so one build serves every chain. The host orders the axes, fastest first.
//
// Contract: reads and writes only the copy's elements.
#include "common/elements.cuh"


#from opkernels._kernels.strided.accelerators import Arguments, VIEWS

inline void apply(int function, float (&xs)[WIDTH], const float (&ys)[WIDTH]) {
#define CASE(NUMBER, STATEMENTS)             \
  case NUMBER:                               \
    EACH(i, WIDTH) {                         \
      Real x = xs[i];                        \
      [[maybe_unused]] const Real y = ys[i]; \
      STATEMENTS xs[i] = x;                  \
    }                                        \
    break;
  switch (function) { FUNCTION_CASES }
}

extern "C" __global__ void strided(const __grid_constant__ Arguments args) {
  Index rest = item_number(), count = args.columns, at[VIEWS];
  const bool wanted = rest < args.items;
  EACH(w, VIEWS) at[w] = args.starts[w];
  for (int a = 0; a < args.axes; ++a) {
    const Axis& axis = args.axis[a];
    const Index index = a + 1 < args.axes ? take(rest, axis.size) : rest;
    count -= index * axis.column;
    EACH(w, VIEWS) at[w] += index * axis.steps[w];
  }
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (!wanted) return;

  float runs[VIEWS][WIDTH] = {};
  EACH(w, VIEWS) {
    if (w == 0 || w >= args.views) continue;
    const Src* src = args.sources[w - 1] + at[w];
    if (args.aligned[w]) load_run(runs[w], src);
    else EACH(i, WIDTH) if (i < count) runs[w][i] = float(src[i * args.column_steps[w]]);
  }
  for (int op = 0; op < args.ops; ++op) {
    float other[WIDTH];
    EACH(i, WIDTH) other[i] = args.values[op];
    EACH(w, VIEWS) if (w > 1 && w == args.taken[op]) EACH(i, WIDTH) other[i] = runs[w][i];
    apply(args.functions[op], runs[1], other);
  }
  if (args.aligned[0]) store_run(args.dst + at[0], runs[1]);
  else EACH(i, WIDTH) if (i < count) args.dst[at[0] + i] = Dst(runs[1][i]);
}
