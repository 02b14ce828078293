// Implicit GEMM on Hopper's tensor cores: float16 in and out, float32 sums.
//
// Tiling: a block walks over tiles of BM output pixels by BN channels. One thread feeds a ring of
// shared-memory stages by TMA; a stage is 64 input channels of one tap, with their weights. Each
// of BM / 64 warpgroups multiplies 64 pixels, then writes them straight from its registers while
// the ring fills for the next tile.
//
// Contract: the host defines BM, BN and BLOCKS, the blocks that share a processor. `src` maps an
// NHWC tensor for im2col copies, which fill padding and missing channels with zeros. `weights` is
// laid out by pack() in opkernels/conv_gemm/cuda_hopper.py. Launched as a dependent kernel.
#include "conv.cuh"
#include "tma.cuh"
#include "wgmma.cuh"

constexpr int BK = 64, ROW_BYTES = BK * sizeof(Half), CONSUMERS = BM / 64 * 128;
constexpr int INPUT_BYTES = BM * ROW_BYTES, WEIGHT_BYTES = BN * ROW_BYTES;
constexpr int STAGE_BYTES = INPUT_BYTES + WEIGHT_BYTES;

struct Arguments {
  TensorMap src;
  Epilogue<Half> epilogue;
  const char* weights;
  Conv conv;
  int stages;
};

// A place in the ring. The barriers follow the stages.
struct Ring {
  unsigned base;
  int stages, stage = 0, phase = 0;

  unsigned inputs() const { return base + stage * STAGE_BYTES; }
  unsigned weights() const { return inputs() + INPUT_BYTES; }
  Barrier full(int i) const { return {base + stages * STAGE_BYTES + 16 * i}; }
  Barrier empty(int i) const { return {full(i).address + 8}; }
  void advance() {
    if (++stage == stages) stage = 0, phase ^= 1;
  }
};

// Tiles in a row share their pixels. A column is one panel of BN channels in one group.
struct Tiling {
  unsigned pixels, panels, columns, tiles;
  int steps;

  explicit Tiling(const Conv& conv)
      : pixels(conv.batch * conv.y.out * conv.x.out),
        panels((conv.group_out + BN - 1) / BN),
        columns(conv.groups * panels),
        tiles((pixels + BM - 1) / BM * columns),
        steps(conv.y.taps * conv.x.taps * ((conv.group_in + BK - 1) / BK)) {}
};

inline void produce(const Arguments& args, const Tiling& tiling, Ring ring) {
  const Conv& conv = args.conv;
  bool waited = false;
  for (unsigned tile = blockIdx.x; tile < tiling.tiles; tile += gridDim.x) {
    const unsigned pixel = tile / tiling.columns * BM, column = tile % tiling.columns;
    const unsigned line = pixel / conv.x.out;
    const int x = pixel % conv.x.out * conv.x.stride - conv.x.before;
    const int y = line % conv.y.out * conv.y.stride - conv.y.before, image = line / conv.y.out;
    const int first_channel = column / tiling.panels * conv.group_in;
    const char* weights = args.weights + (Index)column * tiling.steps * WEIGHT_BYTES;
    for (int r = 0; r < conv.y.taps; ++r)
      for (int s = 0; s < conv.x.taps; ++s)
        for (int c = 0; c < conv.group_in; c += BK, weights += WEIGHT_BYTES, ring.advance()) {
          const Barrier full = ring.full(ring.stage);
          ring.empty(ring.stage).wait(ring.phase ^ 1);
          full.arrive_expecting(STAGE_BYTES);
          copy_bytes(ring.weights(), weights, WEIGHT_BYTES, full);
          if (!waited) {  // as late as can be: all the above overlaps the previous kernel
            wait_for_previous_kernel();
            let_next_kernel_start();
            waited = true;
          }
          copy_im2col(ring.inputs(), args.src, image, y, x, first_channel + c,
                      r * conv.y.dilation, s * conv.x.dilation, full);
        }
  }
}

