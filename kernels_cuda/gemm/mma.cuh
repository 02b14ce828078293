// A warp's matrix products, for every card with tensor cores. Turing has no TF32 or BF16.
#include "ptx/shared.cuh"
#include "gemm/tensor.cuh"

// d += a b, for 16 pixels, 8 channels and a slice.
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

// Tensor cores cut the last bits off, so half a step rounds. Not where that would give Inf; and
// adding zero moves a NaN's mark into the bits that stay.
inline unsigned rounded_for_tf32(unsigned bits) {
  const float value = __uint_as_float(bits);
  return fabsf(value) < 3.4e38f ? bits + 0x1000 : __float_as_uint(value + 0.0f);
}

// Adds a slice's products. `weights` is where N of its channels start in shared memory.
template <int M, int N>
inline void multiply(Fragment<N> (&fragments)[M], unsigned (&inputs)[M][4], unsigned weights) {
  Parts parts[M];
#pragma unroll
  for (int m = 0; m < M; ++m) {
#pragma unroll
    for (int i = 0; FORMAT == TF32 && i < 4; ++i) inputs[m][i] = rounded_for_tf32(inputs[m][i]);
    if (FORMAT == TF32X3) parts[m] = Parts(inputs[m]);
    if (FORMAT == OFFSET_INT8) mma(fragments[m].inputs, inputs[m], 0x01010101, 0x01010101);
  }
#pragma unroll
  for (int n = 0; n < N; n += 16) {
    unsigned heads[4], tails[4];
    load_matrices(heads, weights + n * SLICE + threadIdx.x % 32 * 16);
    if (FORMAT == TF32X3)
      load_matrices(tails, weights + PLANE_BYTES + n * SLICE + threadIdx.x % 32 * 16);
#pragma unroll
    for (int i = 0; i < 2 * M; ++i) {
      const int m = i / 2, b = i % 2 * 2;
      Accumulator* sums = fragments[m].sums + n / 2 + 2 * b;
      if (FORMAT == TF32X3) {  // tensor cores truncate their sums, so these stay short
        Accumulator slice[4] = {};
        mma(slice, parts[m].finite_head, tails[b], tails[b + 1]);
        mma(slice, parts[m].tail, heads[b], heads[b + 1]);
        mma(slice, parts[m].head, heads[b], heads[b + 1]);
#pragma unroll
        for (int j = 0; j < 4; ++j) sums[j] += slice[j];
      } else {
        mma(sums, inputs[m], heads[b], heads[b + 1]);
      }
    }
  }
}
