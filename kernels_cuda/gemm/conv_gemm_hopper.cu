// Implicit GEMM on Hopper's tensor cores, in any format of tensor.cuh.
//
// Tiling: a block walks over tiles of BM output pixels by BN channels. Two threads feed a ring of
// shared-memory stages by TMA, one with inputs and one with weights. A stage is up to four slices
// of one tap. A team of GROUPS warpgroups multiplies a tile, and writes it straight from its
// registers. With two TEAMS, one writes while the other multiplies.
//   - With a halo, a stage serves a whole row of taps, each a few pixels further into its inputs.
//     Lines of the result then count as wide as the padded source, and the surplus is dropped.
//   - With splits, a cluster of blocks shares a tile's steps, and adds its sums in order of rank.
//   - Weights that fit beside the ring are copied once, and stay.
//
// Contract: the host defines BM, BN, GROUPS, TEAMS, FEEDERS (threads) and BLOCKS (that share a
// processor). `src` maps an NHWC tensor for im2col copies, which fill padding and missing channels
// with zeros. With splits there is one team, one tile for each cluster, and room for its sums.
#include "ptx/cluster.cuh"
#include "gemm/hopper_ring.cuh"
#include "ptx/shared.cuh"
#include "gemm/wgmma.cuh"

constexpr int TEAM = GROUPS * 128, CONSUMERS = TEAMS * TEAM, M = BM / 64 / GROUPS;
static_assert(FEEDERS == 64 || CONSUMERS == 256);
constexpr int MOST_SPLITS = 8;

// A warpgroup's sums. `add` takes its slices from these offsets in the ring. Only for TF32X3 has
// it finished with them when it returns.
#if FORMAT == TF32X3
struct Products {
  static_assert(M == 1);
  Fragment<BN> fragments[M];
  const Descriptor weights;
  const unsigned row, row_bytes;

  Products(const Ring& ring, unsigned first_row)
      : weights(describe_weights(ring.weights)),
        row(ring.inputs +
            (first_row + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 16) * ring.plan.row_bytes +
            (threadIdx.x & 16)),
        row_bytes(ring.plan.row_bytes) {}

  void begin() {}
  void end() {}

  // Tensor cores truncate their sums. So theirs stay short, and the small terms go first.
  template <int SLICES>
  void add(unsigned input_offset, unsigned weight_offset) {
    Parts parts[SLICES];
#pragma unroll
    for (int k = 0; k < SLICES; ++k) {
      unsigned bits[4];
      load_matrices(bits, swizzled(row + input_offset, row_bytes) ^ k * SLICE);
      parts[k] = Parts(bits);
    }
#pragma unroll
    for (int k = 0; k < SLICES; ++k) pin(parts[k].head), pin(parts[k].finite_head), pin(parts[k].tail);
    const auto heads = [&](int k) { return weights + weight_offset + k * SLICE_BYTES; };
    float sums[BN / 2];
    wgmma_begin();
#pragma unroll
    for (int k = 0; k < SLICES; ++k) {
      wgmma(sums, parts[k].finite_head, heads(k) + PLANE_BYTES, k == 0);
      wgmma(sums, parts[k].tail, heads(k));
    }
#pragma unroll
    for (int k = 0; k < SLICES; ++k) wgmma(sums, parts[k].head, heads(k));
    wgmma_commit();
    wgmma_wait<0>();
    pin(sums);
#pragma unroll
    for (int i = 0; i < BN / 2; ++i) fragments[0].sums[i] += sums[i];
  }
};
#else
struct Products {
  Fragment<BN> fragments[M];
  const Descriptor inputs, weights, ones;
  const unsigned row_bytes;

  Products(const Ring& ring, unsigned first_row)
      : inputs(describe_inputs(ring.inputs + first_row * ring.plan.row_bytes, ring.plan.row_bytes)),
        weights(describe_weights(ring.weights)),
        ones(describe_weights(ring.ones)),
        row_bytes(ring.plan.row_bytes) {}