// wgmma leaves a thread with two rows, and of each 32 columns four pairs. The weights are packed
// so that those are eight neighbouring channels. This is the place of one of them in the sums.
constexpr int place(int run, int row, int i) { return run * 16 + i / 2 * 4 + row * 2 + i % 2; }

template <bool PACKED>
inline void write(const Arguments& args, const Tiling& tiling, const float (&sums)[BN / 2],
                  unsigned pixel, int column, int lane_channel) {
  const Conv& conv = args.conv;
  const int first = column % tiling.panels * BN + lane_channel;
  const int channel = column / tiling.panels * conv.group_out + first;
  const float* slope = args.epilogue.slope + column * BN + lane_channel;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    if (pixel + 8 * row >= tiling.pixels) break;
    const Pixel target(conv, pixel + 8 * row);
#pragma unroll
    for (int run = 0; run < BN / 32; ++run) {
      float values[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = sums[place(run, row, i)];
      finish<PACKED>(values, args.epilogue, conv.activation, slope + 32 * run, target,
                     channel + 32 * run, conv.group_out - first - 32 * run);
    }
  }
}

inline void consume(const Arguments& args, const Tiling& tiling, Ring ring) {
  const int lane = threadIdx.x % 32, lane_channel = lane % 4 * 8;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // now known to be the same in a warp
  for (unsigned tile = blockIdx.x; tile < tiling.tiles; tile += gridDim.x) {
    const int column = tile % tiling.columns;
    float sums[BN / 2];
#pragma unroll
    for (int run = 0; run < BN / 32; ++run) {
      const float* address = args.epilogue.bias + column * BN + 32 * run + lane_channel;
      const auto bias = *reinterpret_cast<const Pack<float, 8>*>(address);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[place(run, 0, i)] = sums[place(run, 1, i)] = bias.at[i];
    }
    pin(sums);

    int previous = 0;
    for (int step = 0; step < tiling.steps; ++step, ring.advance()) {
      const auto inputs = describe(ring.inputs() + warp / 4 * 64 * ROW_BYTES);
      const auto weights = describe(ring.weights());
      ring.full(ring.stage).wait(ring.phase);
      wgmma_begin();
#pragma unroll
      for (int k = 0; k < BK / 16; ++k) wgmma(sums, inputs + 2 * k, weights + 2 * k);
      wgmma_commit();
      wgmma_wait<1>();
      if (step && lane == 0) ring.empty(previous).arrive();
      previous = ring.stage;
    }
    wgmma_wait<0>();
    pin(sums);
    if (lane == 0) ring.empty(previous).arrive();

    wait_for_previous_kernel();
    const unsigned pixel = tile / tiling.columns * BM + warp * 16 + lane / 4;
    if (in_packs<8>(args.conv)) write<true>(args, tiling, sums, pixel, column, lane_channel);
    else write<false>(args, tiling, sums, pixel, column, lane_channel);
  }
}

extern "C" __global__ void __launch_bounds__(CONSUMERS + 32, BLOCKS)
conv_gemm_hopper(const __grid_constant__ Arguments args) {
  extern __shared__ char shared[];
  const Ring ring{((unsigned)__cvta_generic_to_shared(shared) + 1023) & ~1023u, args.stages};
  if (threadIdx.x == CONSUMERS) prefetch(args.src);
  if (threadIdx.x < ring.stages) {
    ring.full(threadIdx.x).init(1);
    ring.empty(threadIdx.x).init(CONSUMERS / 32);
    fence_async();
  }
  __syncthreads();
  if (threadIdx.x >= CONSUMERS) {
    if (threadIdx.x == CONSUMERS) produce(args, Tiling(args.conv), ring);
  } else {
    let_next_kernel_start();
    consume(args, Tiling(args.conv), ring);
  }
}
