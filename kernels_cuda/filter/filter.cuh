// This header has what the filter kernels share: the padded source, and the rounding of results.
//
// The host defines SRC and DST, DOUBLES for float64 sums, and ROUNDING.
#include "common/border.cuh"
#include "common/elements.cuh"

#from opkernels._kernels.filter.gpu.structs import ROUNDINGS, Arrays

// Returns the number whose bits the host has given.
inline Real number(Index bits) { return DOUBLES ? Real(__longlong_as_double(bits)) : Real(__int_as_float(bits)); }

template <typename T>
inline Real widen(T x) { return x; }
inline Real widen(Float16 x) { return float(x); }
inline Real widen(BFloat16 x) { return float(x); }
inline Real widen(Bool x) { return x.bits != 0; }

// Returns the offset of a row of the padded source, or -1 if it is all fill.
inline Index find_row(const Arrays& a, Index outer, int z, int y) {
  z = bordered(z, a.z.size, a.z.border), y = bordered(y, a.y.size, a.y.border);
  return min(z, y) < 0 ? -1 : ((outer * a.z.size + z) * a.y.size + y) * a.x.size * a.inner;
}

// Returns the offset of one input in such a row, or -1 if it is fill.
inline Index find_input(const Arrays& a, Index row, int x, Index channel) {
  x = bordered(x, a.x.size, a.x.border);
  return row < 0 || x < 0 ? -1 : row + x * a.inner + channel;
}

inline Real input_at(const Arrays& a, const Src* src, Index offset) {
  return (offset < 0 ? number(a.fill) : widen(src[offset])) * number(a.headroom);
}

inline Real input(const Arrays& a, const Src* src, Index row, int x, Index channel) {
  return input_at(a, src, find_input(a, row, x, channel));
}

// Returns the offset of a row of the result.
inline Index find_result(const Arrays& a, Index outer, int z, int y) {
  return ((outer * a.z.out + z) * a.y.out + y) * a.x.out * a.inner;
}

inline Dst rounded(const Arrays& a, Real x) {
#if ROUNDING == NEAREST
  return x == x ? Dst(rint(x < number(a.least) ? number(a.least) : x > number(a.most) ? number(a.most) : x)) : 0;
#elif ROUNDING == TO_FLOAT
  return sizeof(Dst) == 2 ? Dst(float(x)) : Dst(x);
#else
  const Index whole = fabs(x) < Real(0x1p63) ? Index(x) : 0;
  return Dst(ROUNDING == TO_BOOL ? whole != 0 : whole);
#endif
}

// Divides a sum by its pass's divisor. A division would dominate a small filter's time.
inline Real divided(Real sum, Real divisor) { return divisor == 1 ? sum : sum / divisor; }

inline Dst finished(const Arrays& a, Real sum, Index divisor) {
  return rounded(a, divided(sum, divisor * number(a.headroom)) + number(a.delta));
}

// Adds one term to a sum. With STRICT, the product is rounded on its own, as SciPy's is.
inline Real with_term(Real sum, Real x, Real mirror, Real sign, Real weight) {
#if STRICT
  return sum + __dmul_rn(x + sign * mirror, weight);
#else
  return sum + x * weight;
#endif
}
