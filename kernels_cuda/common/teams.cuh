// A team is the threads of a block that share one reduction. The host defines GROUP, the most
// threads that a block has.
#include "common/elements.cuh"

// Reduces each of `values` over `count` threads that are `stride` apart. Both are powers of two.
// Every thread of the block must call this, and all of a team get the same bits.
template <typename T, int N, typename Combine>
inline void team_reduce(T (&values)[N], int count, int stride, Combine combine) {
  __shared__ T exchange[N][GROUP];
  int step = stride;
  if constexpr (sizeof(T) == 4)
    for (; step < min(count * stride, 32); step *= 2)
      EACH(i, N) values[i] = combine(values[i], __shfl_xor_sync(~0u, values[i], step));
  for (; step < count * stride; step *= 2) {
    EACH(i, N) exchange[i][threadIdx.x] = values[i];
    __syncthreads();
    EACH(i, N) values[i] = combine(values[i], exchange[i][threadIdx.x ^ step]);
    __syncthreads();
  }
}

template <int N>
inline void team_sum(float (&values)[N], int count) {
  team_reduce(values, count, 1, [](float a, float b) { return a + b; });
}

// Returns the number of this thread's team, if teams are `count` neighbouring threads.
inline Index team_index(int count) {
  return (Index)blockIdx.x * (blockDim.x / count) + threadIdx.x / count;
}
