// This kernel packs a matrix that is already on the device into a `Layout` of plain panels.
//
// Tiling: `lanes` work-items share one step of a panel.
//
// Contract: `rows` and `depth` are the layout's tables, as offsets into `src` or else negative. The
// kernel reads only the elements that they name, and writes all of `dst`.
#define WIDTH 2
#include "common/elements.clh"

#from opkernels._kernels.conv.layout import Arguments

kernel void pack(RESULT(dst), INPUT(src), global const int* rows, long rows_at,
                 global const int* depth, long depth_at, constant Arguments* args) {
  long panel = get_global_id(0);
  if (panel >= args->items) return;
  const long lane = unravel(&panel, args->lanes), first = dst_at + panel * args->width;
  const int column = depth[depth_at + unravel(&panel, args->steps)];
  for (long i = lane; i < args->width; i += args->lanes) {
    const int row = rows[rows_at + panel * args->width + i];
    const float value = (row | column) < 0 ? 0.0f : load_one(src, src_at + row + column);
    store_one(WIDEN_ONE(ELEMENT, NARROW_ONE(ELEMENT, value)), dst, first + i);
  }
}
