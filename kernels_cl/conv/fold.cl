// This kernel folds the border of a padded gradient back into the array.
//
// Tiling: a work-item sums the padded places of one element, in order.
//
// Contract: the arrays are (outer, z, y, x, inner). The kernel writes all of `dst`.
#include "common/real.clh"

#from opkernels.conv_transpose.fold import Arguments

kernel void fold(global STORAGE(ELEMENT)* dst, long dst_at, global const STORAGE(ELEMENT)* src, long src_at,
                 global const long* table, constant Arguments* args) {
  const long item = get_global_id(0);
  if (item >= args->items) return;
  long outer = item;
  const long channel = unravel(&outer, args->inner), x = args->x.first + unravel(&outer, args->x.size);
  const long y = args->y.first + unravel(&outer, args->y.size), z = args->z.first + unravel(&outer, args->z.size);

  Real total = 0;
  for (long i = table[z]; i < table[z + 1]; ++i)
    for (long j = table[y]; j < table[y + 1]; ++j)
      for (long k = table[x]; k < table[x + 1]; ++k) {
        const long row = (outer * args->z.padded + table[i]) * args->y.padded + table[j];
        total += WIDEN_ONE(ELEMENT, src[src_at + (row * args->x.padded + table[k]) * args->inner + channel]);
      }
  dst[dst_at + item] = NARROW_ONE(ELEMENT, total);
}
