// This kernel converts colours: it fuses a pixel reader, a colour matrix and a pixel writer.
//
// Tiling: a line is the one or two rows that share their chroma, and a warp converts one segment of
// a line. Each thread has N pixels of each row, which is 16 bytes of each channel. Results wider than
// 16 bytes per thread are staged in shared memory, so that the warp's stores cover whole sectors.
//
// Contract: the host defines WARPS, DST_LAYOUT, DST_CHANNELS and DST_LUMA_AT, and the macros that
// image.cuh needs. Rows may have any pitch and alignment. Nothing outside the rows is read or written.
#include "image/image.cuh"

constexpr int N = 16 / sizeof(Sample), ROWS = SRC_LAYOUT >= SEMIPLANAR || DST_LAYOUT >= SEMIPLANAR ? 2 : 1;

#from opkernels.cvt_color.cuda.launcher import Arguments

// This struct packs SIZE samples into 32-bit registers. The compiler would otherwise use one per sample.
template <int SIZE>
struct Samples {
  static constexpr int PER_WORD = 4 / sizeof(Sample), BITS = 32 / PER_WORD;
  using Words = Pack<unsigned, SIZE / PER_WORD>;
  Words words = {};

  Number get(int i) const {
    const unsigned word = words.at[i / PER_WORD];
    if constexpr (FLOATS) return __uint_as_float(word);
    else if constexpr (BITS == 8) return __byte_perm(word, 0, 0x4440 + i % 4);
    else return value_of(Sample(word >> i % PER_WORD * BITS));
  }
  void set(int i, Number value) {
    unsigned& word = words.at[i / PER_WORD];
    if constexpr (FLOATS) word = __float_as_uint(value);
    else word += unsigned(value) << i % PER_WORD * BITS;
  }
};

// Load this thread's part of the warp's segment, which starts at `src` and has `count` samples.
template <int SIZE>
inline Samples<SIZE> load(const Sample* src, int count) {
  using Words = typename Samples<SIZE>::Words;
  const int first = threadIdx.x % 32 * SIZE;
  Samples<SIZE> samples;
  if (first + SIZE <= count && (size_t)src % alignof(Words) == 0) {
    samples.words = *reinterpret_cast<const Words*>(src + first);
  } else if (first < count) {
#pragma unroll
    for (int i = 0; i < SIZE; ++i)
      if (first + i < count) samples.set(i, src[first + i]);
  }
  return samples;
}

template <int SIZE>
inline void store(Sample* dst, int count, const Samples<SIZE>& samples) {
  using Words = typename Samples<SIZE>::Words;
  __shared__ Words staging[WARPS][32];
  constexpr int UNIT = alignof(Words) / sizeof(Sample);
  const int lane = threadIdx.x % 32;
  const bool aligned = (size_t)dst % alignof(Words) == 0;
  if (SIZE == UNIT && aligned && count % UNIT == 0) {
    if (lane * SIZE < count) reinterpret_cast<Words*>(dst)[lane] = samples.words;
    return;
  }
  staging[threadIdx.x / 32][lane] = samples.words;
  __syncwarp();
  const Sample* segment = reinterpret_cast<const Sample*>(staging[threadIdx.x / 32]);
  const int units = aligned ? count / UNIT : 0;
  using Unit = Pack<unsigned, alignof(Words) / 4>;
#pragma unroll
  for (int i = 0; i < SIZE / UNIT; ++i)
    if (32 * i + lane < units)
      reinterpret_cast<Unit*>(dst)[32 * i + lane] = reinterpret_cast<const Unit*>(segment)[32 * i + lane];
#pragma unroll 1
  for (int i = units * UNIT + lane; i < count; i += 32) dst[i] = segment[i];
  __syncwarp();
}

// A segment is one warp's work: `count` pixels of a line, starting at column `x`.
struct Segment {
  int image, y, x, count;
  int chroma() const { return (count + 1) / 2; }
};

constexpr int per_pixel(int layout, int channels) { return layout == PACKED ? channels : layout == PAIRS ? 2 : 1; }
constexpr int SRC_STEP = per_pixel(SRC_LAYOUT, SRC_CHANNELS), DST_STEP = per_pixel(DST_LAYOUT, DST_CHANNELS);
constexpr int SRC_CHROMA = SRC_LAYOUT == PLANAR ? N / 2 : N;

