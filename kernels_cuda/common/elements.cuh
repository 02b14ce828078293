// Runs of elements as float32, for the kernels of the operators round convolution.
#include "common/math.cuh"
#include "ptx/dependent.cuh"
#include "ptx/global.cuh"

#ifdef SRC
using Src = SRC;
using Dst = DST;
#endif

inline Index item_number() { return (Index)blockIdx.x * blockDim.x + threadIdx.x; }

// Takes the lowest digit off a number. The division is far quicker where both fit 32 bits.
inline Index take(Index& number, Index base) {
  const Index whole = number;
  number = (whole | base) >> 32 ? whole / base : (unsigned)whole / (unsigned)base;
  return whole - number * base;
}

// `src` and `dst` are aligned to the run.
template <typename T, int N>
inline void load_run(float (&values)[N], const T* src) {
  const Pack<T, N> pack = *reinterpret_cast<const Pack<T, N>*>(src);
  EACH(i, N) values[i] = float(pack.at[i]);
}

template <typename T, int N>
inline void store_run(T* dst, const float (&values)[N]) { store(dst, narrow(values, T())); }

// Over COUNT threads of a warp that are STRIDE from each other. Every one gets the same bits.
template <int COUNT, int STRIDE, typename Combine>
inline float across_lanes(float value, Combine combine) {
#pragma unroll
  for (int step = STRIDE; step < COUNT * STRIDE; step *= 2)
    value = combine(value, __shfl_xor_sync(~0u, value, step));
  return value;
}
