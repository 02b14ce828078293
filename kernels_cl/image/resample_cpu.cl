// This kernel resamples on CPU devices: it reads, converts colour, filters horizontally, filters
// vertically, normalises and writes.
//
// Tiling: a work-item computes OUTPUTS channels of a tile of TILE_ROWS rows by WIDTH columns, with one
// column in each SIMD lane. It caches the columns' first CACHED_TAPS taps, and the last CACHED_ROWS
// source rows that it has filtered. A lane loads whole 32-bit words, and extracts its channels with
// shifts.
//
// Contract: see resample.clh. The host also defines WIDTH, TILE_ROWS and the macros of
// component_defines(). Each plane's rows have 4 to 2**31 bytes. The device is little-endian.
#include "image/resample.clh"

#define CACHED_ROWS 4
#define CACHED_TAPS 64
#define PER_WORD (4 / (int)sizeof(Sample))
#define LINE (16 * PER_WORD)  // samples per cache line

// This is a `formats.Component`. `word` is the first component that shares a loaded word with it.
typedef struct { int plane, step, offset, x_shift, word; } Component;
INLINE Component component(int c) {
  const Component all[] = COMPONENTS;
  return all[c];
}
#define WORD(c) component(c).word

typedef union { Floats vector; float lane[WIDTH]; } FloatLanes;
typedef union { VECTOR(int) vector; int lane[WIDTH]; } Lanes;
typedef struct __attribute__((packed)) { int word; } Unaligned;

// A Tap holds each word's offset in its row, in samples, and each channel's offset in its word, in bits.
typedef struct { Lanes starts[SRC_CHANNELS], shifts[SRC_CHANNELS]; FloatLanes weights; } Tap;
typedef struct {
  int slices, skip, most;
  Taps found[WIDTH];
  Lanes counts;
  Floats weight;  // the sum of all taps' weights
  Tap cached[CACHED_TAPS];
} Columns;

// Compute tap `t` of every column. A lane that has no such tap repeats its last tap with a weight of 0.
INLINE const Tap* find_tap(Tap* tap, const Columns* columns, int t) {
  ROLLED for (int i = 0; i < WIDTH; ++i) {
    const Taps taps = columns->found[i];
    const int x = taps.low + t, pixel = max(min(x, taps.high), 0);
    int places[SRC_CHANNELS], starts[SRC_CHANNELS] = {0};
    EACH(c, SRC_CHANNELS) {  // A word ends at its last channel, so that it stays inside the row.
      places[c] = (pixel >> component(c).x_shift) * component(c).step * columns->slices + component(c).offset + columns->skip;
      starts[WORD(c)] = max(starts[WORD(c)], places[c] + 1 - PER_WORD);
    }
    EACH(c, SRC_CHANNELS) {
      tap->starts[c].lane[i] = starts[c];
      tap->shifts[c].lane[i] = (places[c] - starts[WORD(c)]) * (32 / PER_WORD);
    }
    tap->weights.lane[i] = x <= taps.high ? weigh(taps, x) : 0;
  }
  return tap;
}

INLINE void find_columns(Columns* columns, View view, int first, int direction, int slices, int skip) {
  columns->slices = slices, columns->skip = skip, columns->most = 0, columns->weight = 0;
  ROLLED for (int i = 0; i < WIDTH; ++i) {
    const Taps taps = columns->found[i] = find_taps(view, first + i * direction);
    columns->counts.lane[i] = taps.high - taps.low + 1;
    columns->most = max(columns->most, columns->counts.lane[i]);
  }
  Tap spare;
  for (int t = 0; t < columns->most; ++t)
    columns->weight += find_tap(t < CACHED_TAPS ? columns->cached + t : &spare, columns, t)->weights.vector;
}

INLINE void filter_across(Floats* row_acc, const Columns* columns, global const Sample** planes) {
  EACH(c, OUTPUTS) row_acc[c] = 0;
  if (!columns->most) return;
  // Prefetch part of the next work-item's columns, because the hardware prefetcher misses this pattern.
  EACH(c, SRC_CHANNELS) if (component(c).plane == c) {
    const int* starts = columns->cached[0].starts[c].lane;
    const int lines = min((starts[WIDTH - 1] - starts[0]) / LINE + 2, WIDTH);
    ROLLED for (int i = 1; i <= lines; ++i) PREFETCH(planes[c] + starts[WIDTH - 1] + i * LINE);
  }
  Tap spare;
  for (int t = 0; t < columns->most; ++t) {
    const Tap* tap = t < CACHED_TAPS ? columns->cached + t : find_tap(&spare, columns, t);
    Lanes words[SRC_CHANNELS];
    Numbers inputs[SRC_CHANNELS];
    EACH(c, SRC_CHANNELS) {
      if (WORD(c) == c)  // Without volatile, these loads become a gather instruction, which is slower.
        EACH(i, WIDTH) words[c].lane[i] = ((volatile global const Unaligned*)(planes[component(c).plane] + tap->starts[c].lane[i]))->word;
#if FLOATS
      inputs[c] = t < columns->counts.vector ? VECTOR(as_float)(words[c].vector) : 0;  // 0 * Inf would be NaN.
#else
      inputs[c] = words[WORD(c)].vector >> tap->shifts[c].vector & (Sample)-1;
#endif
    }
    Numbers colour[OUTPUTS];
#define COMPONENT(c) inputs[c]
    TRANSFORM
    EACH(c, OUTPUTS) row_acc[c] = fma(tap->weights.vector, VECTOR(convert_float)(colour[c]), row_acc[c]);
  }
}

