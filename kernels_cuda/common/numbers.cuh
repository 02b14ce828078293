// Number formats and short vectors. The toolkit's headers are not used, so users need none.

struct Half {
  unsigned short bits;
  Half() = default;
  explicit Half(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  explicit operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};

using Byte = unsigned char;
using Word = unsigned short;
using Index = long long;  // of an element in an array, which may have more than 2^31

// N values that move in as few accesses as their size allows, up to 16 bytes each.
template <typename T, int N>
struct alignas((sizeof(T) * N & -(sizeof(T) * N)) > 16 ? 16 : sizeof(T) * N & -(sizeof(T) * N)) Pack {
  T at[N];
};

template <int N>
inline Pack<float, N> narrow(const float (&values)[N], float) {
  Pack<float, N> pack;
#pragma unroll
  for (int i = 0; i < N; ++i) pack.at[i] = values[i];
  return pack;
}

template <int N>
inline Pack<Half, N> narrow(const float (&values)[N], Half) {
  Pack<Half, N> pack;
#if __CUDA_ARCH__ >= 800
  if constexpr (N % 2 == 0) {
#pragma unroll
    for (int i = 0; i < N; i += 2)
      asm("cvt.rn.f16x2.f32 %0, %2, %1;"
          : "=r"(reinterpret_cast<unsigned&>(pack.at[i])) : "f"(values[i]), "f"(values[i + 1]));
  } else
#endif
  {
#pragma unroll
    for (int i = 0; i < N; ++i) pack.at[i] = Half(values[i]);
  }
  return pack;
}

// Unlike fmaxf, this keeps a NaN.
inline float at_least(float value, float bound) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(bound));
  return value;
#else
  return value < bound ? bound : value;
#endif
}

// Four bytes, each saturated.
inline unsigned saturated(int a, int b, int c, int d) {
  unsigned word;
  asm("{.reg .b32 high; cvt.pack.sat.u8.s32.b32 high, %4, %3, 0;"
      " cvt.pack.sat.u8.s32.b32 %0, %2, %1, high;}"
      : "=r"(word) : "r"(a), "r"(b), "r"(c), "r"(d));
  return word;
}

template <int N>
inline Pack<Byte, N> narrow(const int (&values)[N], Byte) {
  Pack<Byte, N> pack;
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

// Divides numbers below 2^31 in three instructions. opkernels/_backends/cuda/arguments.py makes one.
struct Divisor {
  unsigned value, magic, shift;
  operator unsigned() const { return value; }
};
inline unsigned operator/(unsigned dividend, const Divisor& by) {
  return __umulhi(2 * dividend, by.magic) >> by.shift;
}
inline unsigned operator%(unsigned dividend, const Divisor& by) {
  return dividend - dividend / by * by.value;
}
