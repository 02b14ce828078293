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

// These return the number of this thread's team in the grid, and the thread's number in its team.
inline Index team_index(int count, int stride = 1) {
  const unsigned within = threadIdx.x / (count * stride) * stride + (threadIdx.x & stride - 1);
  return (Index)blockIdx.x * (blockDim.x / count) + within;
}
inline int team_member(int count, int stride = 1) { return threadIdx.x / stride & count - 1; }
