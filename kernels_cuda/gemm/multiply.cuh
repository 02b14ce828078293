// This header multiplies two operands that are both given at run time, in any float format.
#include "common/numbers.cuh"
#include "ptx/mma.cuh"

// Accumulates one slice's products for 16 rows by two sets of 8 columns.
inline void multiply(float (&acc)[2][4], const unsigned (&a)[4], const unsigned (&b)[4]) {
  EACH(i, 2) {
    if constexpr (FORMAT == TF32X3) {
      // Tensor cores truncate as they accumulate, so they accumulate only one slice.
      const Tf32Parts x(a), y(b);
      float slice[4] = {};
      mma(slice, x.finite_high, y.low[i], y.low[i + 2]);
      mma(slice, x.low, y.finite_high[i], y.finite_high[i + 2]);
      mma(slice, x.high, y.high[i], y.high[i + 2]);
      EACH(j, 4) acc[i][j] += slice[j];
    } else {
      mma(acc[i], a, b[i], b[i + 2]);
    }
  }
}
