// This kernel converts colours: it loads a cell's input rows, runs its formula, and stores its output
// rows. opkernels/_kernels/pixels/cell.py describes cells, lines and rows.
//
// Tiling: a thread converts CELLS cells, and a warp one segment of a line. A block's warps take the
// same segment of consecutive lines, so the rows that they share come from L1. A thread gets its
// neighbours' samples by shuffles. Results wider than 16 bytes per thread are staged in shared
// memory, so that the warp's stores cover whole sectors.
//
// Contract: the host defines WARPS, CELLS and the macros of cell_defines(). Rows may have any pitch and
// alignment. Nothing outside the rows is read or written.
#include "image/image.cuh"

using Result = DST;

#from opkernels.cvt_color.cuda.launcher import Arguments

// A segment is one warp's work: 32 * CELLS cells of a line, from `cell` on.
struct Segment { int image, line, cell, height, width; };

template <typename T, int PLANE, int ROWS, int OFFSET, int STEP, int BEFORE, int AFTER, int PIXEL, int PERIOD,
          int X_SHIFT, int Y_SHIFT>
struct Row {
  // A thread keeps its samples packed in 32-bit words. The compiler would otherwise use one for each.
  static constexpr int PER_WORD = 4 / sizeof(T), BITS = 32 / PER_WORD, SIZE = CELLS * STEP, WORDS = SIZE / PER_WORD;
  static constexpr int LEFT = (BEFORE + PER_WORD - 1) / PER_WORD, RIGHT = (AFTER + PER_WORD - 1) / PER_WORD;
  static_assert(SIZE % PER_WORD == 0 && LEFT <= WORDS && RIGHT <= WORDS);
  using Words = Pack<unsigned, WORDS>;

  Words own = {};
  unsigned left[LEFT + 1], right[RIGHT + 1];
  T* start;     // of the warp's segment
  int count;    // the samples from there to the row's end, or more than the warp needs
  bool exists;  // whether the row is inside its plane

  Row(const DeviceFrame& frame, Segment at) {
    const int y = at.line * ROWS + OFFSET, last = (at.height - 1) >> Y_SHIFT;
    const Index first = (Index)at.cell * STEP;
    exists = y <= last;
    start = frame.row<T>(PLANE, at.image, max(min(y, last), 0)) + first;
    count = min((Index)((at.width + X_SHIFT) >> X_SHIFT) * PIXEL - first, (Index)34 * SIZE);
  }

  // Load the word that starts at sample `first` of the segment. The row's ends repeat beyond it.
  unsigned word_at(int first, bool at_left_edge) const {
    if (first + PER_WORD <= count && !(at_left_edge && first < 0) && (size_t)start % 4 == 0)
      return *reinterpret_cast<const unsigned*>(start + first);
    unsigned word = 0;
    EACH(k, PER_WORD) {
      int i = first + k;
      if (at_left_edge && i < 0) i = unsigned(i + 64 * PERIOD) % PERIOD;
      if (i >= count) i = count - PERIOD + unsigned(i - count) % PERIOD;
      word |= bits_of(start[i]) << k * BITS;
    }
    return word;
  }

  void load(Segment at) {
    const int lane = threadIdx.x % 32, first = lane * SIZE;
    if (first + SIZE <= count && (size_t)start % alignof(Words) == 0) {
      own = *reinterpret_cast<const Words*>(start + first);
    } else if (first < count + STEP + AFTER) {
      EACH(k, WORDS) own.at[k] = word_at(first + k * PER_WORD, false);
    }
    if (lane == 0) EACH(k, LEFT) left[k] = word_at((k - LEFT) * PER_WORD, at.cell == 0);
    if (lane == 31) EACH(k, RIGHT) right[k] = word_at(32 * SIZE + k * PER_WORD, false);
  }

  // Return whether every row of the plane starts on a thread's words, and ends with them.
  static bool is_regular(const DeviceFrame& frame, int width) {
    const Pitch& pitch = frame.pitches.of[PLANE];
    const unsigned bytes = unsigned(pitch.offset | pitch.row | pitch.image) * sizeof(T) | (size_t)frame.planes[PLANE];
    return bytes % alignof(Words) == 0 && unsigned((width + X_SHIFT) >> X_SHIFT) * PIXEL % SIZE == 0;
  }

  // This has no branches, so the loads of all rows are in flight together.
  void load_regular(Segment at) {
    const int lane = threadIdx.x % 32, first = lane * SIZE;
    const unsigned* words = reinterpret_cast<const unsigned*>(start + first);
    if (first < count) own = *reinterpret_cast<const Words*>(words);
    EACH(k, LEFT) if (lane == 0 && at.cell > 0) left[k] = words[k - LEFT];
    EACH(k, RIGHT) if (lane == 31 && first + SIZE < count) right[k] = words[WORDS + k];
  }

  // Return a word that repeats a period of the thread's own samples, from `phase` in that period on.
  unsigned repeated(int period, int phase) const {
    unsigned word = 0;
    EACH(k, PER_WORD) {
      const int i = period + (phase + k) % PERIOD;
      word |= (own.at[i / PER_WORD] >> i % PER_WORD * BITS & ~0u >> 32 - BITS) << k * BITS;
    }
    return word;
  }

