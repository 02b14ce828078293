// This header has the ring of pipeline stages of conv_gemm_hopper.cu, and its two producer threads.
#include "gemm/tensor.cuh"
#include "ptx/tma.cuh"

constexpr int AXES = VOLUME ? 3 : 2;
constexpr int ONES_BYTES = 8 * SLICE;  // the matrix of ones that OFFSET_INT8 multiplies by

#from opkernels.conv_gemm.cuda.hopper import Arguments

// A Ring is one thread's position in the pipeline. Shared memory holds the inputs, then the
// weights, the ones and the barriers.
struct Ring {
  const Pipeline& plan;
  unsigned inputs, weights, ones, stage = 0, phase = 0;

  Ring(const Pipeline& plan, unsigned base)
      : plan(plan),
        inputs(base),
        weights(base + plan.stages * plan.input_pitch),
        ones(base + plan.barriers) {}
  unsigned input_offset() const { return stage * plan.input_pitch; }
  unsigned weight_offset(unsigned step) const {
    return (plan.resident ? step : stage) * plan.weight_pitch;
  }
  Barrier full(unsigned i) const { return {ones + ONES_BYTES + 16 * i}; }
  Barrier empty(unsigned i) const { return {full(i).address + 8}; }
  void advance() {
    if (++stage == plan.stages) stage = 0, phase ^= 1;
  }
  void skip(unsigned steps) {
    phase ^= (stage + steps) / plan.stages & 1, stage = (stage + steps) % plan.stages;
  }
};

// BlockWork gives this block's first tile, and its range of steps in each tile, which is all of
// them unless the launch is split-K.
struct BlockWork {
  unsigned rank = 0, tile = blockIdx.x, first = 0, steps, chunk = 0, tap = 0;

  explicit BlockWork(const Pipeline& plan) : steps(plan.steps) {
    if (!SPLIT_K) return;
    rank = blockIdx.x % plan.splits, tile = blockIdx.x / plan.splits;
    first = rank * plan.steps / plan.splits, steps = (rank + 1) * plan.steps / plan.splits - first;
    chunk = first % plan.chunks, tap = first / plan.chunks * plan.stage_taps;
  }
};

// A Tile is a tile's first pixel and its column. A column is a panel of BN channels in one group.
struct Tile {
  unsigned pixel, column;
  Tile(const Arguments& args, unsigned tile) {
    const Pipeline& plan = args.plan;
    EACH(i, PHASED ? AXES : 0) tile = tile / args.spread[i].stride;
    const unsigned band = tile / plan.band_tiles, rest = tile - band * plan.band_tiles;
    pixel = rest / plan.band * BM, column = band * plan.band + rest % plan.band;
  }
};

// With PHASED, a tile belongs to a phase of a transposed convolution: the outputs at `start` and every
// stride after it. Along x, y and z they use `count` taps. The first is `tap`, which reads the input at
// `offset` from a window's corner. Each further one is a stride later, and reads a pixel earlier.
struct Phase {
  int start[3] = {}, tap[3] = {}, count[3] = {1, 1, 1}, offset[3] = {};

  Phase(const Arguments& args, unsigned tile) {
    const Conv& conv = args.layer.conv;
    EACH(i, AXES) {
      const Divisor& stride = args.spread[i].stride;
      const Axis& axis = i == 0 ? conv.x : i == 1 ? conv.y : conv.z;
      start[i] = tile % stride, tile = tile / stride;
      const unsigned place = start[i] + args.spread[i].before;
      tap[i] = place % stride, offset[i] = place / stride + axis.before;
      count[i] = (axis.taps - tap[i] + stride - 1) / stride;
    }
  }

  // Returns the index in the result of the output for this window, or INVALID.
  unsigned pixel(const Arguments& args, unsigned window) const {
    const TensorLayer& layer = args.layer;
    const unsigned line = window / layer.line, plane = line / layer.lines, image = VOLUME ? plane / layer.conv.z.out : plane;
    const unsigned at[3] = {window % layer.line, line % layer.lines, plane - image * layer.conv.z.out};
    unsigned index = image;
    bool exists = window < args.plan.pixels;
    EACH(j, AXES) {
      const int i = AXES - 1 - j, place = at[i] * args.spread[i].stride + start[i];
      index = index * args.spread[i].size + place, exists &= place < args.spread[i].size;
    }
    return exists ? index : INVALID;
  }

  // Calls `use` with the number of each tap and its offsets along z, y and x.
  template <typename Use>
  void each_tap(const Arguments& args, Use use) const {
    const Conv& conv = args.layer.conv;
    const auto nth = [&](int i, int n) { return tap[i] + n * args.spread[i].stride; };
#pragma unroll 1
    for (int q = 0; q < count[2]; ++q)
#pragma unroll 1
      for (int r = 0; r < count[1]; ++r)
#pragma unroll 1
        for (int s = 0; s < count[0]; ++s)
          use((nth(2, q) * conv.y.taps + nth(1, r)) * conv.x.taps + nth(0, s), offset[2] - q, offset[1] - r, offset[0] - s);
  }
};

