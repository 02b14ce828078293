// This header has the warp-level MMA, for every GPU with tensor cores. Turing has no TF32 or BF16.
#include "gemm/formats.cuh"

// Computes d += a b for 16 pixels, 8 channels and one slice.
template <typename Accumulator>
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
