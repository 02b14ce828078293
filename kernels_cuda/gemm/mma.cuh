// This header multiplies a slice of inputs by packed weights, with the warp-level MMA.
#include "ptx/mma.cuh"
#include "ptx/shared.cuh"
#include "gemm/tensor.cuh"

// Accumulates one slice's products. `weights` is the shared-memory address of N of its channels.
template <int M, int N>
inline void multiply(Fragment<N> (&fragments)[M], unsigned (&inputs)[M][4], unsigned weights) {
  Tf32Parts parts[M];
#pragma unroll
  for (int m = 0; m < M; ++m) {
#pragma unroll
    for (int i = 0; FORMAT == TF32 && i < 4; ++i) inputs[m][i] = rounded_for_tf32(inputs[m][i]);
    if (FORMAT == TF32X3) parts[m] = Tf32Parts(inputs[m]);
    if (FORMAT == OFFSET_INT8) mma(fragments[m].input_sums, inputs[m], 0x01010101, 0x01010101);
  }
#pragma unroll
  for (int n = 0; n < N; n += 16) {
    unsigned highs[4], lows[4];
    load_matrices(highs, weights + n * SLICE + threadIdx.x % 32 * 16);
    if (FORMAT == TF32X3)
      load_matrices(lows, weights + PLANE_BYTES + n * SLICE + threadIdx.x % 32 * 16);
#pragma unroll
    for (int i = 0; i < 2 * M; ++i) {
      const int m = i / 2, b = i % 2 * 2;
      Accumulator* acc = fragments[m].acc + n / 2 + 2 * b;
      // Tensor cores truncate as they accumulate, so for TF32X3 they accumulate only one slice.
      if (FORMAT == TF32X3) {
        Accumulator slice[4] = {};
        mma(slice, parts[m].finite_high, lows[b], lows[b + 1]);
        mma(slice, parts[m].low, highs[b], highs[b + 1]);
        mma(slice, parts[m].high, highs[b], highs[b + 1]);
#pragma unroll
        for (int j = 0; j < 4; ++j) acc[j] += slice[j];
      } else {
        mma(acc, inputs[m], highs[b], highs[b + 1]);
      }
    }
  }
}
