// This kernel sums a weight gradient on Hopper's tensor cores, as an implicit GEMM whose depth is
// pixels.
//
// Tiling: a block computes BM output channels by BN columns of one group, over one split of the
// pixels. The columns are boxes of BOX input channels, each under one tap. A producer thread copies
// STEP pixels of every box by TMA, as they lie, and `wgmma` transposes both operands. The CLUSTER
// blocks of a cluster take adjacent splits, and add their sums in order of rank. With a HALO of 3,
// one copy serves a row of three taps, whose boxes start a few pixels apart in it. Its lines are then
// as wide as the padded source, and the consumers step over their surplus pixels.
//
// Contract: both arrays are channels-last and have 16 bits, with each group padded to whole pieces.
// Shared memory holds the ring or the sums, whichever is larger, and then the barriers. `dst` is
// (clusters of a tile, out, taps, in), with no padding. With a halo, lines are multiples of 8 pixels.
#include "common/elements.cuh"
#include "ptx/cluster.cuh"
#include "ptx/shared.cuh"
#include "ptx/tma.cuh"

#define TRANSPOSED 1
using Accumulator = float;
#include "ptx/wgmma.cuh"

#from opkernels.conv_grad_weight.hopper import Arguments, SPARE_SUMS, STEP
constexpr int CONSUMER_THREADS = 2 * BM, COPIES = BN / BOX / HALO;
constexpr int PARTS = HALO > 1 ? COPIES : 1, ROW = 2 * BOX;
constexpr int GRADIENT_BOX = STEP * 128, INPUT_PITCH = HALO * STEP * ROW, STAGE_BYTES = STEP * 2 * (BM + BN);
constexpr int SUMS_PITCH = (BN + SPARE_SUMS) * 4;

struct Work {
  unsigned rank, copy, top, group, cluster;
  int first, steps;

  explicit Work(const Arguments& args) {
    const unsigned number = blockIdx.x / CLUSTER, rest = number / args.across, both = rest / args.down;
    rank = blockIdx.x % CLUSTER, copy = number % args.across * COPIES, top = rest % args.down * BM;
    group = both % args.groups, cluster = both / args.groups;
    const int split = cluster * CLUSTER + rank;
    first = split * args.steps + min(split, args.longer), steps = args.steps + (split < args.longer);
  }
};

struct Ring {
  unsigned start, barriers, stages, stage = 0, phase = 0;

  unsigned gradients() const { return start + stage * STAGE_BYTES; }
  unsigned inputs() const { return gradients() + BM / 64 * GRADIENT_BOX; }
  Barrier full(unsigned i) const { return {barriers + 16 * i}; }
  Barrier empty(unsigned i) const { return {barriers + 16 * i + 8}; }
  void advance() {
    if (++stage == stages) stage = 0, phase ^= 1;
  }
};

// Boxes past the last tap or channel are not copied, since their sums are dropped.
inline void produce(const Arguments& args, const Work& work, Ring ring) {
  const int copies = min(COPIES, int(args.taps / HALO * args.tap_boxes - work.copy));
  const int gradient_boxes = min(BM / 64, int(args.outs - work.top + 63) / 64);
  const int out = work.group * args.padded_outs + work.top;
  int channel[COPIES];
  unsigned offsets[COPIES];
  EACH(i, COPIES) {
    const unsigned tap = (work.copy + i) / args.tap_boxes * HALO, line = tap / args.x_taps;
    channel[i] = work.group * args.padded_ins + (work.copy + i) % args.tap_boxes * BOX;
    offsets[i] = tap % args.x_taps * args.x.dilation | line % args.y_taps * args.y.dilation << 8 |
                 line / args.y_taps * args.z.dilation << 16;
  }
  pin(channel), pin(offsets);
  wait_for_previous_kernel();
#pragma unroll 1
  for (unsigned pixel = work.first * STEP; pixel < (work.first + work.steps) * STEP; pixel += STEP, ring.advance()) {
    const unsigned line = pixel / args.out_x, plane = line / args.out_y, image = VOLUME ? plane / args.out_z : plane;
    const int x = pixel % args.out_x * args.x.stride - args.x.before, y = line % args.out_y * args.y.stride - args.y.before;
    const int z = plane % args.out_z * args.z.stride - args.z.before;
    const Barrier full = ring.full(ring.stage);
    ring.empty(ring.stage).wait(ring.phase ^ 1);
    full.arrive_expecting(gradient_boxes * GRADIENT_BOX + copies * args.rows * ROW);
    EACH(i, BM / 64) if (i < gradient_boxes) copy_box(ring.gradients() + i * GRADIENT_BOX, args.gradient, pixel, out + 64 * i, full);
    EACH(i, COPIES) if (i < copies) {
      const unsigned dst = ring.inputs() + i * INPUT_PITCH, dx = offsets[i] & 255, dy = offsets[i] >> 8 & 255;
      if (args.is_matrix) copy_box(dst, args.src, pixel, channel[i], full);
      else if (VOLUME) copy_im2col(dst, args.src, image, z, y, x, channel[i], offsets[i] >> 16, dy, dx, full);
      else copy_im2col(dst, args.src, image, y, x, channel[i], dy, dx, full);
    }
  }
}

