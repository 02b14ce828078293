// This kernel computes batched matrix products on the tensor cores of any GPU from Turing on.
//
// Tiling: a block computes BM rows by BN columns of one product, with DOWN x ACROSS warps. A step
// is four slices of the depth. Both operands are copied into shared memory as they lie, and the
// loads of fragments transpose them where necessary. Lines that are dense and aligned move in
// asynchronous 16-byte pieces, STAGES - 1 steps ahead, and any others element by element.
//
// Contract: the host provides shared memory for STAGES steps, and the depth is below 2^31. The
// kernel reads nothing outside `a` and `b`, and writes all of `dst`.
#include "gemm/matmul.cuh"
#include "gemm/multiply.cuh"
#include "ptx/shared.cuh"

#from opkernels._kernels.gemm.cuda import STAGES, ROW

constexpr int THREADS = DOWN * ACROSS * 32, M = BM / DOWN / 16, N = BN / ACROSS / 16;
constexpr int BYTES = sizeof(Src), RUN = 16 / BYTES, BK = ROW / BYTES, STAGE_BYTES = (BM + BN) * ROW;

// An Operand is a block's EXTENT rows of `a`, or columns of `b`. In shared memory, a step of it is
// LINES lines of LENGTH elements, cut into swizzled strips that are ROW bytes wide.
template <int EXTENT, bool ALONG_DEPTH>
struct Operand {
  static constexpr int LINES = ALONG_DEPTH ? EXTENT : BK, LENGTH = ALONG_DEPTH ? BK : EXTENT;
  static constexpr int PIECES = LENGTH / RUN, LINES_APART = THREADS / PIECES;
  const Matrix& matrix;
  const Src* next;  // this thread's first piece of the next step
  int count, depth;  // the rows or columns that exist, and the depth that is left
  bool aligned;

  static int own_line() { return threadIdx.x / PIECES; }
  static int own_element() { return threadIdx.x % PIECES * RUN; }

  Operand(const Matrix& matrix, const Src* corner, int count, int depth)
      : matrix(matrix), next(corner + own_line() * matrix.pitch + own_element() * matrix.step),
        count(count), depth(depth),
        aligned(matrix.step == 1 && (size_t)corner % 16 == 0 &&
                (matrix.pitch | (ALONG_DEPTH ? depth : count)) % RUN == 0) {}

  static unsigned address(unsigned line, unsigned element) {
    return swizzled((element / BK * LINES + line) * ROW + element % BK * BYTES, ROW);
  }

  // Copies the next step to `stage`, with zeros outside the matrix.
  void fetch(unsigned stage) {
    const int lines = (ALONG_DEPTH ? count : depth) - own_line();
    const int length = (ALONG_DEPTH ? depth : count) - own_element();
    const auto target = [&](int line) { return stage + address(own_line() + line, own_element()); };
    if (aligned) {
#pragma unroll
      for (int line = 0; line < LINES; line += LINES_APART)
        cp_async_16(target(line), next + line * matrix.pitch, line < lines && length > 0);
    } else {
#pragma unroll 2
      for (int line = 0; line < LINES; line += LINES_APART) {
        const Src* from = next + line * matrix.pitch;
        Pack<Src, RUN> piece = {};
        EACH(i, RUN) {
          if (line < lines && i < length) piece.at[i] = *from;
          from += matrix.step;
        }
        shared<Pack<Src, RUN>>(target(line)) = piece;
      }
    }
    next += BK * (ALONG_DEPTH ? matrix.step : matrix.pitch), depth -= BK;
  }

  // Loads one slice of 16 rows or columns. Bit 0 of a register's index selects the second 8 of
  // those, and bit 1 the second half of the slice.
  static void load(unsigned (&to)[4], unsigned stage, int first, int slice) {
    const int lane = threadIdx.x % 32, k = slice * 2 * RUN;
    if constexpr (ALONG_DEPTH) {
      load_matrices(to, stage + address(first + lane % 16, k + lane / 16 * RUN));
    } else if constexpr (BYTES == 2) {
      load_matrices_transposed(to, stage + address(k + lane / 16 * 8 + lane % 8, first + (lane & 8)));
    } else {
      EACH(i, 4)
        to[i] = shared<unsigned>(stage + address(k + i / 2 * 4 + lane % 4, first + i % 2 * 8 + lane / 4));
    }
    if constexpr (FORMAT == TF32) EACH(i, 4) to[i] = rounded_for_tf32(to[i]);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, THREADS > 128 && (__CUDA_ARCH__ < 800 || BYTES > 2) ? 1 : 2)
matmul_mma(const __grid_constant__ Arguments args) {
  const Tile tile(args);
  const int depth = args.product.depth, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int top = warp % DOWN * M * 16, left = warp / DOWN * N * 16;
  const unsigned base = shared_start();
  Operand<BM, A_ALONG_DEPTH> a(args.product.a, tile.a, tile.rows, depth);
  Operand<BN, B_ALONG_DEPTH> b(args.product.b, tile.b, tile.columns, depth);
  const auto fetch = [&](int stage) {
    if (a.depth > 0) a.fetch(base + stage * STAGE_BYTES), b.fetch(base + stage * STAGE_BYTES + BM * ROW);
    cp_async_commit();
  };

  wait_for_previous_kernel();
#pragma unroll 1
  for (int stage = 0; stage < STAGES - 1; ++stage) fetch(stage);
  float acc[M][N][2][4] = {};
#pragma unroll 1
  for (int k = 0, stage = 0; k < depth; k += BK, stage = stage == STAGES - 1 ? 0 : stage + 1) {
    cp_async_wait<STAGES - 2>();
    __syncthreads();
    fetch(stage ? stage - 1 : STAGES - 1);
    const unsigned start = base + stage * STAGE_BYTES;
    EACH(slice, ROW / SLICE) {
      if (slice == 2 && k + BK / 2 >= depth) break;
      unsigned rows[M][4], columns[4];
      EACH(m, M) a.load(rows[m], start, top + 16 * m, slice);
      EACH(n, N) {
        b.load(columns, start + BM * ROW, left + 16 * n, slice);
        EACH(m, M) multiply(acc[m][n], rows[m], columns);
      }
    }
  }

  // A thread holds two adjacent columns of every 8, in two rows of every 16.
  EACH(m, 2 * M)
    EACH(n, 2 * N)
      tile.write<2>(args, top + 8 * m + lane / 4, left + 8 * n + lane % 4 * 2,
                    acc[m / 2][n / 2][n % 2] + m % 2 * 2);
}
