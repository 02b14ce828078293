// This kernel gathers rows of type WORD by indices of type INDEX, or with `locates` writes their numbers.
//
// Tiling: a work-item copies one piece of a row. Neighbouring work-items write neighbouring pieces.
//
// Contract: the kernel reads `src` only where an index is in range, and writes all of `dst`.
#include "indexing/indexing.clh"

#from opkernels._kernels.indexing.gather import Arguments

// Return the source's row for a row of the result, or -1 if an index is out of range.
INLINE long locate(global const INDEX* indices, long at, long number, constant Arguments* args) {
  long row = 0;
  for (int i = args->sizes.rank - 1; i >= 0; --i) {
    const long place = i ? unravel(&number, args->axes[i].size) : number;
    row += place * args->axes[i].row_step, at += place * args->axes[i].index_step;
  }
  for (int i = 0; i < args->sizes.depth; ++i) {
    const long size = args->indexed[i].size, index = indices[at + i];
    if (index < -size || index >= size) return -1;
    row += (index < 0 ? index + size : index) * args->indexed[i].row_step;
  }
  return row;
}

kernel void gather(ARRAY(WORD, dst), ARRAY(const WORD, src), ARRAY(const INDEX, indices), constant Arguments* args) {
  constant Sizes* s = &args->sizes;
  long number = get_global_id(0);
  const long column = s->pieces > 1 ? unravel(&number, s->pieces) * s->piece : 0;
  if (number >= s->rows) return;
  const long row = locate(indices, indices_at, number, args);
  const int width = min(s->piece, s->run - column);
  dst += dst_at + number * s->run + column, src_at += row * s->run + column;
  if (s->locates) *dst = row;
  else if (row < 0) for (int i = 0; i < width; ++i) dst[i] = s->fill;
  else {
    int i = 0;
    for (; i + WIDTH <= width; i += WIDTH) STORE(LOAD(src + src_at + i), dst + i);
    for (; i < width; ++i) dst[i] = src[src_at + i];
  }
}