  void begin() {
#pragma unroll
    for (int m = 0; m < M; ++m) {
      pin(fragments[m].sums);
      if (FORMAT == OFFSET_INT8) pin(fragments[m].inputs);
    }
  }

  template <int SLICES>
  void add(unsigned input_offset, unsigned weight_offset) {
    wgmma_begin();
#pragma unroll
    for (int k = 0; k < SLICES; ++k)
#pragma unroll
      for (int m = 0; m < M; ++m) {
        const Descriptor rows = inputs + input_offset + m * 64 * row_bytes + k * SLICE;
        wgmma(fragments[m].sums, rows, weights + weight_offset + k * SLICE_BYTES);
        if (FORMAT == OFFSET_INT8) wgmma(fragments[m].inputs, rows, ones);
      }
    wgmma_commit();
  }

  void end() { wgmma_wait<0>(), begin(); }
};
#endif

// Each block leaves its sums where its ring was, and finishes a share of the runs of all of them.
template <typename Locate>
inline void write_with_cluster(Products& products, const Arguments& args, const Share& share,
                               unsigned base, const Channels& channels, Locate pixel) {
  constexpr int RUNS = BN / SPAN, UNITS = M * 2 * RUNS, QUADS = RUN / 4;
  const auto place = [&](int unit, int quad) {
    return base + ((unit * QUADS + quad) * TEAM + threadIdx.x) * 16;
  };
  const int splits = args.plan.splits;
  meet(1, TEAM);  // every warp has finished with the ring
#pragma unroll
  for (int i = 0; i < UNITS * QUADS; ++i) {
    const int unit = i / QUADS;
    Pack<Accumulator, 4> quad;
#pragma unroll
    for (int j = 0; j < 4; ++j)
      quad.at[j] =
          products.fragments[unit / RUNS / 2].at(unit / RUNS % 2, unit % RUNS, i % QUADS * 4 + j);
    shared<Pack<Accumulator, 4>>(place(unit, i % QUADS)) = quad;
  }
  cluster_publish();
  cluster_wait();
#pragma unroll 1
  for (int unit = (share.rank + threadIdx.x / 32 * UNITS) % splits; unit < UNITS; unit += splits) {
    const unsigned number = pixel(unit / RUNS / 2, unit / RUNS % 2);
    const int first = unit % RUNS * SPAN, count = channels.count - first;
    if (number == NOWHERE || count <= 0) continue;
    Accumulator sums[RUN] = {};
#pragma unroll
    for (int quad = 0; quad < QUADS; ++quad) {
      Pack<Accumulator, 4> parts[MOST_SPLITS] = {};
#pragma unroll
      for (int rank = 0; rank < MOST_SPLITS; ++rank)
        if (rank < splits) load_remote(&parts[rank], place(unit, quad), rank);
#pragma unroll
      for (int i = 0; i < MOST_SPLITS * 4; ++i) sums[quad * 4 + i % 4] += parts[i / 4].at[i % 4];
    }
    const Layer& layer = args.layer;
    const float* factor = layer.factor + channels.constant + first;
    const Pixel target(layer.conv, number);
    const int channel = channels.channel + first;
    if (in_packs<RUN>(layer.conv)) finish<true>(sums, layer, factor, target, channel, count);
    else finish<false>(sums, layer, factor, target, channel, count);
  }
  __syncwarp();
  cluster_arrive();
  cluster_wait();  // the others may still be reading
}

