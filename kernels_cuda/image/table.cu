// This kernel turns rows of numbers into the rows of a table: see opkernels/_kernels/tables.py.
//
// Tiling: a thread computes one row, in float64.
//
// Contract: the host defines DOUBLES or else SRC, and DST, INPUTS, OUTPUTS and FORMULA.
#include "common/expression.cuh"
#include "ptx/dependent.cuh"

#if DOUBLES
using Input = double;
#else
using Input = SRC;
#endif
using Result = DST;

#from opkernels._kernels.tables import Arguments

template <typename T>
inline double widened(T x) {
  if constexpr (sizeof(T) == 2) return float(x);
  else return x;
}

#define NUMBER(i) widened(args.src[index * INPUTS + i])
#define SIZE(name) double(args.name)

extern "C" __global__ void table(const __grid_constant__ Arguments args) {
  const Index index = (Index)blockIdx.x * blockDim.x + threadIdx.x;
  wait_for_previous_kernel();
  if (index >= args.rows) return;
  Result* row = args.dst + index * OUTPUTS;
  FORMULA
}
