// This header controls global-memory accesses and register use where the compiler chooses badly.
#include "common/numbers.cuh"

// `pin` is an optimisation barrier for one value. The compiler can neither move a computation on
// the value across it, nor reuse one from before it.
inline void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
inline void pin(int& value) { asm volatile("" : "+r"(value)::"memory"); }
inline void pin(unsigned& value) { asm volatile("" : "+r"(value)::"memory"); }
inline void pin(Index& value) { asm volatile("" : "+l"(value)::"memory"); }
template <typename T>
inline void pin(T*& pointer) { asm volatile("" : "+l"(pointer)::"memory"); }
template <typename T, int N>
inline void pin(T (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) pin(values[i]);
}

// Words holds N values packed in whole registers, as they lie in memory. If they were separate
// variables, the compiler would add instructions to rearrange them.
template <typename T, int N>
struct Words {
  unsigned words[(sizeof(T) * N + 3) / 4];
  T operator[](int i) const {
    const unsigned bits = words[i * sizeof(T) / 4] >> i * sizeof(T) % 4 * 8;
    return reinterpret_cast<const T&>(bits);
  }
};

// Loads from global memory if `present`, with a predicate instead of a branch. Otherwise every word
// of the result is `fill`.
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

inline void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// L2 is coherent, so this is safe even while an earlier kernel still writes there.
inline void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Stores a pack to global memory in one access. The compiler often splits a plain assignment.
template <typename T, int N>
inline void store(T* dst, const Pack<T, N>& pack) {
  const unsigned* words = reinterpret_cast<const unsigned*>(&pack);
  if constexpr (sizeof(pack) == 16)
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};"
                 ::"l"(dst), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
  else if constexpr (sizeof(pack) == 8)
    asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(dst), "r"(words[0]), "r"(words[1]));
  else if constexpr (sizeof(pack) == 4)
    asm volatile("st.global.b32 [%0], %1;" ::"l"(dst), "r"(words[0]));
  else
    *reinterpret_cast<Pack<T, N>*>(dst) = pack;
}
