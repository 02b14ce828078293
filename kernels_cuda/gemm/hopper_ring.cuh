// This header has the ring of pipeline stages of conv_gemm_hopper.cu, and its two producer threads.
#include "gemm/tensor.cuh"
#include "ptx/tma.cuh"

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
    if (CONSUMERS > 1 || plan.splits == 1) return;
    rank = blockIdx.x % plan.splits, tile = blockIdx.x / plan.splits;
    first = rank * plan.steps / plan.splits, steps = (rank + 1) * plan.steps / plan.splits - first;
    chunk = first % plan.chunks, tap = first / plan.chunks * plan.stage_taps;
  }
};

// A Tile is a tile's first pixel and its column. A column is a panel of BN channels in one group.
struct Tile {
  unsigned pixel, column;
  Tile(const Pipeline& plan, unsigned tile) {
    const unsigned band = tile / plan.band_tiles, rest = tile - band * plan.band_tiles;
    pixel = rest / plan.band * BM, column = band * plan.band + rest % plan.band;
  }
};

inline unsigned slices_in(const Pipeline& plan, unsigned chunk) {
  return min(plan.slices - 4 * chunk, 4u);
}

inline void produce_inputs(const Arguments& args, const BlockWork& work, Ring ring) {
  const Conv& conv = args.layer.conv;
  const Pipeline& plan = args.plan;
  const int first_r = work.tap / conv.x.taps, first_s = work.tap % conv.x.taps;
  for (unsigned tile = work.tile; tile < plan.tiles; tile += gridDim.x) {
    const auto [pixel, column] = Tile(plan, tile);
    const unsigned line = pixel / args.layer.line;
    const int x = pixel % args.layer.line * conv.x.stride - conv.x.before;
    const int y = line % args.layer.lines * conv.y.stride - conv.y.before,
              image = line / args.layer.lines;
    const int channel = column / args.layer.panels * plan.slices * (SLICE / sizeof(Element));
    int chunk = work.chunk, q = VOLUME ? first_r / conv.y.taps : 0, r = first_r - q * conv.y.taps, s = first_s;
    const int z = front(conv, image), volume = VOLUME ? image / conv.z.out : 0;
    // Wait as late as possible, so that the set-up above overlaps the previous kernel.
    if (tile == work.tile) {
      pin(chunk), pin(r), pin(s);
      wait_for_previous_kernel();
    }
#pragma unroll 1
    for (int step = 0; step < work.steps; ++step, ring.advance()) {
      const Barrier full = ring.full(ring.stage);
      ring.empty(ring.stage).wait(ring.phase ^ 1);
      full.arrive_expecting(plan.input_bytes);
      const unsigned dst = ring.inputs + ring.input_offset();
      const int c = channel + chunk * (4 * SLICE / sizeof(Element)), dy = r * conv.y.dilation, dx = s * conv.x.dilation;
      if (VOLUME) copy_im2col(dst, args.src, volume, z, y, x, c, q * conv.z.dilation, dy, dx, full);
      else copy_im2col(dst, args.src, image, y, x, c, dy, dx, full);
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
  for (unsigned tile = work.tile; tile < plan.tiles; tile += gridDim.x) {
    const char* tap =
        (const char*)args.layer.weights + (Tile(plan, tile).column * taps + work.tap) * tap_bytes;
    const int stage_taps = plan.resident && tile != work.tile ? 0 : plan.stage_taps;
#pragma unroll 1
    for (int step = 0, chunk = work.chunk; step < work.steps; ++step, ring.advance()) {
      const Barrier full = ring.full(ring.stage);
      const int bytes = slices_in(plan, chunk) * SLICE_BYTES;
      ring.empty(ring.stage).wait(ring.phase ^ 1);
      full.arrive_expecting(stage_taps * bytes);
#pragma unroll 1
      for (int i = 0; i < stage_taps; ++i)
        copy_bytes(ring.weights + ring.weight_offset(step) + i * bytes,
                   tap + i * tap_bytes + chunk * 4 * SLICE_BYTES, bytes, full);
      if (++chunk == plan.chunks) chunk = 0, tap += plan.stage_taps * tap_bytes;
    }
  }
}
