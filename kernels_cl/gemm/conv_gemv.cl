// One row times a matrix.
//
// Tiling: a work-group takes a panel of VECTORS vectors of outputs. Its items, a power of two up to
// ITEMS, share the depth and skip the inputs that are zero. Their sums meet in a fixed order.
//
// Contract: the weights are (panels, depth, panel) of Element. Reads nothing outside `src` and
// `residual`, and writes all of `dst`.
#include "conv/conv.clh"

#define PANEL (VECTORS * WIDTH)

kernel void conv_gemv(OPERANDS, CONSTANTS) {
  const Layer layer = LAYER;
  local Floats parts[VECTORS][ITEMS];
  const int own = get_local_id(0), items = ITEMS > 1 ? get_local_size(0) : 1;
  const int first = get_group_id(0) * PANEL;
  global const Element* rows = (global const Element*)weights + (long)first * conv.group_in;

  EACH(v, VECTORS) parts[v][own] = 0.0f;
  for (long chunk = own; chunk < conv.group_in; chunk += CHUNK * items) {
    Floats sums[VECTORS];
    EACH(v, VECTORS) sums[v] = 0.0f;
    for (long k = chunk; k < min(chunk + CHUNK * items, (long)conv.group_in); k += items) {
      const float x = input(&layer, k);
      if (x != 0) EACH(v, VECTORS) sums[v] += x * widen(conv, READ(STORED, rows + k * PANEL + v * WIDTH));
    }
    EACH(v, VECTORS) parts[v][own] += sums[v];
  }
#if ITEMS > 1
  for (int apart = items / 2; apart; apart /= 2) {
    barrier(CLK_LOCAL_MEM_FENCE);
    if (own < apart) EACH(v, VECTORS) parts[v][own] += parts[v][own + apart];
  }
#endif
  if (own == 0)
    ROLLED for (int c = first; c < min(first + PANEL, conv.group_out); c += WIDTH)
      finish(&layer, parts[(c - first) / WIDTH][0] + LOAD(bias + c), LOAD(factor + c), c, 1,
             conv.group_out - c);
}
