// Colour conversion: a reader, a matrix and a writer.
//
// Tiling: a step takes WIDTH pixels from each row of a line, which is the one or two rows that
// share their chroma. A work-item takes one step, or with WHOLE_LINES, as suits a CPU, a line.
//
// Contract: the host defines WHOLE_LINES, DST_LAYOUT, DST_CHANNELS and DST_LUMA_AT, and what
// image.clh needs. Rows may have any pitch and alignment. Nothing outside them is read or written.
#include "image.clh"

#define ROWS (SRC_LAYOUT >= SEMIPLANAR || DST_LAYOUT >= SEMIPLANAR ? 2 : 1)
#define SRC_STEP (SRC_LAYOUT == PACKED ? SRC_CHANNELS : SRC_LAYOUT == PAIRS ? 2 : 1)
#define DST_STEP (DST_LAYOUT == PACKED ? DST_CHANNELS : DST_LAYOUT == PAIRS ? 2 : 1)

typedef struct { int images, height, width, lines; } Sizes;
typedef VECTOR(SAMPLE) Samples;
typedef union { Samples vector; Sample lane[WIDTH]; uint4 quad[sizeof(Samples) / 16]; uint2 duo[2]; } Lanes;
#define AT(run, i) run[(i) / WIDTH].lane[(i) % WIDTH]

// A run is `size` samples, a multiple of WIDTH / 2, of which the first `count` exist.
// GPUs load wide only from aligned addresses.
INLINE void load(Lanes* run, global const Sample* src, int size, int count) {
  const int bytes = size * sizeof(Sample);
  if (WHOLE_LINES && count == size && size >= WIDTH) {
    EACH(i, size / WIDTH) run[i].vector = LOAD(src + i * WIDTH);
  } else if (!WHOLE_LINES && count == size && bytes == 8 && (size_t)src % 8 == 0) {
    run[0].duo[0] = *(global const uint2*)src;
  } else if (!WHOLE_LINES && count == size && bytes > 8 && (size_t)src % 16 == 0) {
    EACH(i, bytes / 16) run[i / sizeof(Sample)].quad[i % sizeof(Sample)] = ((global const uint4*)src)[i];
  } else {
    EACH(i, size) AT(run, i) = i < count ? src[i] : 0;
  }
}

INLINE void store(global Sample* dst, const Lanes* run, int size, int count) {
  const int bytes = size * sizeof(Sample);
  if (WHOLE_LINES && count == size && size >= WIDTH) {
    EACH(i, size / WIDTH) STORE(run[i].vector, dst + i * WIDTH);
  } else if (!WHOLE_LINES && count == size && bytes == 8 && (size_t)dst % 8 == 0) {
    *(global uint2*)dst = run[0].duo[0];
  } else if (!WHOLE_LINES && count == size && bytes > 8 && (size_t)dst % 16 == 0) {
    EACH(i, bytes / 16) ((global uint4*)dst)[i] = run[i / sizeof(Sample)].quad[i % sizeof(Sample)];
  } else {
    EACH(i, size) if (i < count) dst[i] = AT(run, i);
  }
}

INLINE Numbers read_channel(const Lanes* row, const Lanes* chroma, int channel) {
  const Lanes* run = channel && SRC_LAYOUT >= SEMIPLANAR ? chroma + (SRC_LAYOUT == PLANAR) * (channel - 1) : row;
  Lanes samples;
  EACH(i, WIDTH) samples.lane[i] = AT(run, place(SRC_LAYOUT, SRC_CHANNELS, SRC_LUMA_AT, i, channel));
  return WITHOUT_UNUSED_BITS(VECTOR(JOIN(convert_, NUMBER))(samples.vector));
}

INLINE void write_channel(Lanes* row, Lanes* chroma, int channel, Numbers values) {
  Lanes* run = channel && DST_LAYOUT >= SEMIPLANAR ? chroma + (DST_LAYOUT == PLANAR) * (channel - 1) : row;
  Lanes samples;
  samples.vector = VECTOR(JOIN(convert_, SAMPLE))(values);
  EACH(i, WIDTH)
    if (DST_LAYOUT == PACKED || channel == 0 || i % 2 == 0)
      AT(run, place(DST_LAYOUT, DST_CHANNELS, DST_LUMA_AT, i, channel)) = samples.lane[i];
}

typedef struct { global Sample *rows[2], *u, *v; } Line;

INLINE void convert_step(Line src, Line dst, long x, int count) {
  const int pairs = (count + 1) / 2;
  Lanes rows[2][SRC_STEP], chroma[2];
  EACH(r, ROWS) load(rows[r], src.rows[r] + x * SRC_STEP, WIDTH * SRC_STEP, count * SRC_STEP);
  if (SRC_LAYOUT == SEMIPLANAR) load(chroma, src.u + x, WIDTH, 2 * pairs);
  if (SRC_LAYOUT == PLANAR) EACH(c, 2) load(chroma + c, (c ? src.v : src.u) + x / 2, WIDTH / 2, pairs);

  EACH(r, ROWS) {
    Numbers inputs[SRC_CHANNELS];
    Lanes row[DST_STEP], uv[2];
    EACH(c, SRC_CHANNELS) inputs[c] = read_channel(rows[r], chroma, c);
    const Numbers first = apply(0, inputs, 0);
    write_channel(row, uv, 0, first);
    if (DST_LAYOUT == PAIRS) EACH(c, SRC_CHANNELS) inputs[c].even += inputs[c].odd;
    EACH(c, DST_CHANNELS - 1) write_channel(row, uv, c + 1, apply(c + 1, inputs, first));
    store(dst.rows[r] + x * DST_STEP, row, WIDTH * DST_STEP, count * DST_STEP);
    if (r == 0 && DST_LAYOUT == SEMIPLANAR) store(dst.u + x, uv, WIDTH, 2 * pairs);
    if (r == 0 && DST_LAYOUT == PLANAR) EACH(c, 2) store((c ? dst.v : dst.u) + x / 2, uv + c, WIDTH / 2, pairs);
  }
}

kernel void cvt_color(FRAME(dst), FRAME(src), Pitches dst_pitches, Pitches src_pitches, Sizes sizes) {
  const uint across = WHOLE_LINES ? 1 : (sizes.width + WIDTH - 1) / WIDTH;
  const ulong line = get_global_id(0) / across, n = line / sizes.lines;
  if (n >= sizes.images) return;
  const long image = n, y = line % sizes.lines * ROWS;
  const long below = min(y + 1, (long)sizes.height - 1);  // an odd last row is done twice
  const Line src = {{ROW(src, 0, image, y), ROW(src, 0, image, below)}, ROW(src, 1, image, y / 2), ROW(src, 2, image, y / 2)};
  const Line dst = {{ROW(dst, 0, image, y), ROW(dst, 0, image, below)}, ROW(dst, 1, image, y / 2), ROW(dst, 2, image, y / 2)};

  long x = get_global_id(0) % across * WIDTH;
  if (WHOLE_LINES) for (; x + WIDTH <= sizes.width; x += WIDTH) convert_step(src, dst, x, WIDTH);
  if (x < sizes.width) convert_step(src, dst, x, min((long)WIDTH, sizes.width - x));
}
