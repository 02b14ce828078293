// These helpers serve the simple, memory-bound kernels: index arithmetic, warp reductions, and
// loads and stores of runs. A run is N consecutive elements, which are held in registers as
// float32.
#include "common/math.cuh"
#include "ptx/dependent.cuh"
#include "ptx/global.cuh"

#ifdef SRC
using Src = SRC;
using Dst = DST;
#endif

inline Index global_index() { return (Index)blockIdx.x * blockDim.x + threadIdx.x; }

// Returns `number % base`, and divides `number` by `base`. The division has a fast path for
// operands that both fit in 32 bits.
inline Index unravel(Index& number, Index base) {
  const Index whole = number;
  number = (whole | base) >> 32 ? whole / base : (unsigned)whole / (unsigned)base;
  return whole - number * base;
}

// `src` and `dst` must be aligned to the size of the run.
template <typename T, int N>
inline void load_run(float (&values)[N], const T* src) {
  const Pack<T, N> pack = *reinterpret_cast<const Pack<T, N>*>(src);
  EACH(i, N) values[i] = float(pack.at[i]);
}

template <typename T, int N>
inline void store_run(T* dst, const float (&values)[N]) { store(dst, narrow(values, T())); }

// Reduces `value` over COUNT lanes of a warp that are STRIDE apart. Every lane gets the same bits.
template <int COUNT, int STRIDE, typename Combine>
inline float warp_reduce(float value, Combine combine) {
#pragma unroll
  for (int step = STRIDE; step < COUNT * STRIDE; step *= 2)
    value = combine(value, __shfl_xor_sync(~0u, value, step));
  return value;
}
