// This kernel is a GEMV: it multiplies one row of inputs by the weight matrix.
//
// Tiling: a work-group computes a panel of VECTORS vectors of outputs. Its work-items, a power of
// two up to ITEMS, split K (the reduction dimension) and skip the inputs that are zero. A tree
// reduction adds their partial sums in a fixed order.
//
// Contract: `weights` is (panels, K, PANEL), of type Element. The kernel never reads past the ends
// of `src` and `residual`, and writes all of `dst`.
#include "conv/conv.clh"

#define PANEL (VECTORS * WIDTH)

kernel void conv_gemv(OPERANDS, CONSTANTS) {
  const Layer layer = LAYER;
  local Floats partials[VECTORS][ITEMS];
  const int item = get_local_id(0), items = ITEMS > 1 ? get_local_size(0) : 1;
  const int first = get_group_id(0) * PANEL;
  global const Element* rows = (global const Element*)weights + (long)first * conv.group_in;

  EACH(v, VECTORS) partials[v][item] = 0.0f;
  for (long chunk = item; chunk < conv.group_in; chunk += CHUNK * items) {
    Floats acc[VECTORS];
    EACH(v, VECTORS) acc[v] = 0.0f;
    for (long k = chunk; k < min(chunk + CHUNK * items, (long)conv.group_in); k += items) {
      const float x = input(&layer, k);
      if (x != 0) EACH(v, VECTORS) acc[v] += x * widen(conv, READ(STORED, rows + k * PANEL + v * WIDTH));
    }
    EACH(v, VECTORS) partials[v][item] += acc[v];
  }
#if ITEMS > 1
  for (int stride = items / 2; stride; stride /= 2) {
    barrier(CLK_LOCAL_MEM_FENCE);
    if (item < stride) EACH(v, VECTORS) partials[v][item] += partials[v][item + stride];
  }
#endif
  if (item == 0)
    ROLLED for (int c = first; c < min(first + PANEL, conv.group_out); c += WIDTH)
      epilogue(&layer, partials[(c - first) / WIDTH][0] + LOAD(bias + c), LOAD(factor + c), c, 1,
               conv.group_out - c);
}
