// This kernel is an implicit GEMM for GPUs, with double-buffered tiles in local memory.
//
// Tiling: a work-group computes BM pixels by BN output channels of one group, and advances through
// K (the reduction dimension) in steps of BK. A work-item keeps TM x TN accumulators, as 4 x 4
// squares that are spread evenly over the tile. SLICES work-items compute the same outputs, each
// from its own slice of every step (sliced-K), so that a small layer has enough work-items. The
// work-group prefetches the next step into registers while it multiplies the current one. The
// epilogue passes the squares through local memory, to add the slices and to coalesce the stores in
// either layout.
//
// Contract: the host defines BM, BN, BK, TM, TN and SLICES. It defines PACK as 4 if a group's input
// channels are a multiple of 4, or else 1, and sets ADJACENT if a pack of 4 is contiguous (NHWC).
// A prologue needs ADJACENT.
// `weights` is (groups, panels, steps * BK, BN), and `bias` and `factor` have each group padded to
// whole panels. `im2col` has an entry for every PACK rows of the weights, and for one step more.
#include "gemm/prologue.clh"

// The work-items of one slice form a grid of DOWN by ACROSS.
#define DOWN (BM / TM)
#define ACROSS (BN / TN)
#define ITEMS (DOWN * ACROSS * SLICES)
#define SQUARES (TM / 4 * TN / 4)
#define SLICE (BK / SLICES)

// In each step, a work-item loads PACKS packs for each of WINDOWS pixels, and up to WEIGHTS vectors
// of weights. The split lets neighbouring work-items read adjacent memory.
#define WINDOWS (ADJACENT ? BM * BK / 4 / ITEMS : 1)
#define PACKS (ADJACENT ? 1 : BM * BK / PACK / ITEMS)
#define WEIGHTS ((BK * BN / 4 + ITEMS - 1) / ITEMS)

// These sizes are in vectors. The pitches are odd, to avoid bank conflicts down a column.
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

