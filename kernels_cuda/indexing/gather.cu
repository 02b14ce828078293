// This kernel gathers rows, or with `locates` writes their numbers.
//
// Tiling: a thread copies one piece of a row, which is a word of up to 16 bytes. Neighbouring
// threads write neighbouring words.
//
// Contract: the kernel reads `src` only where an index is in range, and writes all of `dst`.
#include "common/elements.cuh"

#from opkernels._kernels.indexing.gather import Arguments

// Return the source's row for a row of the result, or -1 if an index is out of range.
inline Index locate(const Arguments& args, Index number) {
  Index row = 0, at = 0;
  for (int i = args.sizes.rank - 1; i >= 0; --i) {
    const Index place = i ? unravel(number, args.axes[i].size) : number;
    row += place * args.axes[i].row_step, at += place * args.axes[i].index_step;
  }
  for (int i = 0; i < args.sizes.depth; ++i, ++at) {
    const Index size = args.indexed[i].size;
    const Index index =
        args.index_size == 8 ? ((const Index*)args.indices)[at] : ((const int*)args.indices)[at];
    if (index < -size || index >= size) return -1;
    row += (index < 0 ? index + size : index) * args.indexed[i].row_step;
  }
  return row;
}

template <typename Word>
inline void copy(const Arguments& args, Index to, Index from, Word fill) {
  if (from >= 0) fill = ((const Word*)args.src)[from];
  ((Word*)args.dst)[to] = fill;
}

extern "C" __global__ void gather(const __grid_constant__ Arguments args) {
  const Sizes& s = args.sizes;
  const Index to = global_index();
  Index number = to;
  const Index piece = unravel(number, s.pieces);
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (number >= s.rows) return;
  const Index row = locate(args, number), from = row < 0 ? -1 : row * s.pieces + piece;
  const unsigned fill = s.fill;
  switch (s.piece * args.itemsize) {
    case 1: return copy<UInt8>(args, to, from, fill);
    case 2: return copy<UInt16>(args, to, from, fill);
    case 4: return copy<unsigned>(args, to, from, fill);
    case 8: return s.locates ? copy<Index>(args, to, -1, row) : copy<Index>(args, to, from, s.fill);
    default: return copy<uint4>(args, to, from, {fill, fill, fill, fill});
  }
}
