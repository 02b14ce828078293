// This kernel converts colours: it fuses a pixel reader, a colour matrix and a pixel writer.
//
// Tiling: a line is the one or two rows that share their chroma. A step loads WIDTH 32-bit words of
// each channel from each row, and unpacks them with shifts, so it needs no byte shuffles. With
// WHOLE_LINES, which suits a CPU, a work-item converts a whole line. Otherwise a work-item converts
// one step, and its work-group stages the stores in local memory, so that they are coalesced.
//
// Contract: the host defines WHOLE_LINES, GROUP, DST_LAYOUT, DST_CHANNELS and DST_LUMA_AT, and the
// macros that image.clh needs. The work-group size divides GROUP. The device is little-endian. Rows
// may have any pitch and alignment. Nothing outside the rows is read or written.
#include "image/image.clh"

#define ROWS (SRC_LAYOUT >= SEMIPLANAR || DST_LAYOUT >= SEMIPLANAR ? 2 : 1)
#define SRC_STEP (SRC_LAYOUT == PACKED ? SRC_CHANNELS : SRC_LAYOUT == PAIRS ? 2 : 1)
#define DST_STEP (DST_LAYOUT == PACKED ? DST_CHANNELS : DST_LAYOUT == PAIRS ? 2 : 1)
#define PER_WORD (4 / (int)sizeof(Sample))
#define BITS (32 / PER_WORD)
#define PIXELS (WIDTH * PER_WORD)  // per step

#from opkernels.cvt_color.param import Sizes
typedef struct { global Sample *rows[2], *u, *v; } Line;
typedef VECTOR(uint) Words;
typedef union { Words vector; uint word[WIDTH]; Sample sample[PIXELS]; } Run;
typedef struct __attribute__((packed)) { Words vector; } Unaligned;

// Load a step's `n` consecutive vectors, of which only `count` samples exist, and deinterleave them.
// Lane i of the results gets words i * n to i * n + n - 1, which hold whole pixels.
INLINE void load(Words* words, global const Sample* src, int n, int count) {
  Run runs[4];
  if (count >= n * PIXELS && WHOLE_LINES) {
    EACH(k, n) runs[k].vector = ((global const Unaligned*)src)[k].vector;
  } else if (count >= n * PIXELS && (size_t)src % sizeof(Words) == 0) {  // A GPU needs aligned vector loads.
    EACH(k, n) runs[k].vector = ((global const Words*)src)[k];
  } else {
    Run some[4] = {0};  // A separate array lets `runs` stay in registers.
    for (int i = 0; i < min(count, n * PIXELS); ++i) ((Sample*)some)[i] = src[i];
    EACH(k, n) runs[k].vector = some[k].vector;
  }
  EACH(k, n) {
    Run picked;
    EACH(i, WIDTH) picked.word[i] = runs[(i * n + k) / WIDTH].word[(i * n + k) % WIDTH];
    words[k] = picked.vector;
  }
}

// Interleave and store: the inverse of load(). Without WHOLE_LINES, the whole work-group must make
// this call, and `count` may be negative.
INLINE void store(global Sample* dst, const Words* words, int n, int count, local Words* staging) {
  Run runs[4];
  EACH(k, n) {
    Run picked = {words[k]};
    EACH(i, WIDTH) runs[(i * n + k) / WIDTH].word[(i * n + k) % WIDTH] = picked.word[i];
  }
#if WHOLE_LINES
  if (count >= n * PIXELS) {
    EACH(k, n) ((global Unaligned*)dst)[k].vector = runs[k].vector;
  } else {
    Run some[4];
    EACH(k, n) some[k].vector = runs[k].vector;
    for (int i = 0; i < count; ++i) dst[i] = ((Sample*)some)[i];
  }
#else
  const int item = get_local_id(0), items = get_local_size(0);
  dst -= item * n * PIXELS;
  count = min(count + item * n * PIXELS, items * n * PIXELS);
  EACH(k, n) staging[item * n + k] = runs[k].vector;
  barrier(CLK_LOCAL_MEM_FENCE);
  const int whole = (size_t)dst % sizeof(Words) == 0 ? max(count, 0) / PIXELS : 0;
  EACH(k, n) if (k * items + item < whole) ((global Words*)dst)[k * items + item] = staging[k * items + item];
  for (int i = whole * PIXELS + item; i < count; i += items) dst[i] = ((local Sample*)staging)[i];
  barrier(CLK_LOCAL_MEM_FENCE);
#endif
}

// A PLANAR step has half a vector of each chroma channel. load_half() widens that half to two
// samples per lane, and store_half() narrows it again.
INLINE Words load_half(global const Sample* src, int count) {
  union { VECTOR(ushort) vector; uchar bytes[2 * WIDTH]; } pairs = {0};
  if (count >= 2 * WIDTH && (size_t)src % 2 == 0) return VECTOR(convert_uint)(LOAD((global const ushort*)src));
  for (int i = 0; i < min(count, 2 * WIDTH); ++i) pairs.bytes[i] = src[i];
  return VECTOR(convert_uint)(pairs.vector);
}

