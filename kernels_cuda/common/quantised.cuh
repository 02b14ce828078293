// This header has the arithmetic of quantised tensors, which opkernels/_core/quantised.py defines.
// The including file declares Arithmetic and Rounding.

// Converting between floats and integers is slow, so these add ROUNDER and read the low bits.
constexpr float ROUNDER = 0x1.8p23f;

inline float centred(int byte, int zero_point) {
  return __int_as_float(__float_as_int(ROUNDER) + byte - zero_point) - ROUNDER;
}
inline float centred(float value, int) { return value; }

inline int rounded(float value, const Rounding& r) {
  value = fminf(fmaxf(value, r.least - r.zero_point), r.most - r.zero_point);
  return __float_as_int(value + ROUNDER) - __float_as_int(ROUNDER) + r.zero_point;
}
