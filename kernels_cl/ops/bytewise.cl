// This kernel runs a strided copy through a function of quantised tensors.
//
// Tiling: a work-item handles WIDTH consecutive columns. The host orders the axes with the
// fastest-varying first.
//
// Contract: the kernel reads and writes only the copy's elements.
#include "common/elements.clh"

#from opkernels._kernels.strided.copies import BYTE_FUNCTIONS
#from opkernels._kernels.strided.accelerators import ByteArguments, VIEWS
#include "common/quantised.clh"
#include "ops/runs.clh"

INLINE Floats load_second(global const STORAGE(SECOND)* array, long step, long count) {
  if (step == 1 && count >= WIDTH) return WIDEN(SECOND, LOAD(array));
  float lanes[WIDTH];
  EACH(i, WIDTH) lanes[i] = i < count ? WIDEN_ONE(SECOND, array[i * step]) : 0.0f;
  return LOAD(lanes);
}

kernel void bytewise(RESULT(dst), INPUT(first), global const STORAGE(SECOND)* second, long second_at,
                     global const uchar* table, constant ByteArguments* args) {
  long at[VIEWS] = {dst_at, first_at, second_at};
  const long count = locate_run(&args->runs, at);
  if (count <= 0) return;

  const Arithmetic a = args->arithmetic;
  Floats x = load_run(first, at[1], args->runs.column_steps[1], count), y = 0.0f;
  if (FUNCTION == ADD || FUNCTION == MULTIPLY) y = load_second(second + at[2], args->runs.column_steps[2], count);
  if (FUNCTION == LOOKUP) x = looked_up(table, x);
  if (FUNCTION == ADD) x = added(x, y, a);
  if (FUNCTION == MULTIPLY) x = rounded((x - (float)a.x_zero) * (y - (float)a.y_zero) * a.x_factor, a.rounding);
  if (FUNCTION == QUANTISE) x = rounded(divided(x, a.x_factor, args->reciprocal), a.rounding);
  if (FUNCTION == DEQUANTISE) x = (x - (float)a.x_zero) * a.x_factor;
  store_run(x, dst, at[0], count);
}
