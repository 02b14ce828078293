// Implicit GEMM for GPUs: work-group tiles in local memory.
//
// Tiling: a work-group computes BM pixels by BN channels of one group, BK products a step. An item
// keeps TM x TN sums, as squares of 4 x 4 that lie a part of the tile apart. SLICES items share
// those outputs and take a slice of each step, so that a small layer has enough items. The group
// gathers the next step into registers while it multiplies this one. At the end it passes the
// squares through local memory, to add the slices and to write what is adjacent in either layout.
//
// Contract: the host defines those; PACK, which is 4 if a group's input channels come in fours, or
// else 1; and ADJACENT, if those lie side by side, as in NHWC.
// `weights` is (groups, panels, steps * BK, BN), and the constants have each group filled up to
// whole panels. `products` has an entry for every PACK rows of the weights, and for one step more.
#include "conv/conv.clh"

#define DOWN (BM / TM)  // items
#define ACROSS (BN / TN)
#define ITEMS (DOWN * ACROSS * SLICES)
#define SQUARES (TM / 4 * TN / 4)
#define SLICE (BK / SLICES)

// An item gathers TERMS packs for each of WINDOWS pixels, so that neighbours take what is adjacent.
#define WINDOWS (ADJACENT ? BM * BK / 4 / ITEMS : 1)
#define TERMS (ADJACENT ? 1 : BM * BK / PACK / ITEMS)
#define WEIGHTS ((BK * BN / 4 + ITEMS - 1) / ITEMS)

// In vectors. The odd ones keep a column's elements in different banks.
#define INPUT_PITCH (BM / 4 + 1)
#define STAGE (BK * (INPUT_PITCH + BN / 4))
#define RESULT_PITCH (ACROSS + 1)
#define RESULTS (SLICES * DOWN * 4 * RESULT_PITCH)

#if PACK == 4
typedef Elements Pack;
#define WIDEN_PACK(pack, to) STORE(widen(conv, pack), to)
#else
typedef Element Pack;
#define WIDEN_PACK(pack, to) (*(to) = widen_one(conv, pack))
#endif

INLINE Pack read_pack(global const Element* from, long step) {
#if ADJACENT
  return READ(STORED, from);
#elif PACK == 4
  return (Pack)(from[0], from[step], from[2 * step], from[3 * step]);
#else
  return *from;
#endif
}

