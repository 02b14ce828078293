// Weights that live on the device, into the layout of a convolution kernel.
//
// Tiling: an item takes one element of `dst`.
//
// Contract: `table` has an entry for each, as opkernels/functional/_resident.py describes, and none
// in TF32. Reads only the places that it names, and writes all of `dst`.
#define WIDTH 2
#include "common/elements.clh"

enum { WHOLE, HALF };

kernel void pack_weights(RESULT(dst), INPUT(src), global const int* table, long table_at,
                         global const long* size) {
  const long at = get_global_id(0);
  if (at >= *size) return;
  const int entry = table[table_at + at];
  float value = entry < 0 ? 0.0f : load_one(src, src_at + (entry >> 2), SRC_BYTES);
  if ((entry & 3) == HALF) {
    ushort bits;
    vstore_half(value, 0, (half*)&bits);
    value = vload_half(0, (const half*)&bits);
  }
  store_one(value, dst, dst_at + at, DST_BYTES);
}
