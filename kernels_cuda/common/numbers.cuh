// This header defines the element types, under the names that the host gives them, and short
// vectors. It includes none of the CUDA toolkit's headers, so users need not install them.

struct Float16 {
  unsigned short bits;
  Float16() = default;
  explicit Float16(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  explicit operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};

struct BFloat16 {
  unsigned short bits;
  BFloat16() = default;
  explicit BFloat16(float value) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const unsigned word = __float_as_uint(value);
    bits = value != value ? 0x7FFF : (word + 0x7FFF + (word >> 16 & 1)) >> 16;
#endif
  }
  explicit operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};

using Float32 = float;
using Float64 = double;
using UInt8 = unsigned char;
using UInt16 = unsigned short;
using UInt32 = unsigned;
using UInt64 = unsigned long long;
using Int8 = signed char;
using Int16 = short;
using Int32 = int;
using Int64 = long long;
struct Bool {
  UInt8 bits;
  explicit Bool(bool value) : bits(value) {}
};
// An index is 64-bit because an array may have more than 2^31 elements.
using Index = long long;

// A pack is N values, aligned so that they move in as few accesses as their size allows. An access
// has at most 16 bytes.
template <typename T, int N>
struct alignas((sizeof(T) * N & -(sizeof(T) * N)) > 16 ? 16 : sizeof(T) * N & -(sizeof(T) * N)) Pack {
  T at[N];
};

#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

// Converts between any two floats. The 16-bit ones go through float32.
template <typename To, typename From>
inline To converted(From value) {
  if constexpr (sizeof(To) == 2 || sizeof(From) == 2) return To(float(value));
  else return value;
}

// From Ampere on, one instruction rounds two floats.
inline void narrow_pair(unsigned& word, float low, float high, Float16) {
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
}
inline void narrow_pair(unsigned& word, float low, float high, BFloat16) {
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
}

template <typename T, int N>
inline Pack<T, N> narrow(const float (&values)[N], T type) {
  Pack<T, N> pack;
  if constexpr (__CUDA_ARCH__ >= 800 && sizeof(T) == 2 && N % 2 == 0) {
    EACH(i, N / 2)
      narrow_pair(reinterpret_cast<unsigned&>(pack.at[2 * i]), values[2 * i], values[2 * i + 1], type);
  } else {
    EACH(i, N) pack.at[i] = T(values[i]);
  }
  return pack;
}

template <int N>
inline Pack<double, N> narrow(const double (&values)[N], double) {
  Pack<double, N> pack;
  EACH(i, N) pack.at[i] = values[i];
  return pack;
}

// Saturates four integers to uint8 and packs them into a word, with `a` in the lowest byte.
inline unsigned saturated(int a, int b, int c, int d) {
  unsigned word;
  asm("{.reg .b32 high; cvt.pack.sat.u8.s32.b32 high, %4, %3, 0;"
      " cvt.pack.sat.u8.s32.b32 %0, %2, %1, high;}"
      : "=r"(word) : "r"(a), "r"(b), "r"(c), "r"(d));
  return word;
}

template <int N>
inline Pack<UInt8, N> narrow(const int (&values)[N], UInt8) {
  Pack<UInt8, N> pack;
#pragma unroll
  for (int i = 0; i < N; i += N % 4 ? 1 : 4) {
    if constexpr (N % 4) pack.at[i] = min(max(values[i], 0), 255);
    else
      reinterpret_cast<unsigned&>(pack.at[i]) =
          saturated(values[i], values[i + 1], values[i + 2], values[i + 3]);
  }
  return pack;
}

inline bool is_finite(float value) { return fabsf(value) <= 3.40282347e38f; }

// Division by a Divisor is a multiplication and a shift, whose constants the host precomputes.
#from opkernels._backends.cuda.arguments import Divisor as DivisorFields
struct Divisor : DivisorFields {
  operator unsigned() const { return value; }
};
inline unsigned operator/(unsigned dividend, const Divisor& by) {
  return __umulhi(2 * dividend, by.magic) >> by.shift;
}
inline unsigned operator%(unsigned dividend, const Divisor& by) {
  return dividend - dividend / by * by.value;
}

// Returns `number % base`, and divides `number` by `base`.
inline unsigned unravel(unsigned& number, const Divisor& base) {
  const unsigned digit = number % base;
  return number = number / base, digit;
}
