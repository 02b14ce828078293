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
