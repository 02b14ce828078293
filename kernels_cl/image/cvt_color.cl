// This kernel converts colours: it loads a cell's input rows, runs its formula, and stores its output
// rows. opkernels/_kernels/pixels/cell.py describes cells, lines and rows.
//
// Tiling: a step gives each of WIDTH lanes CELLS cells. A lane holds them as whole 32-bit words, and
// unpacks those with shifts, so it needs no byte shuffles. With WHOLE_LINES, which suits a CPU, a
// work-item converts a whole line. Otherwise a work-item converts one step, and its work-group stages
// the stores in local memory, so that they are coalesced.
//
// Contract: the host defines WHOLE_LINES, GROUP, CELLS and the macros of cell_defines(). A lane has two
// bytes of a row or whole words, and at most STAGED_WORDS of an output row. The work-group size divides GROUP. The device is
// little-endian. Rows may have any pitch and alignment. Nothing outside the rows is read or written.
#include "image/image.clh"

#from opkernels.cvt_color.param import Sizes

#define MOST_WORDS 8
#define MARGIN 4  // the most words that a lane reads on either side of its own

typedef STORAGE(DST) Result;
typedef VECTOR(uint) Words;
typedef union { Words vector; uint word[WIDTH]; } Run;
typedef struct __attribute__((packed)) { Words vector; } Unaligned;
typedef struct __attribute__((packed)) { VECTOR(ushort) vector; } UnalignedHalves;

// A span is the part of a row from a step's first byte on. `first` and `end` are the row's ends,
// counted from there, and the meanings of its bytes repeat after `period`.
typedef struct { global uchar* start; int first, end, period; } Span;

INLINE Span span_of(global uchar* row, long at, long length, int period) {
  const Span span = {row + at, max(-at, -1024L), min(length - at, 1L << 20), period};
  return span;
}

// Return the `size` bytes from `at` on as one word. The row's ends repeat beyond it.
INLINE uint word_at(Span span, int at, int size) {
  uint word = 0;
  if (at >= span.first && at + size <= span.end) {
    EACH(k, size) word |= (uint)span.start[at + k] << 8 * k;
  } else {
    ROLLED for (int k = 0; k < size; ++k) {
      int i = at + k;
      if (i < span.first) i = span.first + (uint)(i - span.first + 64 * span.period) % span.period;
      if (i >= span.end) i = span.end - span.period + (uint)(i - span.end) % span.period;
      word |= (uint)span.start[i] << 8 * k;
    }
  }
  return word;
}

// Load a step's part of a row, of which a lane has `bytes`. Lane i of `words[MARGIN + k]` gets word k of
// lane i's part, where k also covers the `before` and `after` bytes around it.
INLINE void load(Words* words, Span span, int bytes, int before, int after) {
  const int size = min(bytes, 4), n = bytes / size, left = (before + size - 1) / size, right = (after + size - 1) / size;
  const bool whole = span.end >= WIDTH * bytes;
  Run runs[MOST_WORDS];
  if (whole && size == 2 && (WHOLE_LINES || (size_t)span.start % (2 * WIDTH) == 0)) {
    runs[0].vector = VECTOR(convert_uint)(WHOLE_LINES ? ((global UnalignedHalves*)span.start)->vector : *(global VECTOR(ushort)*)span.start);
  } else if (whole && WHOLE_LINES) {
    EACH(k, n) runs[k].vector = ((global Unaligned*)span.start)[k].vector;
  } else if (whole && size == 4 && (size_t)span.start % sizeof(Words) == 0) {  // A GPU needs aligned vector loads.
    EACH(k, n) runs[k].vector = ((global Words*)span.start)[k];
  } else {
    Run some[MOST_WORDS];  // A separate array lets `runs` stay in registers.
    ROLLED for (int i = 0; i < n * WIDTH; ++i) ((uint*)some)[i] = word_at(span, i * size, size);
    EACH(k, n) runs[k].vector = some[k].vector;
  }
  uint outside[2 * MARGIN];
  EACH(k, left) outside[MARGIN - 1 - k] = word_at(span, -(k + 1) * size, size);
  EACH(k, right) outside[MARGIN + k] = word_at(span, (n * WIDTH + k) * size, size);
  EACH(k, left + n + right) {
    Run picked;
    EACH(lane, WIDTH) {
      const int i = lane * n + k - left;
      picked.word[lane] = i < 0 ? outside[MARGIN + i] : i < n * WIDTH ? runs[i / WIDTH].word[i % WIDTH] : outside[MARGIN + i - n * WIDTH];
    }
    words[MARGIN - left + k] = picked.vector;
  }
}

