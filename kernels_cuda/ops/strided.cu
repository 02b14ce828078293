// This kernel runs a strided copy through a chain of elementwise ops.
//
// Tiling: a thread handles WIDTH consecutive columns. It loads all its sources and then interprets
// the chain at run time, so one build serves every chain. The host orders the axes with the
// fastest-varying first.
//
// Contract: the kernel reads and writes only the copy's elements.
#include "common/elements.cuh"

#from opkernels._kernels.strided.accelerators import Arguments, VIEWS, DTYPE_CODES
#include "ops/runs.cuh"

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
  Index at[VIEWS];
  const Index count = locate_run(args.runs, at);
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (count <= 0) return;

  float runs[VIEWS][WIDTH] = {};
  EACH(v, VIEWS) {
    if (v == 0 || v >= args.runs.views) continue;
    const auto load = [&](const auto* src) {
      if (args.runs.aligned[v]) load_run(runs[v], src);
      else EACH(i, WIDTH) if (i < count) runs[v][i] = float(src[i * args.runs.column_steps[v]]);
    };
    if (sizeof(Src) == 2 && args.dtypes[v] == FLOAT32)
      load(reinterpret_cast<const float*>(args.sources[v - 1]) + at[v]);
    else load(args.sources[v - 1] + at[v]);
  }
  for (int op = 0; op < args.ops; ++op) {
    float other[WIDTH];
    EACH(i, WIDTH) other[i] = args.values[op];
    EACH(v, VIEWS) if (v > 1 && v == args.operand_views[op]) EACH(i, WIDTH) other[i] = runs[v][i];
    apply(args.functions[op], runs[1], other);
  }
  if (args.runs.aligned[0]) store_run(args.dst + at[0], runs[1]);
  else EACH(i, WIDTH) if (i < count) args.dst[at[0] + i] = Dst(runs[1][i]);
}
