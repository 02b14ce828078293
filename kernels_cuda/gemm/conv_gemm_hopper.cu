// This kernel is a warp-specialised implicit GEMM on Hopper's tensor cores, in any format of
// tensor.cuh.
//
// Tiling: a persistent block loops over tiles of BM output pixels by BN channels. Two producer
// threads fill a ring of pipeline stages in shared memory by TMA, one with inputs and one with
// weights. A stage is up to four slices of one tap. A consumer, which is WARPGROUPS warpgroups,
// multiplies a tile and writes it straight from its registers. Two CONSUMERS run ping-pong: one
// does its epilogue while the other multiplies.
//   - With a HALO, a stage serves a whole row of taps, each of which starts a few pixels further
//     into the stage's inputs. Output lines then count as being as wide as the padded source, and
//     the surplus pixels are dropped.
//   - With split-K, the blocks of a cluster divide a tile's steps, and add their accumulators in
//     order of rank.
//   - Weights that fit beside the ring are copied once, and stay resident. A block then
//     has one column. With KEEPS_CONSTANTS its bias and factors stay in registers too, since loading
//     them for each tile takes longer than a shallow uint8 layer's products.
//   - With PHASED, it runs a strided transposed convolution. A tile has the taps of one `Phase`,
//     and spreads its pixels over the result.
//
// Contract: the host defines BM, BN, HALO, SPLIT_K, WARPGROUPS, CONSUMERS, PRODUCER_THREADS and BLOCKS (per SM).
// `src` maps an NHWC tensor for im2col copies, which fill padding and missing channels with zeros.
// With SPLIT_K there is one consumer, one tile for each cluster, and enough shared memory for the
// tile's accumulators.
#include "ptx/cluster.cuh"
#include "gemm/hopper_ring.cuh"
#include "gemm/prologue.cuh"
#include "ptx/shared.cuh"
#include "ptx/wgmma.cuh"

constexpr int THREADS_PER_CONSUMER = WARPGROUPS * 128,
              CONSUMER_THREADS = CONSUMERS * THREADS_PER_CONSUMER, M = BM / 64 / WARPGROUPS;
static_assert(PRODUCER_THREADS == 64 || CONSUMER_THREADS == 256);
constexpr int MAX_SPLITS = 8;

// WarpgroupMma holds a warpgroup's accumulators. `add` multiplies the slices at the given offsets
// in the ring, of which the first is `slice` of its tap. It is asynchronous, and may still be reading
// them when it returns, unless it holds the inputs in registers.
#if HOLDS_INPUTS
struct WarpgroupMma {
  static_assert(M == 1);
  Fragment<BN> fragments[M];
  const Descriptor weights;
  const unsigned row, row_bytes;
  Prologue prologue;

  WarpgroupMma(const Ring& ring, unsigned first_row)
      : weights(describe_weights(ring.weights)),
        row(ring.inputs +
            (first_row + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 16) * ring.plan.row_bytes +
            (threadIdx.x & 16)),
        row_bytes(ring.plan.row_bytes) {}

  void begin() {}
  void end() {}

  void load(unsigned (&bits)[4], unsigned input_offset, int k) const {
    load_matrices(bits, swizzled(row + input_offset, row_bytes) ^ k * SLICE);
  }

#if FORMAT != TF32X3
  template <int SLICES>
  void add(unsigned input_offset, unsigned weight_offset, int slice) {
    unsigned held[SLICES][4];
    Prologue::Factors factors[SLICES];
    EACH(k, SLICES) factors[k] = prologue.fetch(slice + k, k + 1 < SLICES ? 2 : 1);
    EACH(k, SLICES) load(held[k], input_offset, k);
    pin(fragments[0].acc);
    // Each slice is transformed while the one before is multiplied.
    EACH(k, SLICES) {
      Prologue::apply(held[k], factors[k]);
      pin(held[k]);
      wgmma_begin();
      wgmma(fragments[0].acc, held[k], weights + weight_offset + k * SLICE_BYTES);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin(fragments[0].acc);
  }
#else
  // Tensor cores truncate as they accumulate. So they accumulate only these few slices, with the
  // small terms first, and the CUDA cores add the result to the fragment.
  template <int SLICES>
  void add(unsigned input_offset, unsigned weight_offset, int slice) {
    Tf32Parts parts[SLICES];
#pragma unroll
    for (int k = 0; k < SLICES; ++k) {
      unsigned bits[4];
      load(bits, input_offset, k);
      Prologue::apply(bits, prologue.fetch(slice + k, k + 1 < SLICES ? 2 : 1));
      parts[k] = Tf32Parts(bits);
    }
#pragma unroll
    for (int k = 0; k < SLICES; ++k) pin(parts[k].high), pin(parts[k].finite_high), pin(parts[k].low);
    const auto highs = [&](int k) { return weights + weight_offset + k * SLICE_BYTES; };
    float acc[BN / 2];
    wgmma_begin();
#pragma unroll
    for (int k = 0; k < SLICES; ++k) {
      wgmma(acc, parts[k].finite_high, highs(k) + PLANE_BYTES, k == 0);
      wgmma(acc, parts[k].low, highs(k));
    }
#pragma unroll
    for (int k = 0; k < SLICES; ++k) wgmma(acc, parts[k].high, highs(k));
    wgmma_commit();
    wgmma_wait<0>();
    pin(acc);
#pragma unroll
    for (int i = 0; i < BN / 2; ++i) fragments[0].acc[i] += acc[i];
  }
#endif
};
#else
struct WarpgroupMma {
  Fragment<BN> fragments[M];
  const Descriptor inputs, weights, ones;
  const unsigned row_bytes;

