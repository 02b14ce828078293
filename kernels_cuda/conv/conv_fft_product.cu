// This kernel computes the output spectra of an FFT convolution, by a small complex matrix product
// for each frequency.
//
// Tiling: a thread accumulates one frequency of SIDE tiles by SIDE output channels, over a group's
// terms (see conv_fft.cu).
//
// Contract: `inputs` is (tiles, groups, terms, points), `filters` is (groups, outs, terms, points)
// and `outputs` is (tiles, groups, outs, points). `points` is a multiple of THREADS.
#include "ptx/dependent.cuh"
#include "common/numbers.cuh"

#from opkernels.conv_fft.cuda.launcher import PRODUCT_THREADS as THREADS, PRODUCT_SIDE as SIDE
// The accumulators are added to the totals every CHUNK terms, to limit rounding error.
constexpr int CHUNK = 128;

#from opkernels.conv_fft.cuda.launcher import ProductArguments as Arguments

extern "C" __global__ void __launch_bounds__(THREADS)
conv_fft_product(const __grid_constant__ Arguments args) {
  unsigned rest = blockIdx.x;
  const auto unravel = [&](unsigned count) {
    const unsigned digit = rest % count;
    return rest /= count, digit;
  };
  // Consecutive blocks work on the same frequencies, so they share operands in the cache.
  const int out = unravel((args.outs + SIDE - 1) / SIDE) * SIDE,
            tile = unravel((args.tiles + SIDE - 1) / SIDE) * SIDE;
  const Index point = unravel(args.points / THREADS) * THREADS + threadIdx.x, group = rest;
  const float2 *inputs[SIDE], *filters[SIDE];
#pragma unroll
  for (int i = 0; i < SIDE; ++i) {
    inputs[i] =
        args.inputs +
        ((Index)min(tile + i, args.tiles - 1) * args.groups + group) * args.terms * args.points +
        point;
    filters[i] = args.filters +
                 (group * args.outs + min(out + i, args.outs - 1)) * args.terms * args.points +
                 point;
  }
  let_next_kernel_start();
  wait_for_previous_kernel();

  float2 totals[SIDE * SIDE] = {};
  for (int first = 0; first < args.terms; first += CHUNK) {
    float2 acc[SIDE * SIDE] = {};
#pragma unroll 4
    for (int term = first; term < min(first + CHUNK, args.terms); ++term)
#pragma unroll
      for (int i = 0; i < SIDE * SIDE; ++i) {
        const float2 x = inputs[i / SIDE][(Index)term * args.points],
                     w = filters[i % SIDE][(Index)term * args.points];
        acc[i] = {fmaf(x.x, w.x, fmaf(-x.y, w.y, acc[i].x)),
                   fmaf(x.x, w.y, fmaf(x.y, w.x, acc[i].y))};
      }
#pragma unroll
    for (int i = 0; i < SIDE * SIDE; ++i) totals[i].x += acc[i].x, totals[i].y += acc[i].y;
  }
#pragma unroll
  for (int i = 0; i < SIDE * SIDE; ++i)
    if (tile + i / SIDE < args.tiles && out + i % SIDE < args.outs)
      args.outputs[(((Index)(tile + i / SIDE) * args.groups + group) * args.outs + out + i % SIDE) *
                       args.points +
                   point] = totals[i];
}
