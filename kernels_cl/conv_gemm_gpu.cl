// Implicit GEMM for GPUs: work-group tiles in local memory.
//
// Tiling: a work-group computes BM pixels by BN channels of one group, BK products a step. An item
// keeps TM x TN sums, as squares of 4 x 4 that lie a part of the tile apart. SLICES items share those
// outputs and take a slice of each step, so that a small layer has enough items. The group gathers the
// next step into registers while it multiplies this one. At the end it passes the squares through
// local memory, to add the slices and to write what is adjacent in either layout.
//
// Contract: the host defines those, and PACK: 4 for NHWC with a group's inputs in fours, or else 1.
// `weights` is (groups, panels, steps * BK, BN), and the constants have each group filled up to whole
// panels. `products` has an entry for every PACK rows of the weights, and for one step more.
#include "conv.clh"

#define DOWN (BM / TM)  // items
#define ACROSS (BN / TN)
#define ITEMS (DOWN * ACROSS * SLICES)
#define SQUARES (TM / 4 * TN / 4)
#define SLICE (BK / SLICES)

// An item gathers TERMS packs for each of WINDOWS pixels, so that neighbours take what is adjacent.
#define WINDOWS (PACK == 4 ? BM * BK / 4 / ITEMS : 1)
#define TERMS (PACK == 4 ? 1 : BM * BK / ITEMS)
#define WEIGHTS ((BK * BN / 4 + ITEMS - 1) / ITEMS)

// In vectors. The odd ones keep a column's elements in different banks.
#define INPUT_PITCH (BM / 4 + 1)
#define STAGE (BK * (INPUT_PITCH + BN / 4))
#define RESULT_PITCH (ACROSS + 1)
#define RESULTS (SLICES * DOWN * 4 * RESULT_PITCH)

// Which input a product reads, counted from its window's corner. Past the last, `dy` is outside.
typedef struct __attribute__((aligned(16))) { long offset; int dy, dx; } Product;