// This avoids `clamp`, and put() avoids `rint`, since both are slow in PoCL. NaN saturates to 0.
INLINE Floats saturated(Floats x, float white) { return x > 0 ? (x < white ? x : white) : 0; }

INLINE void put(global Result* dst, Floats values) {
#if IS(RESULT, UInt8)  // Adding 1.5 * 2**23 leaves the nearest integer in the low bits.
  typedef struct __attribute__((packed)) { VECTOR(uchar) vector; } Bytes;  // vstore would store byte by byte.
  ((global Bytes*)dst)->vector = VECTOR(convert_uchar)(VECTOR(as_int)(saturated(values, 255) + 0x1.8p23f));
#elif IS(RESULT, Int8)
  STORE(VECTOR(convert_char)(VECTOR(as_int)(clamp(values, -128.0f, 127.0f) + 0x1.8p23f) << 24 >> 24), dst);
#elif IS(RESULT, UInt16)
  STORE(VECTOR(convert_ushort)(VECTOR(as_int)(saturated(values, 65535) + 0x1.8p23f)), dst);
#else
  STORE(NARROW(RESULT, values), dst);
#endif
}

// Write the first `count` lanes of `n` channels, with an output pixel stride of `step`.
INLINE void write(global Result* dst, const FloatLanes* values, int n, long step, int count) {
  if (count < WIDTH || step != n) {
    ROLLED for (int i = 0; i < min(count, WIDTH); ++i) EACH(c, n) put_one(dst + i * step + c, values[c].lane[i]);
    return;
  }
  EACH(k, n) {
    FloatLanes run;
    EACH(i, WIDTH) run.lane[i] = values[(k * WIDTH + i) % n].lane[(k * WIDTH + i) / n];
    put(dst + k * WIDTH, run.vector);
    PREFETCH(dst + (k + n) * WIDTH);
  }
}

kernel void resample_cpu(global Result* dst, long dst_at, global const long* views, long views_at,
                         FRAME(Sample, src), Pitches src_pitches, Settings s) {
  const int slices = CEIL_DIV(s.depth, OUTPUTS);
  long image = get_global_id(0);
  int slice, left, top;
  UNRAVEL(slice, image, slices), UNRAVEL(left, image, CEIL_DIV(s.width, WIDTH)), UNRAVEL(top, image, CEIL_DIV(s.height, TILE_ROWS));
  if (image >= s.images) return;
  left *= WIDTH, top *= TILE_ROWS;

  global const View* own = (global const View*)(views + views_at) + 2 * image;
  const View down = views ? own[0] : s.view[0];
  const long n = views ? 0 : image, plane = (long)s.height * s.width;
  Columns columns;
  find_columns(&columns, views ? own[1] : s.view[1], s.flip_x ? s.width - 1 - left : left, s.flip_x ? -1 : 1, slices, slice * OUTPUTS);
  const Floats across_norm = 1 / columns.weight;
  Floats cached[CACHED_ROWS][OUTPUTS];
  int cached_rows[CACHED_ROWS];
  EACH(k, CACHED_ROWS) cached_rows[k] = -1;

  for (int y = top; y < min(top + TILE_ROWS, s.height); ++y) {
    const Taps rows = find_taps(down, y);
    Floats acc[OUTPUTS] = {0};
    float down_weight = 0;
    for (int j = rows.low; j <= rows.high; ++j) {
      const uint k = (uint)j % CACHED_ROWS;
      if (cached_rows[k] != j) {
        global const Sample* planes[3] = {ROW(src, 0, n, j), ROW(src, 1, n, j >> Y_SHIFT), ROW(src, 2, n, j >> Y_SHIFT)};
        filter_across(cached[k], &columns, planes);
        cached_rows[k] = j;
      }
      const float weight = weigh(rows, j);
      down_weight += weight;
      EACH(c, OUTPUTS) acc[c] = fma((Floats)weight, cached[k][c], acc[c]);
    }

    const Floats norm = 1 / down_weight * across_norm;
    FloatLanes values[OUTPUTS];
    EACH(c, OUTPUTS) {
      Floats value = acc[c] * norm;
      if (!FLOATS) value = saturated(value, (Sample)-1);
      value = (rows.low > rows.high ? 0 : columns.counts.vector) == 0 ? s.fills[c] : value;
      values[c].vector = value * s.gains[c] + s.offsets[c];
    }
    const long row = s.flip_y ? s.height - 1 - y : y, step = TRANSPOSED ? s.height : 1;
    const long pixel = image * plane + (TRANSPOSED ? left * step + row : row * s.width + left);
    if (CHANNELS_FIRST) {
      EACH(c, OUTPUTS) write(dst + dst_at + (image * (OUTPUTS - 1) + c) * plane + pixel, values + c, 1, step, s.width - left);
    } else {
      write(dst + dst_at + (pixel * slices + slice) * OUTPUTS, values, OUTPUTS, step * slices * OUTPUTS, s.width - left);
    }
  }
}
