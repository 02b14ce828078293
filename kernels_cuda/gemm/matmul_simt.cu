// This kernel computes batched matrix products on the CUDA cores. It serves the dtypes that a GPU's
// tensor cores lack, and depths at which they would lose accuracy.
//
// Tiling: a block computes BM rows by BN columns of one product, and a thread 4 by 4. In each step,
// the block packs BK of the depth of both operands into shared memory, depth-major. Neighbouring
// threads read along an operand's lines, so the loads coalesce however it lies. The next step is
// fetched into registers while the current one is multiplied.
//
// Contract: BM equals BN. The kernel reads nothing outside `a` and `b`, and writes all of `dst`.
#include "gemm/matmul.cuh"

constexpr int BK = 16, THREADS = BM * BN / 16, LOADS = BM * BK / THREADS;
using Staged = Pack<float, 4>[BK][BM / 4 + 1];  // The odd pitch avoids bank conflicts down a column.

// An Operand holds a thread's elements of the next step, for the rows of `a` or the columns of `b`.
template <bool ALONG_DEPTH>
struct Operand {
  static constexpr int LENGTH = ALONG_DEPTH ? BK : BM;
  float values[LOADS];

  static int line(int i) { return (threadIdx.x + i * THREADS) / LENGTH; }
  static int element() { return threadIdx.x % LENGTH; }

  void fetch(const Matrix& matrix, const Src* corner, int count, Index k, Index depth) {
    EACH(i, LOADS) {
      const Index y = line(i) + (ALONG_DEPTH ? 0 : k), x = element() + (ALONG_DEPTH ? k : 0);
      const bool inside = ALONG_DEPTH ? y < count && x < depth : y < depth && x < count;
      values[i] = inside ? float(corner[y * matrix.pitch + x * matrix.step]) : 0.0f;
    }
  }

  void stage(Staged& staged) const {
    EACH(i, LOADS) {
      const int k = ALONG_DEPTH ? element() : line(i), at = ALONG_DEPTH ? line(i) : element();
      staged[k][at / 4].at[at % 4] = values[i];
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 2) matmul_simt(const __grid_constant__ Arguments args) {
  __shared__ Staged staged_a, staged_b;
  const Product& p = args.product;
  const Tile tile(args);
  const int down = threadIdx.x / (BN / 4), across = threadIdx.x % (BN / 4);
  Operand<A_ALONG_DEPTH> a;
  Operand<B_ALONG_DEPTH> b;
  const auto fetch = [&](Index k) {
    a.fetch(p.a, tile.a, tile.rows, k, p.depth), b.fetch(p.b, tile.b, tile.columns, k, p.depth);
  };

  wait_for_previous_kernel();
  fetch(0);
  float acc[4][4] = {}, totals[4][4] = {};
#pragma unroll 1
  for (Index k = BK; k < p.depth + BK; k += BK) {
    __syncthreads();
    a.stage(staged_a), b.stage(staged_b);
    fetch(k);
    __syncthreads();
    EACH(step, BK) {
      const Pack<float, 4> x = staged_a[step][down], w = staged_b[step][across];
      EACH(i, 4) EACH(j, 4) acc[i][j] = fmaf(x.at[i], w.at[j], acc[i][j]);
    }
    if (k % CHUNK == 0 || k >= p.depth)
      EACH(i, 4) EACH(j, 4) totals[i][j] += acc[i][j], acc[i][j] = 0.0f;
  }
  EACH(i, 4) tile.write<4>(args, 4 * down + i, 4 * across, totals[i]);
}
