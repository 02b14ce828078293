// This kernel sums a weight gradient on the tensor cores, as an implicit GEMM whose depth is pixels.
//
// Tiling: a block computes BM output channels by BN columns of one group, over one split of the
// pixels. A column is a tap and an input channel. Both operands are copied as they lie, a row for
// each pixel, through STAGES buffers of STEP pixels, and are transposed as they are read from there.
//
// Contract: both arrays are channels-last, with each group padded to whole pieces. `sums` is
// (splits, out, taps, in), with no padding.
#include "common/border.cuh"
#include "common/elements.cuh"
#include "gemm/multiply.cuh"
#include "ptx/shared.cuh"

#from opkernels._kernels.conv.cuda.formats import PIECE
#from opkernels.conv_grad_weight.mma import Arguments, STAGES, STEP_BYTES, THREADS
constexpr int BYTES = sizeof(ELEMENT), RUN = PIECE / BYTES, STEP = STEP_BYTES / BYTES, DEPTH = SLICE / BYTES;
constexpr int WM = BM / WARPS_M, WN = BN / (THREADS / 32 / WARPS_M);
// Eight spare elements put the rows that a warp reads together in different banks.
constexpr int A_PITCH = (BM + 8) * BYTES, B_PITCH = (BN + 8) * BYTES, STAGE_BYTES = STEP * (A_PITCH + B_PITCH);

// Reads one slice of 16 channels or columns.
inline void read(unsigned (&fragment)[4], unsigned corner, int pitch) {
  const int lane = threadIdx.x % 32;
  if (BYTES == 2) load_matrices_transposed(fragment, corner + (lane % 8 + lane / 16 * 8) * pitch + lane / 8 % 2 * 16);
  else EACH(i, 4) fragment[i] = shared<unsigned>(corner + (lane % 4 + i / 2 * 4) * pitch + (lane / 4 + i % 2 * 8) * 4);
  if (FORMAT == TF32) EACH(i, 4) fragment[i] = rounded_for_tf32(fragment[i]);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) grad_mma(const __grid_constant__ Arguments args) {
  const unsigned rest = blockIdx.x / args.across, both = rest / args.down, group = both % args.groups;
  const int left = blockIdx.x % args.across * BN, top = rest % args.down * BM, split = both / args.groups;
  const int begin = split * args.split_pixels, end = min(begin + args.split_pixels, args.pixels);
  const int taps = args.z.taps * args.y.taps * args.x.taps;
  let_next_kernel_start();

  // A thread copies the same piece of several pixels.
  constexpr int A_PIECES = BM / RUN, B_PIECES = BN / RUN;
  const unsigned out = top + threadIdx.x % A_PIECES * RUN, column = left + threadIdx.x % B_PIECES * RUN;
  const int tap = column / args.padded_ins;
  const int dx = tap % args.x.taps * args.x.dilation - args.x.before;
  const int dy = tap / args.x.taps % args.y.taps * args.y.dilation - args.y.before;
  const int dz = tap / args.x.taps / args.y.taps * args.z.dilation - args.z.before;
  const ELEMENT* gradient = args.gradient + group * args.padded_outs + out;
  const ELEMENT* src = args.src + group * args.padded_ins + column % args.padded_ins;
  const int gradient_step = args.groups * args.padded_outs, src_step = args.groups * args.padded_ins;
  const int a_end = out < args.padded_outs ? end : 0, b_end = tap < taps ? end : 0;
  const auto copy = [&](int first, int stage) {
    const unsigned a = shared_start() + stage * STAGE_BYTES, b = a + STEP * A_PITCH;
    EACH(i, (STEP * A_PIECES + THREADS - 1) / THREADS) {
      const int row = threadIdx.x / A_PIECES + i * (THREADS / A_PIECES);
      if (STEP * A_PIECES >= THREADS || row < STEP)
        cp_async_16(a + row * A_PITCH + threadIdx.x % A_PIECES * PIECE, gradient + (Index)(first + row) * gradient_step,
                    first + row < a_end);
    }
    EACH(i, STEP * B_PIECES / THREADS) {
      const int row = threadIdx.x / B_PIECES + i * (THREADS / B_PIECES);
      const unsigned pixel = first + row, line = pixel / args.out_x, plane = line / args.out_y;
      int x = pixel % args.out_x * args.x.stride + dx, y = line % args.out_y * args.y.stride + dy;
      int z = VOLUME ? plane % args.out_z * args.z.stride + dz : 0;
      if (BORDERED) {
        z = bordered(z, args.z.size, args.border), y = bordered(y, args.y.size, args.border);
        x = bordered(x, args.x.size, args.border);
      }
      const bool inside = (unsigned)x < args.x.size && (unsigned)y < args.y.size && (!VOLUME || (unsigned)z < args.z.size);
      const int at = ((VOLUME ? plane / args.out_z * args.z.size + z : plane) * args.y.size + y) * args.x.size + x;
      cp_async_16(b + row * B_PITCH + threadIdx.x % B_PIECES * PIECE, src + (Index)at * src_step,
                  inside && first + row < b_end);
    }
    cp_async_commit();
  };

  const int warp = threadIdx.x / 32, m0 = warp % WARPS_M * WM, n0 = warp / WARPS_M * WN;
  float acc[WM / 16][WN / 16][2][4] = {};
  wait_for_previous_kernel();
#pragma unroll 1
  for (int i = 0; i < STAGES - 1; ++i) copy(begin + i * STEP, i);
#pragma unroll 1
  for (int first = begin, stage = 0; first < end; first += STEP, stage = (stage + 1) % STAGES) {
    cp_async_wait<STAGES - 2>();
    __syncthreads();
    copy(first + (STAGES - 1) * STEP, (stage + STAGES - 1) % STAGES);
    const unsigned a = shared_start() + stage * STAGE_BYTES + m0 * BYTES;
    const unsigned b = shared_start() + stage * STAGE_BYTES + STEP * A_PITCH + n0 * BYTES;
    EACH(k, STEP / DEPTH) {
      unsigned inputs[WN / 16][4], gradients[4];
      EACH(n, WN / 16) read(inputs[n], b + k * DEPTH * B_PITCH + 16 * n * BYTES, B_PITCH);
      EACH(m, WM / 16) {
        read(gradients, a + k * DEPTH * A_PITCH + 16 * m * BYTES, A_PITCH);
        EACH(n, WN / 16) multiply(acc[m][n], gradients, inputs[n]);
      }
    }
  }
  cp_async_wait<0>();

  const int lane = threadIdx.x % 32, row = top + m0 + lane / 4;
  const Index depth = taps * args.ins;
  float* sums = args.sums + (((Index)split * args.groups + group) * args.outs + row) * depth;
  EACH(n, WN / 8) {
    const unsigned own = left + n0 + 8 * n + lane % 4 * 2, tap = own / args.padded_ins, in = own % args.padded_ins;
    EACH(m, WM / 8) if (row + 8 * m < args.outs && tap < taps && in < args.ins) {
      float* at = sums + 8 * m * depth + tap * args.ins + in;
      const float* pair = acc[m / 2][n / 2][n % 2] + m % 2 * 2;
      if (args.ins % 2 == 0) store(at, Pack<float, 2>{pair[0], pair[1]});
      else EACH(i, 2) if (in + i < args.ins) at[i] = pair[i];
    }
  }
}