// An entry of `im2col` locates the input for one k, relative to the window's top left corner: .xy
// is a 64-bit offset, .z counts rows and .w columns. Past the end of K, .z falls outside the image.
// `depths` has the planes that each entry counts, or -1 past the end. Only a volume or a border needs it.
kernel __attribute__((reqd_work_group_size(ITEMS, 1, 1))) void conv_gemm_gpu(
    OPERANDS, PROLOGUE_OPERANDS CONSTANTS, global const int4* restrict im2col,
    global const int* restrict depths) {
  local float4 shared[2 * STAGE > RESULTS ? 2 * STAGE : RESULTS];
  local Totals biases[BN / 4];
  local Floats factors[BN / 4];
  // Only NHWC is made a compile-time constant, since PoCL 5 miscompiles the same for NCHW.
  if (ADJACENT) conv.channels_last = true;
  const Layer layer = LAYER;
  const int item = get_local_id(0) % ITEMS,
            steps = (planes_of_taps(conv) * conv.y.taps * conv.x.taps * conv.group_in + BK - 1) / BK;
  const uint plane = conv.y.out * conv.x.out, pixels = conv.batch * plane;
  const uint panels = (conv.group_out + BN - 1) / BN;
  uint group = get_group_id(0), panel, tile;
  UNRAVEL(panel, group, panels), UNRAVEL(tile, group, (pixels + BM - 1) / BM);
  const long column = (long)group * panels + panel;

  const int first_window = ADJACENT ? item / (BK / 4) : item % BM;
  const int first_pack = ADJACENT ? item % (BK / 4) : item / BM * PACKS;
  im2col += first_pack, depths += first_pack;
  int4 next_entry = *im2col;  // This is loaded a step early, or the gathers would wait for it.
  global const Element* corners[WINDOWS];
  uint fronts[WINDOWS], tops[WINDOWS], lefts[WINDOWS], images[WINDOWS];
  EACH(i, WINDOWS) {
    uint n = min(tile * BM + first_window + i * (BM / WINDOWS), pixels - 1), x, y;
    UNRAVEL(x, n, conv.x.out), UNRAVEL(y, n, conv.y.out);
    images[i] = n, fronts[i] = front_of(conv.z, n);
    tops[i] = y * conv.y.stride - conv.y.before, lefts[i] = x * conv.x.stride - conv.x.before;
    corners[i] =
        layer.src + offset_of(layer.source, n, group * conv.group_in, (int)tops[i], (int)lefts[i]);
  }
  global const float4* next_row =
      (global const float4*)weights + column * steps * (BK * BN / 4) + item;

  Pack next_inputs[WINDOWS][PACKS];
  float4 next_weights[WEIGHTS];
#define HAS_WEIGHT(i) (BK * BN / 4 % ITEMS == 0 || item + i * ITEMS < BK * BN / 4)
#define FETCH()                                                                                    \
  EACH(i, WEIGHTS)                                                                                 \
    if (HAS_WEIGHT(i)) next_weights[i] = next_row[i * ITEMS];                                      \
  EACH(t, PACKS) {                                                                                 \
    const int4 entry = t ? im2col[t] : next_entry;                                                 \
    EACH(i, WINDOWS) {                                                                             \
      const int dz = VOLUME || BORDERED ? depths[t] : 0;                                           \
      const int z = fronts[i] + dz, y = tops[i] + entry.z, x = lefts[i] + entry.w;                 \
      global const Element* from =                                                                 \
          corners[i] + as_long(entry.xy) + moved(conv, layer.source, z, y, x);                     \
      next_inputs[i][t] = (Element)(QUANTISED ? conv.src_zero : 0);                                \
      if (dz >= 0 && has_input(conv, z, y, x))                                                     \
        next_inputs[i][t] = read_pack(from, layer.source.channel);                                 \
    }                                                                                              \
  }                                                                                                \
  next_row += BK * BN / 4, im2col += BK / PACK, depths += BK / PACK, next_entry = *im2col;

  FETCH();
  if (item < BN / 4) {
    biases[item] = ((global const Totals*)bias)[column * (BN / 4) + item];
    factors[item] = ((global const Floats*)factor)[column * (BN / 4) + item];
  }

  // Work-items 2i and 2i + 1 read the same weights, and the next pair reads the same inputs as this
  // pair. An NVIDIA GPU serves such reads of local memory as one broadcast.
  const int slice = item / (DOWN * ACROSS), across = item / 2 % ACROSS,
            down = item / (2 * ACROSS) % (DOWN / 2) * 2 + item % 2;
  Floats acc[SQUARES][4];
  Totals totals[SQUARES][4];
  EACH(square, SQUARES)
    EACH(i, 4) acc[square][i] = 0.0f, totals[square][i] = 0;

  for (int step = 0; step < steps;) {
    ROLLED for (const int end = min(step + CHUNK / SLICE, steps); step < end; ++step) {
      local float4* staged = shared + (step & 1) * STAGE;
      local float* own_inputs =
          (local float*)(staged + first_pack * PACK * INPUT_PITCH) + first_window;
      local float4* own_weights = staged + BK * INPUT_PITCH + item;
      EACH(i, WINDOWS)
        EACH(t, PACKS) {
          float values[PACK];
          WIDEN_PACK(next_inputs[i][t], values);
#if PROLOGUE
          STORE(APPLY_PROLOGUE(LOAD(values), images[i], step * BK + first_pack * PACK), values);
#endif
          EACH(k, PACK)
            own_inputs[(t * PACK + k) * 4 * INPUT_PITCH + i * (BM / WINDOWS)] = values[k];
        }
      EACH(i, WEIGHTS)
        if (HAS_WEIGHT(i)) own_weights[i * ITEMS] = next_weights[i];
      // The prefetch precedes the barrier, or the compiler would sink it below the arithmetic.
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
          acc[square][0] += x.s0 * w, acc[square][1] += x.s1 * w;
          acc[square][2] += x.s2 * w, acc[square][3] += x.s3 * w;
        }
    }
    EACH(square, SQUARES)
      EACH(i, 4) totals[square][i] += AS_TOTALS(acc[square][i]), acc[square][i] = 0.0f;
  }

  local Totals* results = (local Totals*)shared;
  local Totals* own_results = results + (slice * DOWN + down) * 4 * RESULT_PITCH + across;
  ROLLED for (int square = 0; square < SQUARES; ++square) {
    barrier(CLK_LOCAL_MEM_FENCE);
    EACH(i, 4) own_results[i * RESULT_PITCH] = totals[0][i];
    EACH(later, SQUARES - 1)
      EACH(i, 4) totals[later][i] = totals[later + 1][i];
    barrier(CLK_LOCAL_MEM_FENCE);
    ROLLED for (int pass = 0; pass < (4 + SLICES - 1) / SLICES; ++pass) {
      const uint at = item + pass * ITEMS;
      const uint row = conv.channels_last ? at / ACROSS : at % (DOWN * 4),
                 vec = conv.channels_last ? at % ACROSS : at / (DOWN * 4);
      const uint pixel = tile * BM + square / (TN / 4) * DOWN * 4 + row,
                 tile_vec = square % (TN / 4) * ACROSS + vec;
      const int channel = panel * BN + tile_vec * 4;
      if ((SLICES > 4 && at >= DOWN * 4 * ACROSS) || pixel >= pixels || channel >= conv.group_out)
        continue;
      local const Totals* partials = results + row * RESULT_PITCH + vec;
      Totals total = biases[tile_vec];
      EACH(s, SLICES) total += partials[s * DOWN * 4 * RESULT_PITCH];
      const uint n = conv.channels_last && !VOLUME ? 0 : pixel / plane;
      epilogue(&layer, total, factors[tile_vec],
               offset_of(layer.result, n, group * conv.group_out + channel, 0, pixel - n * plane),
             layer.result.channel, conv.group_out - channel);
    }
  }
}
