// The ring of stages of conv_gemm_hopper.cu, and the two threads that feed it.
#include "gemm/tensor.cuh"
#include "ptx/tma.cuh"

constexpr int ONES_BYTES = 8 * SLICE;  // for OFFSET_INT8


#from opkernels.conv_gemm.cuda.hopper import Arguments

// A place in the ring. The inputs come first in shared memory, then the weights and the barriers.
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

// This block's tiles, and its steps in each.
struct Share {
  unsigned rank = 0, tile = blockIdx.x, first = 0, steps, chunk = 0, tap = 0;

  explicit Share(const Pipeline& plan) : steps(plan.steps) {
    if (TEAMS > 1 || plan.splits == 1) return;
    rank = blockIdx.x % plan.splits, tile = blockIdx.x / plan.splits;
    first = rank * plan.steps / plan.splits, steps = (rank + 1) * plan.steps / plan.splits - first;
    chunk = first % plan.chunks, tap = first / plan.chunks * plan.run;
  }
};

// A column is a panel of BN channels in one group.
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

inline void feed_inputs(const Arguments& args, const Share& share, Ring ring) {
  const Conv& conv = args.layer.conv;
  const Pipeline& plan = args.plan;
  const int first_r = share.tap / conv.x.taps, first_s = share.tap % conv.x.taps;
  for (unsigned tile = share.tile; tile < plan.tiles; tile += gridDim.x) {
    const auto [pixel, column] = Tile(plan, tile);
    const unsigned line = pixel / args.layer.line;
    const int x = pixel % args.layer.line * conv.x.stride - conv.x.before;
    const int y = line % args.layer.lines * conv.y.stride - conv.y.before,
              image = line / args.layer.lines;
    const int channel = column / args.layer.panels * plan.slices * (SLICE / sizeof(Element));
    int chunk = share.chunk, r = first_r, s = first_s;
    if (tile == share.tile) {  // as late as can be: all the above overlaps the previous kernel
      pin(chunk), pin(r), pin(s);
      wait_for_previous_kernel();
    }
#pragma unroll 1
    for (int step = 0; step < share.steps; ++step, ring.advance()) {
      const Barrier full = ring.full(ring.stage);
      ring.empty(ring.stage).wait(ring.phase ^ 1);
      full.arrive_expecting(plan.input_bytes);
      copy_im2col(ring.inputs + ring.input_offset(), args.src, image, y, x,
                  channel + chunk * (4 * SLICE / sizeof(Element)), r * conv.y.dilation,
                  s * conv.x.dilation, full);
      if (++chunk == plan.chunks) chunk = 0, s += plan.run;
      if (s == conv.x.taps) s = 0, ++r;
    }
  }
}

inline void feed_weights(const Arguments& args, const Share& share, Ring ring) {
  const Pipeline& plan = args.plan;
  const Index tap_bytes = (Index)plan.slices * SLICE_BYTES,
              taps = args.layer.conv.y.taps * args.layer.conv.x.taps;
  for (unsigned tile = share.tile; tile < plan.tiles; tile += gridDim.x) {
    const char* tap =
        (const char*)args.layer.weights + (Tile(plan, tile).column * taps + share.tap) * tap_bytes;
    const int run = plan.resident && tile != share.tile ? 0 : plan.run;
#pragma unroll 1
    for (int step = 0, chunk = share.chunk; step < share.steps; ++step, ring.advance()) {
      const Barrier full = ring.full(ring.stage);
      const int bytes = slices_in(plan, chunk) * SLICE_BYTES;
      ring.empty(ring.stage).wait(ring.phase ^ 1);
      full.arrive_expecting(run * bytes);
#pragma unroll 1
      for (int i = 0; i < run; ++i)
        copy_bytes(ring.weights + ring.weight_offset(step) + i * bytes,
                   tap + i * tap_bytes + chunk * 4 * SLICE_BYTES, bytes, full);
      if (++chunk == plan.chunks) chunk = 0, tap += plan.run * tap_bytes;
    }
  }
}
