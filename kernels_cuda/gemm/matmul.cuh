// This header has what the batched matrix products share: their arguments, and where a tile lies.
// The host defines the tile as BM rows by BN columns. A_ALONG_DEPTH and B_ALONG_DEPTH repeat each
// operand's `along_depth` as a constant.
#include "common/elements.cuh"

#from opkernels._kernels.gemm.problem import Arguments, CHUNK

// A Tile points at the first element that a block uses of each array.
struct Tile {
  const Src *a, *b;
  Dst* dst;
  int rows, columns;  // those that exist

  explicit Tile(const Arguments& args) {
    const Product& p = args.product;
    Index index = blockIdx.x;
    const Index left = unravel(index, (p.columns + BN - 1) / BN) * BN;
    const Index top = unravel(index, (p.rows + BM - 1) / BM) * BM;
    rows = min(p.rows - top, Index(BM)), columns = min(p.columns - left, Index(BN));
    dst = args.dst + (index * p.rows + top) * p.columns + left;
    a = args.a + top * (A_ALONG_DEPTH ? p.a.pitch : p.a.step);
    b = args.b + left * (B_ALONG_DEPTH ? p.b.pitch : p.b.step);
#pragma unroll 1
    for (int axis = 0; axis < args.batch_axes; ++axis) {
      const Index at = unravel(index, args.batch[axis].size);
      a += at * args.batch[axis].a, b += at * args.batch[axis].b;
    }
  }

  // Scales and stores a run of N columns, as far as it exists. `column` is a multiple of N.
  template <int N>
  void write(const Arguments& args, int row, int column, const float* totals) const {
    if (row >= rows || column >= columns) return;
    Dst* to = dst + row * args.product.columns + column;
    float values[N];
    EACH(i, N) values[i] = totals[i] * args.scale;
    if (args.product.columns % N == 0) return store_run(to, values);
    EACH(i, N) if (column + i < columns) to[i] = Dst(values[i]);
  }
};
