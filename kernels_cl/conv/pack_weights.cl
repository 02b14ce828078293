// This kernel packs weights that live on the device into the layout of a convolution kernel.
//
// Tiling: a work-item writes one element of `dst`.
//
// Contract: `table` has an entry for each element of `dst`, as opkernels/functional/_resident.py
// describes. No entry asks for a high or low TF32 part. The kernel reads only the elements that the
// table names, and writes all of `dst`.
#define WIDTH 2
#include "common/elements.clh"

#from opkernels.functional._resident import Arguments, FORMS

kernel void pack_weights(RESULT(dst), INPUT(src), global const int* table, long table_at,
                         constant Arguments* args) {
  const long at = get_global_id(0);
  if (at >= args->size) return;
  const int entry = table[table_at + at];
  float value = entry < 0 ? 0.0f : load_one(src, src_at + (entry >> 2));
  if ((entry & 3) == ROUNDED) value = WIDEN_ONE(ELEMENT, NARROW_ONE(ELEMENT, value));
  store_one(value, dst, dst_at + at);
}
