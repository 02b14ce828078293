// This kernel packs a matrix that is already on the device into a `Layout`.
//
// Tiling: `lanes` work-items share the `width` rows of one panel, at one step along the depth.
//
// Contract: `rows` and `depth` are the layout's tables, as offsets into `src` or else negative. Its
// A, C and D are 1, and it has no TF32 parts. The kernel reads only the elements that the tables
// name, and writes all of `dst`. It rounds to ELEMENT and then to DST.
#include "common/real.clh"

#from opkernels._kernels.conv.live import Arguments

kernel void pack(global STORAGE(DST)* dst, long dst_at, global const STORAGE(SRC)* src, long src_at,
                 global const int* rows, global const int* depth, constant Arguments* args) {
  long panel = get_global_id(0);
  if (panel >= args->items) return;
  const long lane = unravel(&panel, args->lanes), first = dst_at + panel * args->width;
  const int column = depth[unravel(&panel, args->steps)];
  for (long i = lane; i < args->width; i += args->lanes) {
    const int row = rows[panel * args->width + i];
    const Real value = (row | column) < 0 ? 0 : WIDEN_ONE(SRC, src[src_at + row + column]);
    dst[first + i] = NARROW_ONE(DST, WIDEN_ONE(ELEMENT, NARROW_ONE(ELEMENT, value)));
  }
}