  void exchange(Segment at, bool regular) {
    const int lane = threadIdx.x % 32;
    EACH(k, LEFT) {
      const unsigned word = __shfl_sync(~0u, own.at[WORDS - LEFT + k], (lane + 31) % 32);
      if (lane > 0) left[k] = word;
    }
    EACH(k, RIGHT) {
      const unsigned word = __shfl_sync(~0u, own.at[k], (lane + 1) % 32);
      if (lane < 31) right[k] = word;
    }
    if (regular && at.cell + lane == 0) EACH(k, LEFT) left[k] = repeated(0, (k - LEFT) * PER_WORD + 64 * PERIOD);
    if (regular && (lane + 1) * SIZE == count) EACH(k, RIGHT) right[k] = repeated(SIZE - PERIOD, k * PER_WORD);
  }

  Number get(int cell, int index) const {
    const int i = cell * STEP + index + LEFT * PER_WORD, k = i / PER_WORD - LEFT;
    const unsigned word = k < 0 ? left[k + LEFT] : k < WORDS ? own.at[k] : right[k - WORDS];
    if constexpr (FLOATS) return __uint_as_float(word);
    else if constexpr (BITS == 8) return __byte_perm(word, 0, 0x4440 + i % 4);
    else return i % 2 ? word >> 16 : word & 0xFFFF;
  }

  Number pending[PER_WORD];
  // Samples must come in order, so that a word can be saturated and packed at once.
  void put(int cell, int index, Number value) {
    const int i = cell * STEP + index;
    pending[i % PER_WORD] = value;
    if (i % PER_WORD < PER_WORD - 1) return;
    unsigned& word = own.at[i / PER_WORD];
    if constexpr (FLOATS) word = __float_as_uint(value);
    else if constexpr (BITS == 8) word = saturated(pending[0], pending[1], pending[2], pending[3]);
    else word = __byte_perm(min(max(pending[0], 0), 65535), min(max(pending[1], 0), 65535), 0x5410);
  }

  void store(void* shared) const {
    constexpr int UNIT = alignof(Words) / sizeof(T);
    const int lane = threadIdx.x % 32, some = min(count, 32 * SIZE);
    const bool aligned = (size_t)start % alignof(Words) == 0;
    if (!exists) return;
    if (SIZE == UNIT && aligned && some % UNIT == 0) {
      if (lane * SIZE < some) reinterpret_cast<Words*>(start)[lane] = own;
      return;
    }
    static_cast<Words*>(shared)[lane] = own;
    __syncwarp();
    const int units = aligned ? some / UNIT : 0;
    using Unit = Pack<unsigned, alignof(Words) / 4>;
    EACH(i, SIZE / UNIT)
      if (32 * i + lane < units) reinterpret_cast<Unit*>(start)[32 * i + lane] = static_cast<Unit*>(shared)[32 * i + lane];
#pragma unroll 1
    for (int i = units * UNIT + lane; i < some; i += 32) start[i] = static_cast<T*>(shared)[i];
    __syncwarp();
  }

  static unsigned bits_of(float sample) { return __float_as_uint(sample); }
  static unsigned bits_of(int sample) { return sample; }
};

#define INPUT(name, ...) Row<const Sample, __VA_ARGS__> name(args.src, at);
#define IS_REGULAR(name, ...) && name.is_regular(args.src, at.width)
#define LOAD_REGULAR(name, ...) name.load_regular(at);
#define LOAD(name, ...) name.load(at);
#define EXCHANGE(name, ...) name.exchange(at, regular);
#define OUTPUT(name, ...) Row<Result, __VA_ARGS__> name(args.dst, at);
#define STAGING(name, ...) Row<Result, __VA_ARGS__>::Words name[32];
#define STORE(name, ...) name.store(&staging[threadIdx.x / 32]);
#define GET(name, index) name.get(cell, index)
#define PUT(name, index, value) name.put(cell, index, value)

union alignas(16) Staging { EACH_OUTPUT(STAGING) };

extern "C" __global__ void __launch_bounds__(32 * WARPS)
cvt_color(const __grid_constant__ Arguments args) {
  __shared__ Staging staging[WARPS];
  const Sizes& sizes = args.sizes;
  const unsigned line = blockIdx.x / args.segments * WARPS + threadIdx.x / 32;
  const Segment at{int(line / args.lines), int(line % args.lines), int(blockIdx.x % args.segments) * 32 * CELLS,
                   sizes.height, sizes.width};
  EACH_INPUT(INPUT)
  const bool regular = true EACH_INPUT(IS_REGULAR);
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (at.image >= sizes.images) return;
  if (regular) { EACH_INPUT(LOAD_REGULAR) } else { EACH_INPUT(LOAD) }
  EACH_INPUT(EXCHANGE)
  EACH_OUTPUT(OUTPUT)
  EACH(cell, CELLS) { CELL }
  EACH_OUTPUT(STORE)
}
