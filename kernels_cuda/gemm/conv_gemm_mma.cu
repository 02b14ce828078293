// This kernel is an implicit GEMM on the tensor cores of any GPU from Turing on, in any format of
// tensor.cuh.
//
// Tiling: a block computes BM output pixels by BN channels, with DOWN x ACROSS warps. A step is
// four slices, and may span several taps. In each step, a thread gathers one 16-byte piece from
// each of a few pixels. From Ampere on, the copies run two steps ahead; on Turing, other blocks
// hide their latency.
//
// This kernel does not let the next one start early, because that kernel's blocks would crowd onto
// the same SMs.
//
// Contract: the host defines BM, BN, DOWN and ACROSS, and provides shared memory for STAGES
// pipeline stages. `src` is NHWC, and each group of a pixel is aligned to 16 bytes. A column's
// weights are padded to whole steps.
#include "gemm/mma.cuh"
#include "gemm/prologue.cuh"

constexpr int THREADS = DOWN * ACROSS * 32, M = BM / DOWN / 16, N = BN / ACROSS;
constexpr int ROW = 4 * SLICE, PIECES = ROW / 16, GATHERS = BM * PIECES / THREADS;
constexpr int INPUT_BYTES = BM * ROW, WEIGHT_BYTES = 4 * SLICE_BYTES,
              STAGE_BYTES = INPUT_BYTES + WEIGHT_BYTES;
constexpr int STAGES = __CUDA_ARCH__ >= 800 ? 3 : 1;

#from opkernels.conv_gemm.cuda.mma import Arguments

// Gather is a thread's im2col iterator: it tracks a position in the windows of the thread's pixels.
struct Gather {
  unsigned corner[GATHERS];  // each window's first source pixel, as an index modulo 2^32
  int z[GATHERS], y[GATHERS], x[GATHERS];
  int q = 0, r = 0, s = 0, byte = threadIdx.x % PIECES * 16;

  Gather(const TensorLayer& layer, unsigned first_pixel) {
    const Conv& conv = layer.conv;
    const unsigned last = conv.batch * conv.y.out * conv.x.out - 1;
#pragma unroll
    for (int i = 0; i < GATHERS; ++i) {
      const unsigned pixel = min(first_pixel + (i * THREADS + threadIdx.x) / PIECES, last),
                     line = pixel / layer.line;
      y[i] = line % layer.lines * conv.y.stride - conv.y.before;
      x[i] = pixel % layer.line * conv.x.stride - conv.x.before;
      const unsigned image = line / layer.lines;
      z[i] = front(conv, image);
      const unsigned plane = VOLUME ? image / conv.z.out * conv.z.size + z[i] : image;
      corner[i] = (plane * conv.y.size + y[i]) * conv.x.size + x[i];
    }
  }

  // Advances to the tap that holds this thread's next piece.
  void seek(const Arguments& args) {
    const int tap_bytes = (args.group_bytes + SLICE - 1) & -SLICE;
    while (byte >= tap_bytes) {
      byte -= tap_bytes;
      if (++s == args.layer.conv.x.taps) s = 0, ++r;
      if (VOLUME && r == args.layer.conv.y.taps) r = 0, ++q;
    }
  }