  WarpgroupMma(const Ring& ring, unsigned first_row)
      : inputs(describe_inputs(ring.inputs + first_row * ring.plan.row_bytes, ring.plan.row_bytes)),
        weights(describe_weights(ring.weights)),
        ones(describe_weights(ring.ones)),
        row_bytes(ring.plan.row_bytes) {}

  void begin() {
#pragma unroll
    for (int m = 0; m < M; ++m) {
      pin(fragments[m].acc);
      if (FORMAT == OFFSET_INT8) pin(fragments[m].input_sums);
    }
  }

  template <int SLICES>
  void add(unsigned input_offset, unsigned weight_offset, int) {
    wgmma_begin();
#pragma unroll
    for (int k = 0; k < SLICES; ++k)
#pragma unroll
      for (int m = 0; m < M; ++m) {
        const Descriptor rows = inputs + input_offset + m * 64 * row_bytes + k * SLICE;
        wgmma(fragments[m].acc, rows, weights + weight_offset + k * SLICE_BYTES);
        if (FORMAT == OFFSET_INT8) wgmma(fragments[m].input_sums, rows, ones);
      }
    wgmma_commit();
  }

  void end() { wgmma_wait<0>(), begin(); }
};
#endif

// Does the split-K reduction and the epilogue. Each block stores its partial accumulators over its
// ring. Then it adds up a share of the runs from all the cluster's blocks, and writes them out.
template <typename Locate>
inline void reduce_split_k(WarpgroupMma& mma, const Arguments& args, const BlockWork& work,
                               unsigned base, const Channels& channels, Locate pixel) {
  constexpr int RUNS = BN / SPAN, UNITS = M * 2 * RUNS, QUADS = RUN / 4;
  const auto place = [&](int unit, int quad) {
    return base + ((unit * QUADS + quad) * THREADS_PER_CONSUMER + threadIdx.x) * 16;
  };
  const int splits = args.plan.splits;
  // Wait until every warp has finished with the ring.
  named_barrier_sync(1, THREADS_PER_CONSUMER);
#pragma unroll
  for (int i = 0; i < UNITS * QUADS; ++i) {
    const int unit = i / QUADS;
    Pack<Accumulator, 4> quad;
#pragma unroll
    for (int j = 0; j < 4; ++j)
      quad.at[j] =
          mma.fragments[unit / RUNS / 2].at(unit / RUNS % 2, unit % RUNS, i % QUADS * 4 + j);
    shared<Pack<Accumulator, 4>>(place(unit, i % QUADS)) = quad;
  }
  cluster_publish();
  cluster_wait();
#pragma unroll 1
  for (int unit = (work.rank + threadIdx.x / 32 * UNITS) % splits; unit < UNITS; unit += splits) {
    const unsigned number = pixel(unit / RUNS / 2, unit / RUNS % 2);
    const int first = unit % RUNS * SPAN, count = channels.count - first;
    if (number == INVALID || count <= 0) continue;
    Accumulator acc[RUN] = {};
#pragma unroll
    for (int quad = 0; quad < QUADS; ++quad) {
      Pack<Accumulator, 4> parts[MAX_SPLITS] = {};
#pragma unroll
      for (int rank = 0; rank < MAX_SPLITS; ++rank)
        if (rank < splits) load_remote(&parts[rank], place(unit, quad), rank);
#pragma unroll
      for (int i = 0; i < MAX_SPLITS * 4; ++i) acc[quad * 4 + i % 4] += parts[i / 4].at[i % 4];
    }
    const Layer& layer = args.layer;
    const float* factor = layer.factor + channels.constant + first;
    const Pixel target(layer.conv, number, IN_PACKS);
    const int channel = channels.channel + first;
    finish<IN_PACKS>(acc, layer, factor, target, channel, count);
  }
  __syncwarp();
  cluster_arrive();
  cluster_wait();  // Other blocks may still be reading this block's shared memory.
}

// Starts to fetch the residual for a tile's pixels into L2. Each column's tile fetches its share of the
// pixels, with all their channels.
inline void prefetch_rows(const Arguments& args, unsigned tile) {
  const Tile corner(args, tile);
  const int rows = args.plan.residual_rows, first = corner.pixel + corner.column * rows, stride = args.layer.conv.out_pixel_stride;
  const int count = min(first + rows, min(corner.pixel + BM, args.plan.pixels)) - first;
  if (tile < args.plan.tiles && count > 0) prefetch_bytes(args.layer.residual + (Index)first * stride, count * stride * sizeof(Element));
}

inline void consume(const Arguments& args, const BlockWork& work, Ring ring) {
  const TensorLayer& layer = args.layer;
  const Pipeline& plan = args.plan;
  // The shuffle tells the compiler that `warp` is uniform across the warp.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const int consumer = warp / (THREADS_PER_CONSUMER / 32), first_row = warp / 4 % WARPGROUPS * M * 64;
  const auto release = [&](unsigned stage) {
    ring.empty(stage).arrive_if(stage != INVALID && threadIdx.x % 32 == 0);
  };
  if (CONSUMERS > 1 && consumer) ring.skip(steps_of(args, work, work.tile));
  const bool is_dense = !HALO && !PHASED && !SPLIT_K && sizeof(Element) < 4 && plan.residual_rows && has_residual(layer);
  if (is_dense && threadIdx.x % THREADS_PER_CONSUMER == 0) prefetch_rows(args, work.tile + consumer * gridDim.x);

  Tile corner(args, work.tile + consumer * gridDim.x);
  Channels channels(layer, corner.column, 0);
#if KEEPS_CONSTANTS
  const auto bias = reinterpret_cast<const Pack<Accumulator, RUN>&>(layer.bias[channels.constant]);
  const auto factor = reinterpret_cast<const Pack<float, RUN>&>(layer.factor[channels.constant]);
#endif

  for (unsigned tile = work.tile + consumer * gridDim.x; tile < plan.tiles; tile += CONSUMERS * gridDim.x) {
    if (!KEEPS_CONSTANTS) corner = Tile(args, tile), channels = Channels(layer, corner.column, 0);
    const unsigned first_pixel = corner.pixel + first_row + warp % 4 * 16 + threadIdx.x % 32 / 4;
    const auto pixel = [&](int m, int row) {
      const unsigned at = first_pixel + 64 * m + 8 * row;
      if (PHASED) return Phase(args, tile).pixel(args, at);
      if (!HALO) return at < plan.pixels ? at : INVALID;
      return at < plan.pixels && at % layer.line < layer.conv.x.out
                 ? at / layer.line * layer.conv.x.out + at % layer.line
                 : INVALID;
    };
    // The epilogue's pixel indices are computed here, while the warp would otherwise be idle.
    unsigned pixels[M][2];
#pragma unroll
    for (int m = 0; m < M; ++m) pixels[m][0] = pixel(m, 0), pixels[m][1] = pixel(m, 1), pin(pixels[m]);

    const auto known_pixel = [&](int m, int row) { return pixels[m][row]; };
    if (!is_dense) prefetch_residual<M, BN>(layer, channels, known_pixel);
    else if (threadIdx.x % THREADS_PER_CONSUMER == 0) prefetch_rows(args, tile + CONSUMERS * gridDim.x);

    WarpgroupMma mma(ring, first_row);
#if KEEPS_CONSTANTS
    EACH(m, M) EACH(row, 2) EACH(i, RUN) mma.fragments[m].at(row, 0, i) = bias.at[i];
#else
    wait_for_weights(layer);
    EACH(m, M) mma.fragments[m].add_bias(
        layer, channels, {border(layer, first_pixel + 64 * m), border(layer, first_pixel + 64 * m + 8)}, work.rank == 0);
#endif
    mma.begin();
#if PROLOGUE
    wait_for_previous_kernel();
    mma.prologue = Prologue(layer, args.prologue, first_pixel);
    if (PER_IMAGE || (warp == 0 && tile == work.tile))
      Prologue::warm(layer, args.prologue, first_pixel - threadIdx.x % 32 / 4, ring.ones);
#endif

    // The two consumers take turns on the tensor cores.
    if (CONSUMERS > 1 && tile != work.tile) named_barrier_sync(1 + consumer, CONSUMER_THREADS);
    unsigned previous = INVALID, step = 0, chunk = work.chunk;
    const unsigned steps = steps_of(args, work, tile);
    if (!PHASED || steps) do {
      const unsigned slices = slices_in(plan, chunk), slice = 4 * chunk;
      unsigned inputs = ring.input_offset(), weights = ring.weight_offset(step), tap = 0;
      if (++chunk == plan.chunks) chunk = 0;
      ring.full(ring.stage).wait(ring.phase);
      do {
        if (slices == 4) {
          mma.add<4>(inputs, weights, slice);
        } else {
          if (slices & 2) mma.add<2>(inputs, weights, slice);
          if (slices & 1)
            mma.add<1>(inputs + (slices - 1) * SLICE, weights + (slices - 1) * SLICE_BYTES,
                       slice + slices - 1);
        }
        if (!HOLDS_INPUTS && tap == 0) wgmma_wait<1>(), release(previous);
        inputs += layer.conv.x.dilation * plan.row_bytes, weights += slices * SLICE_BYTES;
      } while (HALO && ++tap < plan.stage_taps);
      previous = ring.stage;
      if (HOLDS_INPUTS) release(previous);
      ring.advance();
    } while (++step < steps);
    if (CONSUMERS > 1 && tile + gridDim.x < plan.tiles) named_barrier_arrive(2 - consumer, CONSUMER_THREADS);
    mma.end();
    if (!HOLDS_INPUTS) release(previous);
    if (CONSUMERS > 1) ring.skip(steps_of(args, work, tile + gridDim.x));

#pragma unroll
    for (int m = 0; m < M; ++m) mma.fragments[m].add_offsets(layer, channels);
    wait_for_previous_kernel();
    if (SPLIT_K) return reduce_split_k(mma, args, work, ring.inputs, channels, pixel);
#if KEEPS_CONSTANTS
    write_together(mma.fragments, layer, channels, factor.at, known_pixel);
    corner.pixel += CONSUMERS * gridDim.x / plan.band * BM;
#else
    write(mma.fragments, layer, channels, known_pixel);
#endif
  }
}

extern "C" __global__ void __launch_bounds__(CONSUMER_THREADS + PRODUCER_THREADS, BLOCKS)
conv_gemm_hopper(const __grid_constant__ Arguments args) {
  // The shuffle keeps the compiler from recomputing the address at each use.
  const Ring ring(args.plan, __shfl_sync(~0u, (shared_start() + 1023) & ~1023u, 0));
  let_next_kernel_start();
  if (threadIdx.x == CONSUMER_THREADS) prefetch(args.src);
  if (threadIdx.x < args.plan.stages) {
    ring.full(threadIdx.x).init(2);
    ring.empty(threadIdx.x).init(THREADS_PER_CONSUMER / 32);
  }
  if (FORMAT == OFFSET_INT8 && threadIdx.x < ONES_BYTES / 4)
    shared<unsigned>(ring.ones + 4 * threadIdx.x) = 0x01010101;
  if (threadIdx.x < 64) fence_async();
  __syncthreads();
  if (threadIdx.x >= CONSUMER_THREADS) {
    if (PRODUCER_THREADS == 128) give_registers<40>();
    if (threadIdx.x == CONSUMER_THREADS) produce_inputs(args, BlockWork(args.plan), ring);
    if (threadIdx.x == CONSUMER_THREADS + 32) produce_weights(args, BlockWork(args.plan), ring);
  } else {
    if (PRODUCER_THREADS == 128) take_registers<232>();
    consume(args, BlockWork(args.plan), ring);
  }
}
