// This kernel runs a strided copy through a chain of elementwise ops.
//
// Tiling: a work-item handles WIDTH consecutive columns. It interprets the chain at run time, so
// one build serves every chain. The host orders the axes with the fastest-varying first.
//
// Contract: the kernel reads and writes only the copy's elements.
#include "common/elements.clh"

#from opkernels._kernels.strided.accelerators import Arguments, VIEWS, DTYPE_CODES
#include "ops/runs.clh"

INLINE Real apply(int function, Real x, Real y) {
#define CASE(NUMBER, STATEMENTS) case NUMBER: { STATEMENTS break; }
  switch (function) { FUNCTION_CASES }
  return x;
}

// This is `load_run`, for a source that may be float32 among 16-bit ones.
INLINE Floats load_view(global const Src* array, long at, long step, long count, int dtype) {
  if (sizeof(Src) != 2 || dtype != FLOAT32) return load_run(array, at, step, count);
  global const float* floats = (global const float*)array + at;
  if (step == 0) return *floats;
  if (step == 1 && count >= WIDTH) return LOAD(floats);
  float lanes[WIDTH];
  EACH(i, WIDTH) lanes[i] = i < count ? floats[i * step] : 0.0f;
  return LOAD(lanes);
}

kernel void strided(RESULT(dst), INPUT(a), INPUT(b), INPUT(c), INPUT(d), constant Arguments* args) {
  long at[VIEWS] = {dst_at, a_at, b_at, c_at, d_at};
  const long count = locate_run(&args->runs, at);
  if (count <= 0) return;

  Floats values = load_view(a, at[1], args->runs.column_steps[1], count, args->dtypes[1]);
  for (int op = 0; op < args->ops; ++op) {
    const int v = args->operand_views[op];
    Floats other = args->values[op];
    if (v)
      other = load_view(v == 2 ? b : v == 3 ? c : d, v == 2 ? at[2] : v == 3 ? at[3] : at[4],
                        args->runs.column_steps[v], count, args->dtypes[v]);
    values = apply(args->functions[op], values, other);
  }
  store_run(values, dst, at[0], count);
}