inline unsigned steps_of(const Arguments& args, const BlockWork& work, unsigned tile) {
  if (!PHASED) return work.steps;
  const Phase phase(args, tile);
  return phase.count[0] * phase.count[1] * phase.count[2] * args.plan.chunks;
}

inline unsigned slices_in(const Pipeline& plan, unsigned chunk) {
  return min(plan.slices - 4 * chunk, 4u);
}

inline void produce_inputs(const Arguments& args, const BlockWork& work, Ring ring) {
  const Conv& conv = args.layer.conv;
  const Pipeline& plan = args.plan;
  const int first_r = work.tap / conv.x.taps, first_s = work.tap % conv.x.taps;
  for (unsigned tile = work.tile; tile < plan.tiles; tile += gridDim.x) {
    const Tile corner(args, tile);
    const unsigned pixel = corner.pixel, line = pixel / args.layer.line;
    const int x = pixel % args.layer.line * conv.x.stride - conv.x.before;
    const int y = line % args.layer.lines * conv.y.stride - conv.y.before,
              image = line / args.layer.lines;
    const int channel = corner.column / args.layer.panels * plan.slices * (SLICE / sizeof(Element));
    int chunk = work.chunk, q = VOLUME ? first_r / conv.y.taps : 0, r = first_r - q * conv.y.taps, s = first_s;
    const int z = front(conv, image), volume = VOLUME ? image / conv.z.out : 0;
    // Wait as late as possible, so that the set-up above overlaps the previous kernel.
    if (tile == work.tile) {
      pin(chunk), pin(r), pin(s);
      wait_for_previous_kernel();
    }
    const auto copy = [&](int chunk, int dz, int dy, int dx) {
      const Barrier full = ring.full(ring.stage);
      ring.empty(ring.stage).wait(ring.phase ^ 1);
      full.arrive_expecting(plan.input_bytes);
      const unsigned dst = ring.inputs + ring.input_offset();
      const int c = channel + chunk * (4 * SLICE / sizeof(Element));
      if (plan.is_matrix) copy_box(dst, args.src, pixel, c, full);
      else if (VOLUME) copy_im2col(dst, args.src, volume, z, y, x, c, dz, dy, dx, full);
      else copy_im2col(dst, args.src, image, y, x, c, dy, dx, full);
      ring.advance();
    };
    if (PHASED)
      Phase(args, tile).each_tap(args, [&](int, int dz, int dy, int dx) {
#pragma unroll 1
        for (int i = 0; i < plan.chunks; ++i) copy(i, dz, dy, dx);
      });
#pragma unroll 1
    for (int step = 0; !PHASED && step < work.steps; ++step) {
      copy(chunk, q * conv.z.dilation, r * conv.y.dilation, s * conv.x.dilation);
      if (++chunk == plan.chunks) chunk = 0, s += plan.stage_taps;
      if (s == conv.x.taps) s = 0, ++r;
      if (VOLUME && r == conv.y.taps) r = 0, ++q;
    }
  }
}

inline void produce_weights(const Arguments& args, const BlockWork& work, Ring ring) {
  const Pipeline& plan = args.plan;
  const Index tap_bytes = (Index)plan.slices * SLICE_BYTES,
              taps = planes_of_taps(args.layer.conv) * args.layer.conv.y.taps * args.layer.conv.x.taps;
  wait_for_weights(args.layer);
  for (unsigned tile = work.tile; tile < plan.tiles; tile += gridDim.x) {
    const char* tap = (const char*)args.layer.weights + (Tile(args, tile).column * taps + work.tap) * tap_bytes;
    const int stage_taps = plan.resident && tile != work.tile ? 0 : plan.stage_taps;
    const auto copy = [&](const char* first, int chunk, int step) {
      const Barrier full = ring.full(ring.stage);
      const int bytes = slices_in(plan, chunk) * SLICE_BYTES;
      ring.empty(ring.stage).wait(ring.phase ^ 1);
      full.arrive_expecting(stage_taps * bytes);
#pragma unroll 1
      for (int i = 0; i < stage_taps; ++i)
        copy_bytes(ring.weights + ring.weight_offset(step) + i * bytes,
                   first + i * tap_bytes + chunk * 4 * SLICE_BYTES, bytes, full);
      ring.advance();
    };
    if (PHASED)
      Phase(args, tile).each_tap(args, [&](int number, int, int, int) {
#pragma unroll 1
        for (int i = 0; i < plan.chunks; ++i) copy(tap + number * tap_bytes, i, 0);
      });
#pragma unroll 1
    for (int step = 0, chunk = work.chunk; !PHASED && step < work.steps; ++step) {
      copy(tap, chunk, step);
      if (++chunk == plan.chunks) chunk = 0, tap += plan.stage_taps * tap_bytes;
    }
  }
}