// Interleave and store: the inverse of load(). Without WHOLE_LINES, the whole work-group must make
// this call, and the span's end may be negative.
INLINE void store(Span span, const Words* words, int bytes, local Words* staging) {
  const int n = bytes / 4;
  if (bytes == 2) {
    const union { VECTOR(ushort) vector; uchar bytes[2 * WIDTH]; } halves = {VECTOR(convert_ushort)(words[0])};
    if (span.end >= 2 * WIDTH && (size_t)span.start % 2 == 0) STORE(halves.vector, (global ushort*)span.start);
    else for (int i = 0; i < min(span.end, 2 * WIDTH); ++i) span.start[i] = halves.bytes[i];
    return;
  }
  Run runs[MOST_WORDS];
  EACH(k, n) {
    Run picked = {words[k]};
    EACH(i, WIDTH) runs[(i * n + k) / WIDTH].word[(i * n + k) % WIDTH] = picked.word[i];
  }
#if WHOLE_LINES
  if (span.end >= WIDTH * bytes) {
    EACH(k, n) ((global Unaligned*)span.start)[k].vector = runs[k].vector;
  } else {
    Run some[MOST_WORDS];
    EACH(k, n) some[k].vector = runs[k].vector;
    for (int i = 0; i < span.end; ++i) span.start[i] = ((uchar*)some)[i];
  }
#else
  const int item = get_local_id(0), items = get_local_size(0);
  global uchar* dst = span.start - item * WIDTH * bytes;
  const int count = min(span.end + item * WIDTH * bytes, items * WIDTH * bytes);
  EACH(k, n) staging[item * n + k] = runs[k].vector;
  barrier(CLK_LOCAL_MEM_FENCE);
  const int whole = (size_t)dst % sizeof(Words) == 0 ? max(count, 0) / sizeof(Words) : 0;
  EACH(k, n) if (k * items + item < whole) ((global Words*)dst)[k * items + item] = staging[k * items + item];
  for (int i = whole * sizeof(Words) + item; i < count; i += items) dst[i] = ((local uchar*)staging)[i];
  barrier(CLK_LOCAL_MEM_FENCE);
#endif
}

// Return the sample at byte `at` of a lane's part, which it holds in words of `size` bytes.
INLINE Numbers get(const Words* words, int at, int size) {
  const Words word = words[(at + MARGIN * size) / size];
#if FLOATS
  return VECTOR(as_float)(word);
#else
  return VECTOR(as_int)(word >> (at + MARGIN * size) % size * 8 & (Sample)-1);
#endif
}

INLINE void put(Words* words, int at, Numbers values) {
#if !FLOATS
  values = MAXIMUM(MINIMUM(values, (Numbers)(Result)-1), (Numbers)0);
#endif
  words[at / 4] |= VECTOR(as_uint)(values) << at % 4 * 8;
}

#define SPAN(frame, type, plane, y, step, pixel, period, x_shift) \
  span_of((global uchar*)ROW(frame, plane, image, y), x * step * sizeof(type), \
          (long)((sizes.width + x_shift) >> x_shift) * pixel * sizeof(type), period * sizeof(type))
#define INPUT(name, plane, rows, offset, step, before, after, pixel, period, x_shift, y_shift) \
  Words name[MARGIN + MOST_WORDS + MARGIN]; \
  const int name##_bytes = step * sizeof(Sample); \
  load(name, SPAN(src, Sample, plane, max(min(line * rows + offset, (sizes.height - 1) >> y_shift), 0), step, pixel, period, x_shift), \
       CELLS * name##_bytes, before * sizeof(Sample), after * sizeof(Sample));
#define OUTPUT(name, plane, rows, offset, step, before, after, pixel, period, x_shift, y_shift) \
  Words name[MOST_WORDS] = {0}; \
  const int name##_bytes = step * sizeof(Result);
#define STORE_ROW(name, plane, rows, offset, step, before, after, pixel, period, x_shift, y_shift) { \
  Span span = SPAN(dst, Result, plane, line * rows + offset, step, pixel, period, x_shift); \
  if (line * rows + offset > (sizes.height - 1) >> y_shift) span.end = -(1 << 20); \
  store(span, name, CELLS * name##_bytes, staging); }
#define GET(name, index) get(name, cell * name##_bytes + (index) * (int)sizeof(Sample), min(CELLS * name##_bytes, 4))
#define PUT(name, index, value) put(name, cell * name##_bytes + (index) * (int)sizeof(Result), value)

kernel void cvt_color(FRAME(Result, dst), FRAME(Sample, src), Pitches dst_pitches, Pitches src_pitches, Sizes sizes) {
  local Words staging[WHOLE_LINES ? 1 : GROUP * STAGED_WORDS];
  const uint items = get_local_size(0);
  const uint across = CEIL_DIV(sizes.cells, GROUP * WIDTH * CELLS) * (GROUP / items);  // work-groups per line
  const uint index = WHOLE_LINES ? get_global_id(0) : (uint)get_group_id(0) / across;
  const long image = index / sizes.lines;
  const int line = index % sizes.lines;
#if WHOLE_LINES
  if (image >= sizes.images) return;
  for (long x = 0; x < sizes.cells; x += WIDTH * CELLS)
#else
  const long x = ((uint)get_group_id(0) % across * items + get_local_id(0)) * WIDTH * CELLS;
#endif
  {
    EACH_INPUT(INPUT)
    EACH_OUTPUT(OUTPUT)
    EACH(cell, CELLS) { CELL }
    EACH_OUTPUT(STORE_ROW)
  }
}