inline void consume(const Arguments& args, const Share& share, Ring ring) {
  const TensorLayer& layer = args.layer;
  const Pipeline& plan = args.plan;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // now known to be the same in a warp
  const int team = warp / (TEAM / 32), first_row = warp / 4 % GROUPS * M * 64;
  const auto release = [&](unsigned stage) {
    ring.empty(stage).arrive_if(stage != NOWHERE && threadIdx.x % 32 == 0);
  };
  if (TEAMS > 1 && team) ring.skip(share.steps);

  for (unsigned tile = share.tile + team * gridDim.x; tile < plan.tiles; tile += TEAMS * gridDim.x) {
    const Tile corner(plan, tile);
    const Channels channels(layer, corner.column, 0);
    const unsigned first_pixel = corner.pixel + first_row + warp % 4 * 16 + threadIdx.x % 32 / 4;
    const auto pixel = [&](int m, int row) {
      const unsigned at = first_pixel + 64 * m + 8 * row;
      return at < plan.pixels && at % layer.line < layer.conv.x.out
                 ? at / layer.line * layer.conv.x.out + at % layer.line
                 : NOWHERE;
    };
    unsigned pixels[M][2];  // found now, while there is time
#pragma unroll
    for (int m = 0; m < M; ++m) pixels[m][0] = pixel(m, 0), pixels[m][1] = pixel(m, 1), pin(pixels[m]);

    Products products(ring, first_row);
#pragma unroll
    for (int m = 0; m < M; ++m)
      products.fragments[m].add_bias(
          layer, channels,
          {border(layer, first_pixel + 64 * m), border(layer, first_pixel + 64 * m + 8)},
          share.rank == 0);
    products.begin();

    if (TEAMS > 1 && tile != share.tile) meet(1 + team, CONSUMERS);  // the teams take turns
    unsigned previous = NOWHERE, step = 0, chunk = share.chunk;
    do {
      const unsigned slices = slices_in(plan, chunk);
      unsigned inputs = ring.input_offset(), weights = ring.weight_offset(step), tap = 0;
      if (++chunk == plan.chunks) chunk = 0;
      ring.full(ring.stage).wait(ring.phase);
      do {
        if (slices == 4) {
          products.add<4>(inputs, weights);
        } else {
          if (slices & 2) products.add<2>(inputs, weights);
          if (slices & 1)
            products.add<1>(inputs + (slices - 1) * SLICE, weights + (slices - 1) * SLICE_BYTES);
        }
        if (FORMAT != TF32X3 && tap == 0) wgmma_wait<1>(), release(previous);
        inputs += layer.conv.x.dilation * plan.row_bytes, weights += slices * SLICE_BYTES;
      } while (++tap < plan.run);
      previous = ring.stage;
      if (FORMAT == TF32X3) release(previous);
      ring.advance();
    } while (++step < share.steps);
    if (TEAMS > 1 && tile + gridDim.x < plan.tiles) signal(2 - team, CONSUMERS);
    products.end();
    if (FORMAT != TF32X3) release(previous);
    if (TEAMS > 1) ring.skip(share.steps);

#pragma unroll
    for (int m = 0; m < M; ++m) products.fragments[m].add_offsets(layer, channels);
    wait_for_previous_kernel();
    if (TEAMS == 1 && plan.splits > 1)
      write_with_cluster(products, args, share, ring.inputs, channels, pixel);
    else write(products.fragments, layer, channels, [&](int m, int row) { return pixels[m][row]; });
  }
}

extern "C" __global__ void __launch_bounds__(CONSUMERS + FEEDERS, BLOCKS)
conv_gemm_hopper(const __grid_constant__ Arguments args) {
  // The shuffle keeps the compiler from working the address out afresh at each use.
  const Ring ring(args.plan, __shfl_sync(~0u, (shared_start() + 1023) & ~1023u, 0));
  let_next_kernel_start();
  if (threadIdx.x == CONSUMERS) prefetch(args.src);
  if (threadIdx.x < args.plan.stages) {
    ring.full(threadIdx.x).init(2);
    ring.empty(threadIdx.x).init(TEAM / 32);
  }
  if (FORMAT == OFFSET_INT8 && threadIdx.x < ONES_BYTES / 4)
    shared<unsigned>(ring.ones + 4 * threadIdx.x) = 0x01010101;
  if (threadIdx.x < 64) fence_async();
  __syncthreads();
  if (threadIdx.x >= CONSUMERS) {
    if (FEEDERS == 128) give_registers<40>();
    if (threadIdx.x == CONSUMERS) feed_inputs(args, Share(args.plan), ring);
    if (threadIdx.x == CONSUMERS + 32) feed_weights(args, Share(args.plan), ring);
  } else {
    if (FEEDERS == 128) take_registers<232>();
    consume(args, Share(args.plan), ring);
  }
}