kernel __attribute__((reqd_work_group_size(ITEMS, 1, 1)))
void conv_gemm_gpu(LAYER_ARGUMENTS, global const Product* restrict products) {
  local float4 shared[2 * STAGE > RESULTS ? 2 * STAGE : RESULTS];
  if (PACK == 4) conv.channels_last = true;
  const Layer layer = LAYER;
  const uint item = get_local_id(0), plane = conv.y.out * conv.x.out, pixels = conv.batch * plane;
  const uint panels = (conv.group_out + BN - 1) / BN;
  const int steps = (conv.y.taps * conv.x.taps * conv.group_in + BK - 1) / BK;
  uint group = get_group_id(0), panel, tile;
  TAKE(panel, group, panels), TAKE(tile, group, (pixels + BM - 1) / BM);

  const uint first_window = PACK == 4 ? item / (BK / 4) : item % BM;
  const uint first_term = PACK == 4 ? item % (BK / 4) : item / BM * TERMS;
  long corners[WINDOWS];
  uint tops[WINDOWS], lefts[WINDOWS];
  EACH(i, WINDOWS) {
    uint n = min(tile * BM + first_window + i * (BM / WINDOWS), pixels - 1), x, y;
    TAKE(x, n, conv.x.out), TAKE(y, n, conv.y.out);
    tops[i] = y * conv.y.stride - conv.y.before, lefts[i] = x * conv.x.stride - conv.x.before;
    corners[i] = place(layer.source, n, group * conv.group_in, (int)tops[i], (int)lefts[i]);
  }
  global const float4* next_row =
      (global const float4*)weights + ((long)group * panels + panel) * steps * (BK * BN / 4) + item;
  products += first_term;

  float next_inputs[WINDOWS][TERMS * PACK];
  float4 next_weights[WEIGHTS];
  Product ahead = *products;  // a step early, or the gathers would wait for it
#define HAS_WEIGHT(i) (BK * BN / 4 % ITEMS == 0 || item + i * ITEMS < BK * BN / 4)
#define FETCH()                                                                                    \
  EACH(t, TERMS) {                                                                                 \
    const Product product = t ? products[t] : ahead;                                               \
    EACH(i, WINDOWS) {                                                                             \
      const bool present = inside(conv.y, tops[i] + product.dy) & inside(conv.x, lefts[i] + product.dx); \
      const long at = corners[i] + product.offset;                                                 \
      if (PACK == 4) vstore4(present ? inputs(&layer, at) : (float4)0.0f, 0, next_inputs[i]);      \
      else next_inputs[i][t] = present ? input(&layer, at) : 0.0f;                                 \
    }                                                                                              \
  }                                                                                                \
  EACH(i, WEIGHTS) if (HAS_WEIGHT(i)) next_weights[i] = next_row[i * ITEMS];                       \
  next_row += BK * BN / 4, products += BK / PACK, ahead = *products;

  // Two neighbours share their weights and the next two their inputs, which NVIDIA reads at once.
  const uint slice = item / (DOWN * ACROSS), across = item / 2 % ACROSS,
             down = item / (2 * ACROSS) % (DOWN / 2) * 2 + item % 2;
  Floats sums[SQUARES][4];
  KEPT Totals totals[SQUARES][4];
  EACH(square, SQUARES) EACH(i, 4) sums[square][i] = 0.0f;
  bool settled = false;

  FETCH();
  for (int step = 0; step < steps; ++step) {
    local float4 *staged = shared + step % 2 * STAGE, *staged_weights = staged + BK * INPUT_PITCH;
    EACH(i, WINDOWS) EACH(k, TERMS * PACK)
      ((local float*)(staged + (first_term * PACK + k) * INPUT_PITCH))[first_window + i * (BM / WINDOWS)] =
          next_inputs[i][k];
    EACH(i, WEIGHTS) if (HAS_WEIGHT(i)) staged_weights[item + i * ITEMS] = next_weights[i];
    barrier(CLK_LOCAL_MEM_FENCE);
    if (step + 1 < steps) { FETCH(); }
    EACH(k, SLICE) EACH(square, SQUARES) {
      const float4 x = staged[(slice * SLICE + k) * INPUT_PITCH + square / (TN / 4) * DOWN + down],
                   w = staged_weights[(slice * SLICE + k) * (BN / 4) + square % (TN / 4) * ACROSS + across];
      sums[square][0] += x.s0 * w, sums[square][1] += x.s1 * w;
      sums[square][2] += x.s2 * w, sums[square][3] += x.s3 * w;
    }
    if ((step + 1) % (CHUNK / SLICE) == 0 && step + 1 < steps) {
      EACH(square, SQUARES) EACH(i, 4) {
        totals[square][i] = AS_TOTALS(sums[square][i]) + (settled ? totals[square][i] : (Totals)0);
        sums[square][i] = 0.0f;
      }
      settled = true;
    }
  }

  Totals squares[SQUARES][4];
  EACH(square, SQUARES) EACH(i, 4) squares[square][i] = AS_TOTALS(sums[square][i]);
  if (settled) EACH(square, SQUARES) EACH(i, 4) squares[square][i] += totals[square][i];
  local Totals* results = (local Totals*)shared;
  ROLLED for (int square = 0; square < SQUARES; ++square) {
    barrier(CLK_LOCAL_MEM_FENCE);
    EACH(i, 4) results[((slice * DOWN + down) * 4 + i) * RESULT_PITCH + across] = squares[0][i];
    EACH(later, SQUARES - 1) EACH(i, 4) squares[later][i] = squares[later + 1][i];
    barrier(CLK_LOCAL_MEM_FENCE);
    EPILOGUE for (int turn = 0; turn < (4 + SLICES - 1) / SLICES; ++turn) {
      const uint at = item + turn * ITEMS;
      const uint row = conv.channels_last ? at / ACROSS : at % (DOWN * 4),
                 column = conv.channels_last ? at % ACROSS : at / (DOWN * 4);
      const uint pixel = tile * BM + square / (TN / 4) * DOWN * 4 + row;
      const int channel = panel * BN + (square % (TN / 4) * ACROSS + column) * 4;
      if ((SLICES > 4 && at >= DOWN * 4 * ACROSS) || pixel >= pixels || channel >= conv.group_out) continue;
      const uint constants = (group * panels * BN + channel) / 4;
      Totals total = ((global const Totals*)bias)[constants];
      const Floats factors = ((global const Floats*)factor)[constants];
      EACH(s, SLICES) total += results[(s * DOWN * 4 + row) * RESULT_PITCH + column];
      const uint n = conv.channels_last ? 0 : pixel / plane;
      finish(&layer, total, factors,
             place(layer.result, n, group * conv.group_out + channel, 0, pixel - n * plane),
             layer.result.channel, conv.group_out - channel);
    }
  }
}