struct Reader {
  Samples<N * SRC_STEP> rows[ROWS];
  Samples<SRC_CHROMA> u, v;  // In SEMIPLANAR, `u` holds both channels, interleaved.

  Reader(const DeviceFrame& src, Segment at, int height) {
#pragma unroll
    for (int r = 0; r < ROWS; ++r)
      rows[r] = load<N * SRC_STEP>(src.row(0, at.image, min(at.y + r, height - 1)) + (Index)at.x * SRC_STEP, at.count * SRC_STEP);
    if (SRC_LAYOUT == SEMIPLANAR) u = load<SRC_CHROMA>(src.row(1, at.image, at.y / 2) + at.x, 2 * at.chroma());
    if (SRC_LAYOUT == PLANAR) {
      u = load<SRC_CHROMA>(src.row(1, at.image, at.y / 2) + at.x / 2, at.chroma());
      v = load<SRC_CHROMA>(src.row(2, at.image, at.y / 2) + at.x / 2, at.chroma());
    }
  }

  Number get(int r, int i, int channel) const {
    if (channel >= SRC_CHANNELS) return 0;
    if (SRC_LAYOUT == PACKED) return rows[r].get(i * SRC_STEP + channel);
    if (channel == 0) return rows[r].get(i * SRC_STEP + SRC_LUMA_AT);
    if (SRC_LAYOUT == PAIRS) return rows[r].get(i / 2 * 4 + 2 * channel - 1 - SRC_LUMA_AT);
    if (SRC_LAYOUT == SEMIPLANAR) return u.get(i / 2 * 2 + channel - 1);
    return (channel == 1 ? u : v).get(i / 2);
  }
};

// Convert and write row R of the line. The first row supplies the chroma of a 4:2:0 result.
template <int R>
inline void write(const DeviceFrame& dst, Segment at, const Reader& reader) {
  Samples<N * DST_STEP> row;
  Samples<DST_LAYOUT == PLANAR ? N / 2 : N> u, v;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    Number in[4], out[DST_CHANNELS];
#pragma unroll
    for (int c = 0; c < 4; ++c) in[c] = reader.get(R, i, c);
    transform(in, out);
    if constexpr (DST_LAYOUT == PACKED) {
#pragma unroll
      for (int c = 0; c < DST_CHANNELS; ++c) row.set(i * DST_STEP + c, out[c]);
    } else {
      row.set(i * DST_STEP + DST_LUMA_AT, out[0]);
      if (i % 2) continue;
      if constexpr (DST_LAYOUT == PAIRS) {
#pragma unroll
        for (int c = 0; c < 4; ++c) in[c] += reader.get(R, i + 1, c);
        transform(in, out);
      }
#pragma unroll
      for (int c = 1; c < DST_CHANNELS; ++c) {
        if (DST_LAYOUT == PAIRS) row.set(2 * i + 2 * c - 1 - DST_LUMA_AT, out[c]);
        if (DST_LAYOUT == SEMIPLANAR) u.set(i + c - 1, out[c]);
        if (DST_LAYOUT == PLANAR) (c == 1 ? u : v).set(i / 2, out[c]);
      }
    }
  }
  store(dst.row(0, at.image, at.y + R) + (Index)at.x * DST_STEP, at.count * DST_STEP, row);
  if constexpr (R == 0 && DST_LAYOUT == SEMIPLANAR) store(dst.row(1, at.image, at.y / 2) + at.x, 2 * at.chroma(), u);
  if constexpr (R == 0 && DST_LAYOUT == PLANAR) {
    store(dst.row(1, at.image, at.y / 2) + at.x / 2, at.chroma(), u);
    store(dst.row(2, at.image, at.y / 2) + at.x / 2, at.chroma(), v);
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS)
cvt_color(const __grid_constant__ Arguments args) {
  const unsigned across = (args.sizes.width + 32 * N - 1) / (32 * N);
  const unsigned segment = blockIdx.x * WARPS + threadIdx.x / 32, line = segment / across;
  const int x = segment % across * 32 * N;
  const Segment at{int(line / args.sizes.lines), int(line % args.sizes.lines) * ROWS, x, min(32 * N, args.sizes.width - x)};
  if (at.image >= args.sizes.images) return;
  const Reader reader(args.src, at, args.sizes.height);
  write<0>(args.dst, at, reader);
  if (ROWS == 2 && at.y + 1 < args.sizes.height) write<ROWS - 1>(args.dst, at, reader);
}