// Multiplies the block's split, and leaves its sums over the ring.
inline void consume(const Arguments& args, const Work& work, Ring ring) {
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  float acc[PARTS][BN / PARTS / 2] = {};
  pin(acc);
  unsigned previous = 0;
  int step = 0, x = unsigned(work.first * STEP) % args.out_x;
  do {
    const Descriptor gradients = describe_boxes(ring.gradients() + warp / 4 * GRADIENT_BOX, 128, GRADIENT_BOX, 8 * 128);
    Descriptor inputs[STEP / 16];
    unsigned row = 0;
    const auto next_eight = [&] {
      const unsigned first = row;
      row += 8, x += 8;
      if (HALO > 1 && x == args.x.out) row += (HALO - 1) * args.x.dilation, x = 0;
      return first * ROW;
    };
    EACH(k, STEP / 16) {
      const unsigned first = next_eight(), second = next_eight();
      inputs[k] = describe_boxes(ring.inputs() + first, ROW, HALO > 1 ? args.x.dilation * ROW : INPUT_PITCH, second - first);
    }
    ring.full(ring.stage).wait(ring.phase);
    wgmma_begin();
    EACH(k, STEP / 16) EACH(part, PARTS) wgmma(acc[part], gradients + k * 16 * 128, inputs[k] + part * INPUT_PITCH);
    wgmma_commit();
    wgmma_wait<1>();
    ring.empty(previous).arrive_if(step && !lane);
    previous = ring.stage, ring.advance();
  } while (++step < work.steps);
  wgmma_wait<0>();
  pin(acc);

  named_barrier_sync(1, CONSUMER_THREADS);
  const unsigned corner = ring.start + (warp * 16 + lane / 4) * SUMS_PITCH + lane % 4 * 8;
  const auto& pairs = reinterpret_cast<const float(&)[BN / 4][2]>(acc);
  EACH(i, BN / 4) shared<Pack<float, 2>>(corner + i % 2 * 8 * SUMS_PITCH + i / 2 * 32) = {pairs[i][0], pairs[i][1]};
}

// Each block adds up a share of the rows from the whole cluster. A thread takes four columns.
inline void write(const Arguments& args, const Work& work, unsigned sums) {
  constexpr int ACROSS = BN / 4, SHARE = BM / CLUSTER, DOWN = CONSUMER_THREADS / (BN == 192 ? 64 : ACROSS);
  constexpr int ROWS = SHARE / DOWN, TOGETHER = ROWS * CLUSTER > 16 ? 16 / CLUSTER : ROWS;
  const unsigned column = threadIdx.x % ACROSS * 4, copy = work.copy + column / BOX / HALO;
  const unsigned tap = copy / args.tap_boxes * HALO + column / BOX % HALO;
  const int in = copy % args.tap_boxes * BOX + column % BOX, top = work.rank * SHARE + threadIdx.x / ACROSS;
  const Index depth = args.taps * args.ins;
  DST* dst = args.dst + (((Index)work.cluster * args.groups + work.group) * args.outs + work.top) * depth + tap * args.ins + in;
  if (CLUSTER > 1) cluster_publish(), cluster_wait();
  else named_barrier_sync(1, CONSUMER_THREADS);
  wait_for_previous_kernel();

  if (threadIdx.x < DOWN * ACROSS && tap < args.taps && in < args.ins)
#pragma unroll 1
    for (int first = top; first < top + SHARE; first += TOGETHER * DOWN) {
      // A load that nothing waits for might arrive after the other block has ended, which is a fault.
      const auto is_kept = [&](int i) { return work.top + first + i * DOWN < args.outs; };
      Pack<float, 4> parts[TOGETHER][CLUSTER];
      EACH(i, TOGETHER) if (is_kept(i)) EACH(rank, CLUSTER) {
        const unsigned at = sums + (first + i * DOWN) * SUMS_PITCH + 4 * column;
        if (CLUSTER > 1) load_remote(&parts[i][rank], at, rank);
        else parts[i][rank] = shared<Pack<float, 4>>(at);
      }
      EACH(i, TOGETHER) if (is_kept(i)) {
        EACH(rank, CLUSTER - 1) EACH(j, 4) parts[i][0].at[j] += parts[i][rank + 1].at[j];
        const Pack<DST, 4> run = narrow(parts[i][0].at, DST());
        DST* at = dst + (first + i * DOWN) * depth;
        if (args.ins % 4 == 0) store(at, run);
        else EACH(j, 4) if (in + j < args.ins) at[j] = run.at[j];
      }
    }
  __syncwarp();
  if (CLUSTER > 1) cluster_arrive(), cluster_wait();  // Other blocks may still be reading these sums.
}

extern "C" __global__ void __launch_bounds__(CONSUMER_THREADS + 32, BLOCKS)
grad_hopper(const __grid_constant__ Arguments args) {
  const unsigned start = __shfl_sync(~0u, (shared_start() + 1023) & ~1023u, 0);
  const Ring ring{start, start + args.barriers, args.stages};
  const Work work(args);
  let_next_kernel_start();
  if (threadIdx.x == CONSUMER_THREADS) prefetch(args.src), prefetch(args.gradient);
  if (threadIdx.x < args.stages) {
    ring.full(threadIdx.x).init(1);
    ring.empty(threadIdx.x).init(CONSUMER_THREADS / 32);
    fence_async();
  }
  __syncthreads();
  if (threadIdx.x == CONSUMER_THREADS) produce(args, work, ring);
  if (threadIdx.x < CONSUMER_THREADS) consume(args, work, ring), write(args, work, start);
}
