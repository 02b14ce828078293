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
  asm("{.reg .b32 high; cvt.pack.sat.u8.s32.b32 high, %4, %3, 0; cvt.pack.sat.u8.s32.b32 %0, %2, %1, high;}"
      : "=r"(word) : "r"(a), "r"(b), "r"(c), "r"(d));
  return word;
}

template <int N>
inline Pack<Byte, N> narrow(const int (&values)[N], Byte) {
  Pack<Byte, N> pack;
#pragma unroll
  for (int i = 0; i < N; i += N % 4 ? 1 : 4) {
    if constexpr (N % 4) pack.at[i] = min(max(values[i], 0), 255);
    else reinterpret_cast<unsigned&>(pack.at[i]) = saturated(values[i], values[i + 1], values[i + 2], values[i + 3]);
  }
  return pack;
}

inline bool is_finite(float value) { return fabsf(value) <= 3.40282347e38f; }

// Keeps the compiler from moving work on a value past this point, or sharing it with work before.
inline void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
inline void pin(int& value) { asm volatile("" : "+r"(value)::"memory"); }
inline void pin(unsigned& value) { asm volatile("" : "+r"(value)::"memory"); }
template <typename T>
inline void pin(T*& pointer) { asm volatile("" : "+l"(pointer)::"memory"); }
template <typename T, int N>
inline void pin(T (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) pin(values[i]);
}

// N values as they lie in memory, in whole registers: apart, the compiler would shuffle them about.
template <typename T, int N>
struct Words {
  unsigned words[(sizeof(T) * N + 3) / 4];
  T operator[](int i) const {
    const unsigned bits = words[i * sizeof(T) / 4] >> i * sizeof(T) % 4 * 8;
    return reinterpret_cast<const T&>(bits);
  }
};

// From global memory if `present`, with no branch. Otherwise every word is `fill`.
template <int N, typename T>
inline Words<T, N> load_if(const T* src, bool present, unsigned fill = 0) {
  Words<T, N> loaded;
  unsigned* w = loaded.words;
#pragma unroll
  for (unsigned& word : loaded.words) word = fill;
#define LOAD(TYPE_AND_WORDS, ...)                                                             \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global." TYPE_AND_WORDS ", [%0];}" \
               : "+l"(src), "+r"(wanted), __VA_ARGS__)
  int wanted = present;
  if constexpr (sizeof(T) * N == 1) LOAD("u8 %2", "+r"(w[0]));
  else if constexpr (sizeof(T) * N == 2) LOAD("u16 %2", "+r"(w[0]));
  else if constexpr (sizeof(T) * N == 4) LOAD("b32 %2", "+r"(w[0]));
  else if constexpr (sizeof(T) * N == 8) LOAD("v2.b32 {%2, %3}", "+r"(w[0]), "+r"(w[1]));
  else LOAD("v4.b32 {%2, %3, %4, %5}", "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3]));
  return loaded;
}

inline void prefetch_line(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }

// To global memory, in one access. The compiler would split up many a plain assignment.
template <typename T, int N>
inline void store(T* dst, const Pack<T, N>& pack) {
  const unsigned* words = reinterpret_cast<const unsigned*>(&pack);
  if constexpr (sizeof(pack) == 16)
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(dst), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
  else if constexpr (sizeof(pack) == 8)
    asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(dst), "r"(words[0]), "r"(words[1]));
  else if constexpr (sizeof(pack) == 4)
    asm volatile("st.global.b32 [%0], %1;" ::"l"(dst), "r"(words[0]));
  else
    *reinterpret_cast<Pack<T, N>*>(dst) = pack;
}

// Divides numbers below 2^31 in three instructions. opkernels/runtime/cuda/arguments.py makes one.
struct Divisor {
  unsigned value, magic, shift;
  operator unsigned() const { return value; }
};
inline unsigned operator/(unsigned dividend, const Divisor& by) { return __umulhi(2 * dividend, by.magic) >> by.shift; }
inline unsigned operator%(unsigned dividend, const Divisor& by) { return dividend - dividend / by * by.value; }
