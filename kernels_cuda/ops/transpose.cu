// Transposes a stack of matrices, as a change between NCHW and NHWC does.
//
// Tiling: a block moves a tile of up to AREA elements through shared memory, so that a warp both
// reads and writes neighbours. The host shapes the tile: it is long and thin for few channels.
//
// Contract: element (sheet, row, column) is at sheet * src_sheet + column * src_column + row in
// `src`, and at sheet * dst_sheet + row * dst_row + column in `dst`. A tile has at least two rows.
#include "common/elements.cuh"

constexpr int HELD = AREA / THREADS;

#from opkernels._kernels.strided.cuda_transpose import Arguments

extern "C" __global__ void __launch_bounds__(THREADS)
transpose(const __grid_constant__ Arguments args) {
  __shared__ float tile[AREA + AREA / 2];
  const unsigned line = blockIdx.x / args.across, pitch = args.height | 1;
  const Index sheet = line / args.down, top = Index(line % args.down) * args.height,
              left = Index(blockIdx.x % args.across) * args.width;
  const unsigned rows = min(args.rows - top, Index(args.height)),
                 columns = min(args.columns - left, Index(args.width));
  const Src* src = args.src + sheet * args.src_sheet + left * args.src_column + top;
  Dst* dst = args.dst + sheet * args.dst_sheet + top * args.dst_row + left;
  let_next_kernel_start();
  wait_for_previous_kernel();

  Words<Src, 1> held[HELD];
  EACH(i, HELD) {
    const unsigned at = i * THREADS + threadIdx.x, x = at / args.height, y = at % args.height;
    held[i] = load_if<1>(src + x * args.src_column + y, x < columns && y < rows);
  }
  EACH(i, HELD) {
    const unsigned at = i * THREADS + threadIdx.x, x = at / args.height;
    if (x < columns) tile[x * pitch + at % args.height] = float(held[i][0]);
  }
  __syncthreads();
  EACH(i, HELD) {
    const unsigned at = i * THREADS + threadIdx.x, y = at / args.width, x = at % args.width;
    if (x < columns && y < rows) dst[y * args.dst_row + x] = Dst(tile[x * pitch + y]);
  }
}
