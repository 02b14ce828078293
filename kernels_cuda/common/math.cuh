// This header has the scalar primitives that CUDA lacks, and the epilogue's activation.
// opkernels/_backends/scalar_code.py generates the scalar functions in terms of these primitives.
#include "common/numbers.cuh"

#if DOUBLES
using Real = double;
#else
using Real = float;
#endif
#define INFINITE __uint_as_float(0x7F800000)

// Unlike fmaxf and fminf, `maximum` and `minimum` propagate a NaN from either operand.
inline float maximum(float x, float y) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
#else
  return y > x || y != y ? y : x;
#endif
}
inline float minimum(float x, float y) { return y < x || y != y ? y : x; }

// `fast_exp` and `fast_reciprocal` each use one instruction of the special function units, and
// flush subnormal numbers to zero.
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
// Applies an activation to the values. `selector` picks one of those compiled into this build, and
// `slope(i)` returns the activation's slope for value i.
template <int N, typename Slope>
inline void apply_activation(int selector, Real (&values)[N], Slope slope) {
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
