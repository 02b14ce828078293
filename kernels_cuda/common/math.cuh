// The primitives of scalar functions that CUDA lacks, and the activation of an epilogue.
// opkernels/_backends/scalar_code.py writes the functions themselves in terms of these.
#include "common/numbers.cuh"

using Real = float;
#define INFINITE __uint_as_float(0x7F800000)

// Unlike fmaxf and fminf, these keep a NaN from either side.
inline float maximum(float x, float y) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
#else
  return y > x || y != y ? y : x;
#endif
}
inline float minimum(float x, float y) { return y < x || y != y ? y : x; }

// Each of these is one instruction of the special function units, and flushes subnormal numbers.
inline float fast_exp(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x * 1.44269504f));
  return result;
}
inline float fast_reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

#ifdef ACTIVATIONS
// Applies the build's activation number `selector` to the values. `slope(i)` is that of value i.
template <int N, typename Slope>
inline void apply_activation(int selector, float (&values)[N], Slope slope) {
#define CASE(NUMBER, STATEMENTS)                                                   \
  if (NUMBER + 1 == ACTIVATIONS || __builtin_expect(selector == NUMBER, true)) {   \
    EACH(i, N) {                                                                   \
      Real x = values[i];                                                          \
      [[maybe_unused]] const Real y = slope(i);                                    \
      STATEMENTS values[i] = x;                                                    \
    }                                                                              \
  } else
  ACTIVATION_CASES {}
#undef CASE
}
#endif
