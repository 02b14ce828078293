// This kernel turns rows of numbers into the rows of a table: see opkernels/_kernels/tables.py.
//
// Tiling: a work-item computes one row, in float64.
//
// Contract: the host defines DOUBLES or else SRC, and DST, INPUTS, OUTPUTS and FORMULA. The device has
// float64.
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#define WIDTH 1
#include "common/expression.clh"

#from opkernels._kernels.tables import Arguments

#if DOUBLES
typedef double Input;
#define WIDENED(x) (x)
#else
typedef STORAGE(SRC) Input;
#define WIDENED(x) (sizeof(Input) == 2 ? (double)WIDEN_ONE(SRC, x) : (double)(x))
#endif
#define NUMBER(i) WIDENED(src[src_at + index * INPUTS + i])
#define SIZE(name) (double)args->name

kernel void table(global STORAGE(DST)* dst, long dst_at, global const Input* src, long src_at,
                  constant Arguments* args) {
  const long index = get_global_id(0);
  if (index >= args->rows) return;
  global STORAGE(DST)* row = dst + dst_at + index * OUTPUTS;
  FORMULA
}
