// This kernel is an implicit GEMM on the CUDA cores, for any problem and any GPU.
//
// Tiling: a block of 16 x 16 threads computes BM output pixels by BN channels of one group. A step
// covers BK products of the reduction dimension. Shared memory is double-buffered: the block
// gathers the next step's inputs into registers while it multiplies the current step's. The
// accumulators are added to the totals every CHUNK products, to limit rounding error.
//
// Contract: the host defines ELEMENT, BM, BN, BK, CHUNK and CHANNELS_LAST. `weights` is (groups,
// panels, steps * BK, BN), of type Accumulator. `products` is the im2col table, with an entry for
// each of a panel's rows.
#include "conv/conv.cuh"

constexpr int SIDE = 16, THREADS = SIDE * SIDE, TM = BM / SIDE, TN = BN / SIDE;
constexpr int GATHERS = BM * BK / THREADS, WEIGHTS = BN * BK / THREADS;
static_assert(TN <= 4 && THREADS % BM == 0);

#from opkernels.conv_gemm.cuda.simt import Product as ProductFields
struct alignas(16) Product : ProductFields {};
struct alignas(16) Window { Index image; int y, x; };

#from opkernels.conv_gemm.cuda.simt import Arguments

// A thread owns pixels `lane`, `lane + SIDE`, ..., which sit in shared memory in packs of up to 4.
constexpr int PACK = TM < 4 ? TM : 4;
inline int slot(int pixel) {
  const int lane = pixel % SIDE, i = pixel / SIDE;
  return (i / PACK * SIDE + lane) * PACK + i % PACK;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
conv_gemm(const __grid_constant__ Arguments args) {
  __shared__ __align__(16) Accumulator inputs[2][BK][BM + 4], weights[2][BK][BN];
  __shared__ Window windows[BM];
  __shared__ int fronts[VOLUME ? BM : 1];

  const Conv& conv = args.layer.conv;
  const int thread = threadIdx.x, channels = conv.src_pixel_stride;
  const int panels = (conv.group_out + BN - 1) / BN;
  const int steps = (planes_of_taps(conv) * conv.y.taps * conv.x.taps * conv.group_in + BK - 1) / BK;
  const int column = blockIdx.x % (conv.groups * panels), group = column / panels;
  const Index volume = (Index)conv.y.size * conv.x.size * (VOLUME ? conv.z.size : 1),
              out_plane = (Index)conv.y.out * conv.x.out;
  const Index first_pixel = (Index)(blockIdx.x / (conv.groups * panels)) * BM;
  const Index pixels = conv.batch * out_plane;

  if (thread < BM) {
    const Index pixel = min(first_pixel + thread, pixels - 1), position = pixel % out_plane;
    if (VOLUME) fronts[thread] = front(conv, pixel / out_plane);
    windows[thread] = {pixel / out_plane / (VOLUME ? conv.z.out : 1) * volume * channels,
                       int(position / conv.x.out) * conv.y.stride - conv.y.before,
                       int(position % conv.x.out) * conv.x.stride - conv.x.before};
  }
  __syncthreads();

  // Neighbouring threads take adjacent addresses: channels in NHWC, and pixels in NCHW.
  const auto gathered_pixel = [&](int i) {
    return CHANNELS_LAST ? (i * THREADS + thread) / BK : thread % BM;
  };
  const auto gathered_product = [&](int i) {
    return CHANNELS_LAST ? thread % BK : (i * THREADS + thread) / BM;
  };
  const int pixel_lane = CHANNELS_LAST ? thread / SIDE : thread % SIDE;
  const int channel_lane = CHANNELS_LAST ? thread % SIDE : thread / SIDE;

  const Element padding(QUANTISED ? args.layer.conv.src_zero : 0);
  Element next_inputs[GATHERS];
  Pack<Accumulator, WEIGHTS> next_weights;
  const auto fetch = [&](int step) {
#pragma unroll
    for (int i = 0; i < GATHERS; ++i) {
      const Product product = args.products[step * BK + gathered_product(i)];
      const Window window = windows[gathered_pixel(i)];
      int z = VOLUME ? fronts[gathered_pixel(i)] + product.dz : 0, y = window.y + product.dy,
          x = window.x + product.dx;
      z += VOLUME ? moved(conv, conv.z, z) : 0, y += moved(conv, conv.y, y), x += moved(conv, conv.x, x);
      const Index position = ((Index)z * conv.y.size + (unsigned)y) * conv.x.size + (unsigned)x,
                  channel = group * conv.group_in + product.channel;
      const Index at = window.image +
                       (CHANNELS_LAST ? position * channels + channel : channel * volume + position);
      next_inputs[i] = product.channel >= 0 && has_input(conv, z, y, x) ? args.src[at] : padding;
    }
    const Accumulator* rows = (const Accumulator*)args.layer.weights + ((Index)column * steps + step) * BK * BN;
    next_weights = reinterpret_cast<const Pack<Accumulator, WEIGHTS>*>(rows)[thread];
  };

  Accumulator totals[TM][TN], acc[TM][TN] = {};
  const int constants = column * BN + channel_lane * TN;
  wait_for_weights(args.layer);
#pragma unroll
  for (int i = 0; i < TM * TN; ++i) totals[i / TN][i % TN] = args.layer.bias[constants + i % TN];

  let_next_kernel_start();
  wait_for_previous_kernel();
  fetch(0);
  for (int step = 0; step < steps; ++step) {
    const int buffer = step % 2;
#pragma unroll
    for (int i = 0; i < GATHERS; ++i)
      inputs[buffer][gathered_product(i)][slot(gathered_pixel(i))] =
          QUANTISED ? Accumulator(next_inputs[i]) - Accumulator(padding) : Accumulator(next_inputs[i]);
    reinterpret_cast<Pack<Accumulator, WEIGHTS>*>(weights[buffer])[thread] = next_weights;
    __syncthreads();
    if (step + 1 < steps) fetch(step + 1);
#pragma unroll
    for (int k = 0; k < BK; ++k) {
      const auto w = reinterpret_cast<const Pack<Accumulator, TN>*>(weights[buffer][k])[channel_lane];
#pragma unroll
      for (int i = 0; i < TM; i += PACK) {
        const auto x = reinterpret_cast<const Pack<Accumulator, PACK>*>(
            inputs[buffer][k])[i / PACK * SIDE + pixel_lane];
#pragma unroll
        for (int j = 0; j < PACK * TN; ++j) acc[i + j / TN][j % TN] += x.at[j / TN] * w.at[j % TN];
      }
    }
    if ((step + 1) % (CHUNK / BK) == 0 || step + 1 == steps) {
#pragma unroll
      for (int i = 0; i < TM * TN; ++i)
        totals[i / TN][i % TN] += acc[i / TN][i % TN], acc[i / TN][i % TN] = 0;
    }
  }

  const int first = column % panels * BN + channel_lane * TN;
  const int channel = group * conv.group_out + first, count = conv.group_out - first;
  const Real* factor = args.layer.factor + constants;
#pragma unroll
  for (int i = 0; i < TM; ++i) {
    const Index pixel = first_pixel + i * SIDE + pixel_lane;
    if (pixel >= pixels) break;
    if (CHANNELS_LAST && in_packs<TN>(conv))
      finish<true>(totals[i], args.layer, factor, Pixel(conv, pixel), channel, count);
    else
      finish<false>(totals[i], args.layer, factor, Pixel(conv, pixel), channel, count);
  }
}