// Each of `products` says which input it reads, counted from the window's corner: a long offset,
// and the rows and the columns. Past the last product, the rows lead outside.
kernel __attribute__((reqd_work_group_size(ITEMS, 1, 1))) void conv_gemm_gpu(
    OPERANDS, CONSTANTS, global const int4* restrict products) {
  local float4 shared[2 * STAGE > RESULTS ? 2 * STAGE : RESULTS];
  local Totals biases[BN / 4];
  local Floats factors[BN / 4];
  if (ADJACENT) conv.channels_last = true;  // and not the converse: PoCL 5 miscompiles that
  const Layer layer = LAYER;
  const int item = get_local_id(0) % ITEMS,
            steps = (conv.y.taps * conv.x.taps * conv.group_in + BK - 1) / BK;
  const uint plane = conv.y.out * conv.x.out, pixels = conv.batch * plane;
  const uint panels = (conv.group_out + BN - 1) / BN;
  uint group = get_group_id(0), panel, tile;
  TAKE(panel, group, panels), TAKE(tile, group, (pixels + BM - 1) / BM);
  const long column = (long)group * panels + panel;

  const int first_window = ADJACENT ? item / (BK / 4) : item % BM;
  const int first_term = ADJACENT ? item % (BK / 4) : item / BM * TERMS;
  products += first_term;
  int4 ahead = *products;  // a step early, or the gathers would wait for it
  global const Element* corners[WINDOWS];
  uint tops[WINDOWS], lefts[WINDOWS];
  EACH(i, WINDOWS) {
    uint n = min(tile * BM + first_window + i * (BM / WINDOWS), pixels - 1), x, y;
    TAKE(x, n, conv.x.out), TAKE(y, n, conv.y.out);
    tops[i] = y * conv.y.stride - conv.y.before, lefts[i] = x * conv.x.stride - conv.x.before;
    corners[i] =
        layer.src + place(layer.source, n, group * conv.group_in, (int)tops[i], (int)lefts[i]);
  }
  global const float4* next_row =
      (global const float4*)weights + column * steps * (BK * BN / 4) + item;

  Pack next_inputs[WINDOWS][TERMS];
  float4 next_weights[WEIGHTS];
#define HAS_WEIGHT(i) (BK * BN / 4 % ITEMS == 0 || item + i * ITEMS < BK * BN / 4)
#define FETCH()                                                                                    \
  EACH(i, WEIGHTS)                                                                                 \
    if (HAS_WEIGHT(i)) next_weights[i] = next_row[i * ITEMS];                                      \
  EACH(t, TERMS) {                                                                                 \
    const int4 product = t ? products[t] : ahead;                                                  \
    EACH(i, WINDOWS) {                                                                             \
      global const Element* from = corners[i] + as_long(product.xy);                               \
      next_inputs[i][t] = (Element)(QUANTISED ? conv.src_zero : 0);                                \
      if (inside(conv.y, tops[i] + product.z) && inside(conv.x, lefts[i] + product.w))             \
        next_inputs[i][t] = read_pack(from, layer.source.channel);                                 \
    }                                                                                              \
  }                                                                                                \
  next_row += BK * BN / 4, products += BK / PACK, ahead = *products;

  FETCH();
  if (item < BN / 4) {
    biases[item] = ((global const Totals*)bias)[column * (BN / 4) + item];
    factors[item] = ((global const Floats*)factor)[column * (BN / 4) + item];
  }

  // Two neighbours share their weights and the next two their inputs, which NVIDIA reads at once.
  const int slice = item / (DOWN * ACROSS), across = item / 2 % ACROSS,
            down = item / (2 * ACROSS) % (DOWN / 2) * 2 + item % 2;
  Floats sums[SQUARES][4];
  Totals totals[SQUARES][4];
  EACH(square, SQUARES)
    EACH(i, 4) sums[square][i] = 0.0f, totals[square][i] = 0;

  for (int step = 0; step < steps;) {
    ROLLED for (const int end = min(step + CHUNK / SLICE, steps); step < end; ++step) {
      local float4* staged = shared + (step & 1) * STAGE;
      local float* own_inputs =
          (local float*)(staged + first_term * PACK * INPUT_PITCH) + first_window;
      local float4* own_weights = staged + BK * INPUT_PITCH + item;
      EACH(i, WINDOWS)
        EACH(t, TERMS) {
          float values[PACK];
          WIDEN_PACK(next_inputs[i][t], values);
          EACH(k, PACK)
            own_inputs[(t * PACK + k) * 4 * INPUT_PITCH + i * (BM / WINDOWS)] = values[k];
        }
      EACH(i, WEIGHTS)
        if (HAS_WEIGHT(i)) own_weights[i * ITEMS] = next_weights[i];
      // Before the barrier, or the compiler would put off the loads until after the products.
      if (step + 1 < steps) {
        FETCH();
      }
      barrier(CLK_LOCAL_MEM_FENCE);
      local const float4 *xs = staged + slice * SLICE * INPUT_PITCH + down,
                         *ws = staged + BK * INPUT_PITCH + slice * SLICE * (BN / 4) + across;
      EACH(k, SLICE)
        EACH(square, SQUARES) {
          const float4 x = xs[k * INPUT_PITCH + square / (TN / 4) * DOWN],
                       w = ws[k * (BN / 4) + square % (TN / 4) * ACROSS];
          sums[square][0] += x.s0 * w, sums[square][1] += x.s1 * w;
          sums[square][2] += x.s2 * w, sums[square][3] += x.s3 * w;
        }
    }
    EACH(square, SQUARES)
      EACH(i, 4) totals[square][i] += AS_TOTALS(sums[square][i]), sums[square][i] = 0.0f;
  }

  local Totals* results = (local Totals*)shared;
  local Totals* own_results = results + (slice * DOWN + down) * 4 * RESULT_PITCH + across;
  ROLLED for (int square = 0; square < SQUARES; ++square) {
    barrier(CLK_LOCAL_MEM_FENCE);
    EACH(i, 4) own_results[i * RESULT_PITCH] = totals[0][i];
    EACH(later, SQUARES - 1)
      EACH(i, 4) totals[later][i] = totals[later + 1][i];
    barrier(CLK_LOCAL_MEM_FENCE);
    ROLLED for (int turn = 0; turn < (4 + SLICES - 1) / SLICES; ++turn) {
      const uint at = item + turn * ITEMS;
      const uint row = conv.channels_last ? at / ACROSS : at % (DOWN * 4),
                 four = conv.channels_last ? at % ACROSS : at / (DOWN * 4);
      const uint pixel = tile * BM + square / (TN / 4) * DOWN * 4 + row,
                 own = square % (TN / 4) * ACROSS + four;
      const int channel = panel * BN + own * 4;
      if ((SLICES > 4 && at >= DOWN * 4 * ACROSS) || pixel >= pixels || channel >= conv.group_out)
        continue;
      local const Totals* parts = results + row * RESULT_PITCH + four;
      Totals total = biases[own];
      EACH(s, SLICES) total += parts[s * DOWN * 4 * RESULT_PITCH];
      const uint n = conv.channels_last ? 0 : pixel / plane;
      finish(&layer, total, factors[own],
             place(layer.result, n, group * conv.group_out + channel, 0, pixel - n * plane),
             layer.result.channel, conv.group_out - channel);
    }
  }
}