INLINE void store_half(global Sample* dst, Words words, int count) {
  const union { VECTOR(ushort) vector; uchar bytes[2 * WIDTH]; } pairs = {VECTOR(convert_ushort)(words)};
  if (count >= 2 * WIDTH && (size_t)dst % 2 == 0) STORE(pairs.vector, (global ushort*)dst);
  else for (int i = 0; i < min(count, 2 * WIDTH); ++i) dst[i] = pairs.bytes[i];
}

INLINE Numbers get(const Words* words, int i) {
#if FLOATS
  return VECTOR(as_float)(words[i]);
#else
  return VECTOR(as_int)(WITHOUT_UNUSED_BITS(words[i / PER_WORD] >> (i % PER_WORD * BITS) & (Sample)-1));
#endif
}

INLINE void set(Words* words, int i, Numbers values) {
  words[i / PER_WORD] |= VECTOR(as_uint)(values) << (i % PER_WORD * BITS);
}

// Select the words that hold channel c: the row's words, or the chroma words for 4:2:0 chroma.
#define HOLDER(layout, row, chroma, c) ((c) && layout >= SEMIPLANAR ? chroma + (layout == PLANAR) * ((c) - 1) : row)

// Convert one step. `count` is the number of pixels from `x` to the end of the row. The caller may
// cap it, but no lower than the end of the work-group's pixels (or the step's, with WHOLE_LINES).
INLINE void convert_step(Line src, Line dst, long x, int count, local Words* staging) {
  const int pairs = (count + 1) >> 1;
  Words rows[2][4], chroma[2];
  EACH(r, ROWS) load(rows[r], src.rows[r] + x * SRC_STEP, SRC_STEP, count * SRC_STEP);
  if (SRC_LAYOUT == SEMIPLANAR) load(chroma, src.u + x, 1, 2 * pairs);
  if (SRC_LAYOUT == PLANAR) chroma[0] = load_half(src.u + x / 2, pairs), chroma[1] = load_half(src.v + x / 2, pairs);

  EACH(r, ROWS) {
    Words row[4] = {0}, uv[2] = {0};
    Numbers inputs[PER_WORD + 1][4];
    EACH(i, PER_WORD) EACH(c, SRC_CHANNELS)
      inputs[i][c] = get(HOLDER(SRC_LAYOUT, rows[r], chroma, c), place(SRC_LAYOUT, SRC_CHANNELS, SRC_LUMA_AT, i, c));
    EACH(i, PER_WORD) {
      const Numbers first = apply(0, inputs[i], 0);
      set(row, place(DST_LAYOUT, DST_CHANNELS, DST_LUMA_AT, i, 0), first);
      if (DST_LAYOUT != PACKED && i % 2) continue;
      if (DST_LAYOUT == PAIRS) EACH(c, SRC_CHANNELS) inputs[i][c] += inputs[i + 1][c];
      EACH(c, DST_CHANNELS) if (c)
        set(HOLDER(DST_LAYOUT, row, uv, c), place(DST_LAYOUT, DST_CHANNELS, DST_LUMA_AT, i, c), apply(c, inputs[i], first));
    }
    store(dst.rows[r] + x * DST_STEP, row, DST_STEP, count * DST_STEP, staging);
    if (r == 0 && DST_LAYOUT == SEMIPLANAR) store(dst.u + x, uv, 1, 2 * pairs, staging);
    if (r == 0 && DST_LAYOUT == PLANAR) store_half(dst.u + x / 2, uv[0], pairs), store_half(dst.v + x / 2, uv[1], pairs);
  }
}

kernel void cvt_color(FRAME(dst), FRAME(src), Pitches dst_pitches, Pitches src_pitches, Sizes sizes) {
  local Words staging[WHOLE_LINES ? 1 : GROUP * DST_STEP];
  const uint items = get_local_size(0);
  const uint across = (sizes.width + GROUP * PIXELS - 1) / (GROUP * PIXELS) * (GROUP / items);  // work-groups per line
  const uint line = WHOLE_LINES ? get_global_id(0) : (uint)get_group_id(0) / across;
  const long image = line / sizes.lines, y = line % sizes.lines * ROWS;
  const long below = min(y + 1, (long)sizes.height - 1);  // An unpaired last row is converted twice.
  const Line src = {{ROW(src, 0, image, y), ROW(src, 0, image, below)}, ROW(src, 1, image, y / 2), ROW(src, 2, image, y / 2)};
  const Line dst = {{ROW(dst, 0, image, y), ROW(dst, 0, image, below)}, ROW(dst, 1, image, y / 2), ROW(dst, 2, image, y / 2)};
#if WHOLE_LINES
  if (image >= sizes.images) return;
  long x = 0;
  for (; x + PIXELS <= sizes.width; x += PIXELS) convert_step(src, dst, x, PIXELS, staging);
  if (x < sizes.width) convert_step(src, dst, x, sizes.width - x, staging);
#else
  const int x = ((uint)get_group_id(0) % across * items + get_local_id(0)) * PIXELS;
  convert_step(src, dst, x, min(sizes.width - x, GROUP * PIXELS), staging);
#endif
}
