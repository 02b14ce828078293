// This kernel computes batched matrix products on a CPU, with convolution's micro-kernel.
//
// Tiling: a work-group is one work-item, which computes BM rows by BN columns of one product, BK of
// the depth at a time. It stages `a` in local memory as it lies, packs one panel of `b` there, and
// runs register tiles of ROWS rows over the panel.
//
// Contract: BM is a multiple of ROWS, BN of PANEL, and BK of WIDTH. The kernel reads nothing
// outside `a` and `b`, and writes all of `dst`.
#define WEIGHTS_SPACE local
#include "gemm/matmul.clh"
#include "gemm/product.clh"

#define STAGED_ROWS ((BM + WIDTH - 1) / WIDTH * WIDTH)

// Copies `lines` lines of `length` elements, and pads them with zeros to `all_lines` of `padded`.
INLINE void copy_lines(global const Src* src, long at, long pitch, long step, int lines, int length,
                       int all_lines, int padded, local Floats* dst, int dst_pitch) {
  for (int line = 0; line < all_lines; ++line)
    for (int i = 0; i < padded; i += WIDTH)
      dst[(line * dst_pitch + i) / WIDTH] =
          line < lines && i < length ? load_run(src, at + line * pitch + i * step, step, length - i)
                                     : 0.0f;
}

// Copies PANEL whole lines of `length` elements, a multiple of WIDTH, into the columns of a panel.
// A square is transposed by taking the even and the odd lanes of each pair of rows, repeatedly.
INLINE void transpose_lines(global const Src* src, long at, long pitch, int length,
                            local Floats* panel) {
  for (int v = 0; v < VECTORS; ++v)
    for (int k = 0; k < length; k += WIDTH) {
      Floats square[WIDTH], next[WIDTH];
      EACH(i, WIDTH) square[i] = load_run(src, at + (v * WIDTH + i) * pitch + k, 1, WIDTH);
      UNROLLED for (int span = 1; span < WIDTH; span *= 2) {
        EACH(i, WIDTH / 2) {
          next[i] = (Floats)(square[2 * i].even, square[2 * i + 1].even);
          next[i + WIDTH / 2] = (Floats)(square[2 * i].odd, square[2 * i + 1].odd);
        }
        EACH(i, WIDTH) square[i] = next[i];
      }
      EACH(i, WIDTH) panel[(k + i) * VECTORS + v] = square[i];
    }
}

kernel __attribute__((reqd_work_group_size(1, 1, 1))) void matmul_cpu(
    RESULT(dst), INPUT(a), INPUT(b), const Arguments args) {
  local Floats staged[STAGED_ROWS * BK / WIDTH], panel[BK * VECTORS], totals[BM * BN / WIDTH];
  const Product p = args.product;
  const Tile tile = locate(&args, get_group_id(0));
  const int all_rows = CEIL_DIV(tile.rows, ROWS) * ROWS;
  Prefetcher idle = {0, 0};

  for (long k = 0; k == 0 || k < p.depth; k += BK) {
    const int steps = min(p.depth - k, (long)BK);
    const long corner = a_at + tile.a + k * depth_stride(p.a);
    if (p.a.along_depth)
      copy_lines(a, corner, p.a.pitch, p.a.step, tile.rows, steps, all_rows, steps, staged, BK);
    else
      copy_lines(a, corner, p.a.pitch, p.a.step, steps, tile.rows, steps, all_rows, staged,
                 STAGED_ROWS);

    for (int left = 0; left < tile.columns; left += PANEL) {
      const int columns = tile.columns - left;
      const long across = outer_stride(p.b), down = depth_stride(p.b);
      const long first = b_at + tile.b + left * across + k * down;
      const int done = p.b.along_depth && down == 1 && columns >= PANEL ? steps & -WIDTH : 0;
      transpose_lines(b, first, across, done, panel);
      copy_lines(b, first + done * down, down, across, steps - done, columns, steps - done, PANEL,
                 panel + done * VECTORS, PANEL);

      for (int top = 0; top < tile.rows; top += ROWS) {
        Floats acc[ROWS][VECTORS];
        EACH(row, ROWS) EACH(v, VECTORS) acc[row][v] = 0.0f;
        local const float* inputs = (local const float*)staged;
        if (p.a.along_depth) accumulate(acc, ROWS, inputs + top * BK, BK, 1, panel, steps, &idle);
        else accumulate(acc, ROWS, inputs + top, 1, STAGED_ROWS, panel, steps, &idle);
        EACH(row, ROWS)
          EACH(v, VECTORS) {
            local Floats* total = totals + ((top + row) * BN + left) / WIDTH + v;
            *total = k ? acc[row][v] + *total : acc[row][v];
          }
      }
    }
  }

  for (int row = 0; row < tile.rows; ++row)
    for (int i = 0; i < tile.columns; i += WIDTH)
      store_run(totals[(row * BN + i) / WIDTH] * args.scale, dst,
                dst_at + tile.dst + row * p.columns + i, tile.columns - i);
}
