// This kernel compacts an array into a counted list, in two launches.
//
// Tiling: a thread takes `chunk` consecutive elements. The first launch counts each block's items.
// In the second, a block sums the counts before its own, and a scan gives each thread its position.
//
// Contract: blocks have GROUP threads. The second launch writes all of `dst`.
#include "common/elements.cuh"

#from opkernels._kernels.indexing.compact import Arguments

// Return the sum of the values of the block's earlier threads, and set `total` to the sum of all.
inline Index scan(Index value, Index& total) {
  __shared__ Index sums[GROUP];
  Index sum = value;
  for (int step = 1;; step *= 2) {
    __syncthreads();
    sums[threadIdx.x] = sum;
    __syncthreads();
    if (step == GROUP) break;
    if (threadIdx.x >= step) sum += sums[threadIdx.x - step];
  }
  total = sums[GROUP - 1];
  return sum - value;
}

extern "C" __global__ void compact(const __grid_constant__ Arguments args) {
  const Sizes& s = args.sizes;
  const Index first = global_index() * s.chunk, end = min(first + s.chunk, s.elements);
  let_next_kernel_start();
  wait_for_previous_kernel();
  Index count = 0, before = 0, total = 0;
  for (Index i = first; i < end; ++i) count += (args.src[i] & s.mask) != s.absent;
  Index at = scan(count, count);
  if (!args.writes) {
    if (!threadIdx.x) args.counts[blockIdx.x] = count;
    return;
  }
  for (int i = threadIdx.x; i < s.groups; i += GROUP)
    total += args.counts[i], before += i < blockIdx.x ? args.counts[i] : 0;
  scan(before, before), scan(total, total);
  at += before;
  for (Index i = first; i < end; ++i) {
    const Index word = args.src[i];
    if ((word & s.mask) != s.absent && at < total) args.dst[at++] = s.values ? word : i;
    if (i >= total) args.dst[i] = 0;
  }
  if (!global_index()) args.dst[s.elements] = total;
}
