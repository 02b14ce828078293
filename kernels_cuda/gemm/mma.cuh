// This header has the warp-level MMA, for every GPU with tensor cores. Turing has no TF32 or BF16.
#include "ptx/shared.cuh"
#include "gemm/tensor.cuh"

// Computes d += a b for 16 pixels, 8 channels and one slice.
inline void mma(Accumulator* d, const unsigned (&a)[4], unsigned b0, unsigned b1) {
#define MMA(SHAPE_AND_TYPES, KIND)                                                                     \
  asm("mma.sync.aligned." SHAPE_AND_TYPES " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"     \
      : KIND(d[0]), KIND(d[1]), KIND(d[2]), KIND(d[3])                                                 \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
#if FORMAT == TF32 || FORMAT == TF32X3
  MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
#elif FORMAT == BF16
  MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
#elif __CUDA_ARCH__ >= 800 && FORMAT == FP16
  MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
#elif __CUDA_ARCH__ >= 800
  MMA("m16n8k32.row.col.s32.u8.s8.s32", "+r");
#elif FORMAT == FP16
#pragma unroll
  for (int i = 0; i < 4; i += 2)
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[i]), "r"(a[i + 1]), "r"(i ? b1 : b0));
#else
#pragma unroll
  for (int i = 0; i < 4; ++i)
    asm("mma.sync.aligned.m8n8k16.row.col.s32.u8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+r"(d[i % 2 * 2]), "+r"(d[i % 2 * 2 + 1]) : "r"(a[i]), "r"(i / 2 ? b1 : b0));
#endif
}

// Tensor cores truncate float32 to TF32, so adding half a TF32 ulp first makes them round. Values
// that would round to Inf are left alone. Adding zero canonicalises a NaN, so that it is still NaN
// once truncated.
inline unsigned rounded_for_tf32(unsigned bits) {
  const float value = __uint_as_float(bits);
  return fabsf(value) < 3.4e38f ? bits + 0x1000 : __float_as_uint(value + 0.0f);
}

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
