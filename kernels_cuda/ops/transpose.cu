// This kernel transposes a batch of matrices, as a change between NCHW and NHWC requires.
//
// Tiling: a block stages a tile of up to TILE_AREA elements in shared memory, so that both reads
// and writes coalesce. The tile's pitch is odd to avoid bank conflicts. The host chooses the
// tile's shape, which is long and thin when there are few channels. A thread loads and stores WIDTH
// neighbours at a time.
//
// Contract: a tile has at least two rows. All sizes and strides are multiples of WIDTH. Element (matrix, row, column) is at
//   src[matrix * src_matrix_stride + column * src_column_stride + row] and
//   dst[matrix * dst_matrix_stride + row * dst_row_stride + column].
#include "common/elements.cuh"

constexpr int PER_THREAD = TILE_AREA / THREADS / WIDTH;

#from opkernels._kernels.strided.cuda_transpose import Arguments

extern "C" __global__ void __launch_bounds__(THREADS)
transpose(const __grid_constant__ Arguments args) {
  __shared__ float tile[TILE_AREA + TILE_AREA / 2];
  const unsigned tile_row = blockIdx.x / args.tiles_across, pitch = args.height | 1;
  const Index matrix = tile_row / args.tiles_down,
              top = Index(tile_row % args.tiles_down) * args.height,
              left = Index(blockIdx.x % args.tiles_across) * args.width;
  const unsigned rows = min(args.rows - top, Index(args.height)),
                 columns = min(args.columns - left, Index(args.width));
  const Src* src = args.src + matrix * args.src_matrix_stride +
                   left * args.src_column_stride + top;
  Dst* dst = args.dst + matrix * args.dst_matrix_stride + top * args.dst_row_stride + left;
  let_next_kernel_start();
  wait_for_previous_kernel();

  Words<Src, WIDTH> loaded[PER_THREAD];
  EACH(i, PER_THREAD) {
    const unsigned at = (i * THREADS + threadIdx.x) * WIDTH, x = at / args.height, y = at % args.height;
    loaded[i] = load_if<WIDTH>(src + x * args.src_column_stride + y, x < columns && y < rows);
  }
  EACH(i, PER_THREAD) {
    const unsigned at = (i * THREADS + threadIdx.x) * WIDTH, x = at / args.height;
    if (x < columns) EACH(j, WIDTH) tile[x * pitch + at % args.height + j] = float(loaded[i][j]);
  }
  __syncthreads();
  EACH(i, PER_THREAD) {
    const unsigned at = (i * THREADS + threadIdx.x) * WIDTH, y = at / args.width, x = at % args.width;
    if (x >= columns || y >= rows) continue;
    float run[WIDTH];
    EACH(j, WIDTH) run[j] = tile[(x + j) * pitch + y];
    store_run(dst + y * args.dst_row_stride + x, run);
  }
}