  // Copies this thread's pieces into a stage, or zeros past the last tap. Only a border adds a
  // branch, so the compiler can interleave it with the MMA instructions.
  void copy(const Arguments& args, const char* group, unsigned stage) {
    const Conv& conv = args.layer.conv;
    const unsigned dz = q * conv.z.dilation, dy = r * conv.y.dilation, dx = s * conv.x.dilation;
    const bool is_tap = (VOLUME ? q < conv.z.taps : r < conv.y.taps) && byte < args.group_bytes;
    const unsigned height = is_tap ? conv.y.size : 0, pitch = args.pixel_bytes;
    const auto pixels = [&](unsigned planes, unsigned rows, unsigned columns) {
      return ((VOLUME ? planes * conv.y.size : 0) + rows) * conv.x.size + columns;
    };
    const unsigned dst = stage + swizzled(threadIdx.x * 16, ROW), shift = pixels(dz, dy, dx);
    const char* start = group + byte;
    pin(start);
#pragma unroll
    for (int i = 0; i < GATHERS; ++i) {
      const unsigned pixel = corner[i] + shift + pixels(moved(conv, conv.z, z[i] + dz), moved(conv, conv.y, y[i] + dy),
                                                        moved(conv, conv.x, x[i] + dx));
      cp_async_16(dst + i * THREADS * 16, start + (unsigned long long)pixel * pitch,
                  BORDERED ? is_tap
                           : y[i] + dy < height && inside(conv.x, x[i] + dx) && (!VOLUME || inside(conv.z, z[i] + dz)));
    }
    byte += ROW;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, THREADS > 128 ? 1 : 2)
conv_gemm_mma(const __grid_constant__ Arguments args) {
  const TensorLayer& layer = args.layer;
  const Conv& conv = layer.conv;
  const unsigned column = blockIdx.x % args.columns, first_pixel = blockIdx.x / args.columns * BM,
                 base = shared_start();
  const int lane = threadIdx.x % 32, first_row = threadIdx.x / 32 % DOWN * M * 16,
            first_channel = threadIdx.x / 32 / DOWN * N;

  const Channels channels(layer, column, first_channel);
  const auto number = [&](int m, int row) {
    return first_pixel + first_row + 16 * m + 8 * row + lane / 4;
  };
  Fragment<N> fragments[M];
  wait_for_weights(layer);
#pragma unroll
  for (int m = 0; m < M; ++m)
    fragments[m].add_bias(layer, channels,
                          {border(layer, number(m, 0)), border(layer, number(m, 1))});

  Gather gather(layer, first_pixel);
  const char* group = args.src + column / layer.panels * args.group_bytes;
  const char* weights =
      (const char*)layer.weights + (Index)column * args.steps * WEIGHT_BYTES + threadIdx.x * 16;
  const auto fetch = [&](int step, int stage) {
    gather.copy(args, group, base + stage * STAGE_BYTES);
#pragma unroll
    for (int i = 0; i < WEIGHT_BYTES; i += THREADS * 16)
      cp_async_16(base + stage * STAGE_BYTES + INPUT_BYTES + threadIdx.x * 16 + i, weights + i,
                 step < args.steps);
    weights += WEIGHT_BYTES;
    cp_async_commit();
  };

  wait_for_previous_kernel();
#pragma unroll
  for (int step = 0; step < STAGES - 1; ++step) gather.seek(args), fetch(step, step);
  Prologue prologues[M];
  EACH(m, M) prologues[m] = Prologue(layer, args.prologue, number(m, 0));
  const unsigned row = swizzled((first_row + lane % 16) * ROW + (lane & 16), ROW);
  for (int step = 0, stage = 0; step < args.steps;
       ++step, stage = stage == STAGES - 1 ? 0 : stage + 1) {
    gather.seek(args);
    if (STAGES == 1) __syncthreads(), fetch(step, 0);
    cp_async_wait<STAGES == 1 ? 0 : STAGES - 2>();
    __syncthreads();
    const unsigned start = base + stage * STAGE_BYTES;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      unsigned inputs[M][4];
#pragma unroll
      for (int m = 0; m < M; ++m) load_matrices(inputs[m], start + (row ^ k * SLICE) + m * 16 * ROW);
      EACH(m, M) Prologue::apply(inputs[m], prologues[m].fetch(4 * step + k, 0));
      multiply(fragments, inputs, start + INPUT_BYTES + k * SLICE_BYTES + first_channel * SLICE);
      // Fetch after the first slice is issued, so that the tensor cores have work meanwhile.
      if (STAGES > 1 && k == 0) fetch(step + STAGES - 1, stage ? stage - 1 : STAGES - 1);
    }
  }

  cp_async_wait<0>();
  const unsigned pixels = conv.batch * conv.y.out * conv.x.out;
#pragma unroll
  for (int m = 0; m < M; ++m) fragments[m].add_offsets(layer, channels);
  write(fragments, layer, channels,
        [&](int m, int row) { return number(m, row) < pixels ? number(m, row) : INVALID; });
}
