// This kernel applies the guard of opkernels/conv_fft/guard.py to the result of an FFT filter.
//
// Tiling: a thread checks a strip of STRIP_ROWS outputs in one column, and a warp takes adjacent
// strips of one FFT tile. Down a segment, the strip's windows slide through registers, so that one
// load serves every row. Strips that fail are recomputed by the whole block, whose warps share out
// the segments. Failures come in patches, so a block's warps lie far apart, to even out the work.
//
// Contract: `dst` holds the sums without their bias, and `surveys` is as conv_fft.cu left it. Each
// group has one input channel, and there is no activation.
#include "common/elements.cuh"
#include "conv/conv.cuh"

#from opkernels.conv_fft.guard import MEAN_NOISE, PEAK_NOISE, INPUT_NOISE, WORST_NOISE, MARGIN
#from opkernels.conv_fft.guard import EXACT_BELOW, PROBE_PACE, STRIP_ROWS, SEGMENT_TAPS
#from opkernels.conv_fft.cuda.launcher import GUARD_WARPS, Survey, GuardArguments

// Combines the surveys of `count` warps.
inline Survey combined(const Survey* surveys, int count) {
  Survey all = {};
  for (int i = threadIdx.x % 32; i < count; i += 32) {
    const Survey one = surveys[i];
    all = {all.total + one.total, fmaxf(all.peak, one.peak)};
  }
  return {warp_reduce<32, 1>(all.total, [](float a, float b) { return a + b; }),
          warp_reduce<32, 1>(all.peak, [](float a, float b) { return fmaxf(a, b); })};
}

// A Strip locates this lane's outputs, for the block's warp number `warp`.
struct Strip {
  unsigned transform, tile, channel;
  int image, y, x, rows;
  Strip(const GuardArguments& args, unsigned warp) {
    const Conv& conv = args.layer.conv;
    const unsigned number = warp * gridDim.x + blockIdx.x, strip = number % args.strip_warps * 32 + threadIdx.x % 32;
    const unsigned wanted = number / args.strip_warps, row = strip / args.step * STRIP_ROWS;
    transform = min(wanted, args.transforms - 1), tile = transform / args.channels, channel = transform % args.channels;
    image = tile / args.across / args.down;
    y = tile / args.across % args.down * args.y.step + row, x = tile % args.across * args.x.step + strip % args.step;
    rows = wanted == transform && x < conv.x.out ? min(args.y.step - int(row), conv.y.out - y) : 0;
  }
};

// Sets `acc` to the sum of x * w, or of |x| * |w|, over one segment of each window of a strip.
template <bool MAGNITUDES>
inline void sum_segment(float (&acc)[STRIP_ROWS], const GuardArguments& args, const Strip& strip, int number) {
  const Conv& conv = args.layer.conv;
  const Images images = source(conv);
  const Index segment = (Index)strip.channel * args.segments.number + number;
  const int row = args.starts[2 * segment], left = strip.x - conv.x.before + args.starts[2 * segment + 1];
  const unsigned height = inside(conv.x, left) ? conv.y.size : 0;
  unsigned y = strip.y - conv.y.before + row;
  const float *x = args.src + images.at(strip.image, strip.channel / args.group_out, y, left),
              *w = args.weights + segment * SEGMENT_TAPS;
  const auto term = [](float value) { return MAGNITUDES ? fabsf(value) : value; };
  const auto next_input = [&] {
    const float value = load_if<1>(x, y < height)[0];
    x += images.row, ++y;
    return term(value);
  };
  float window[2 * STRIP_ROWS - 1], weights[STRIP_ROWS];
  EACH(i, STRIP_ROWS) acc[i] = 0;
  EACH(i, STRIP_ROWS - 1) window[i] = next_input();
#pragma unroll 1
  for (int taps = min(args.segments.taps, conv.y.taps - row); taps > 0; taps -= STRIP_ROWS, w += STRIP_ROWS) {
    EACH(r, STRIP_ROWS) window[STRIP_ROWS - 1 + r] = next_input();
    load_run(weights, w);
    // An absent tap is skipped, since a weight of zero would not cancel a NaN.
    EACH(r, STRIP_ROWS)
      if (r < taps) EACH(i, STRIP_ROWS) acc[i] = fmaf(window[r + i], term(weights[r]), acc[i]);
    EACH(i, STRIP_ROWS - 1) window[i] = window[STRIP_ROWS + i];
  }
}

inline void write_strip(const float (&sums)[STRIP_ROWS], const Layer& layer, const Strip& strip) {
  const Images outputs = result(layer.conv);
  const Index first = outputs.at(strip.image, strip.channel, strip.y, strip.x);
  EACH(i, STRIP_ROWS) {
    float sum[1] = {sums[i] + layer.bias[strip.channel]};
    finish<true>(sum, layer, layer.factor, Pixel(first + i * outputs.row, 1), 0, i < strip.rows);
  }
}

// Finishes a strip and returns true if its sums are accurate enough.
inline bool check(const GuardArguments& args, const Strip& strip) {
  const Layer& layer = args.layer;
  const Images outputs = result(layer.conv);
  const float* first = layer.dst + outputs.at(strip.image, strip.channel, strip.y, strip.x);
  float sums[STRIP_ROWS];
  EACH(i, STRIP_ROWS) sums[i] = load_if<1>(first + i * outputs.row, i < strip.rows)[0];
  const int pieces = args.y.pieces * args.x.pieces, count = args.segments.number;
  const Index forward = pieces > 1 ? (Index)(strip.transform / args.group_out) * pieces : strip.transform;
  const Survey of_x = combined(args.surveys + args.inputs_start + forward * args.warps, pieces * args.warps),
               of_y = combined(args.surveys + (Index)strip.transform * args.warps, args.warps);
  const float of_inputs = INPUT_NOISE * args.filters[2 * strip.channel] * of_x.peak,
              noise = MEAN_NOISE * (of_y.total / args.area) + PEAK_NOISE * of_y.peak + of_inputs;
  if (!is_finite(noise)) return strip.rows <= 0;  // The tile held an outlier.
  const bool whole = args.filters[2 * strip.channel + 1] != 0 && of_x.total == 0;
  float enough = MARGIN * noise;
  if (whole) {
    EACH(i, STRIP_ROWS) sums[i] = rintf(sums[i]);
    enough = WORST_NOISE * of_y.peak + of_inputs < 0.5f ? 0 : fmaxf(enough, EXACT_BELOW + noise);
  }

  float acc[STRIP_ROWS], probed[STRIP_ROWS];
  EACH(i, STRIP_ROWS) probed[i] = i < strip.rows && fabsf(sums[i]) < enough ? 0 : INFINITE;
  for (int done = 0;; ++done) {
    float least = INFINITE;
    EACH(i, STRIP_ROWS) least = fminf(least, probed[i]);
    if (least >= enough) break;
    if (done == count || least < enough * PROBE_PACE * done / count) return false;
    sum_segment<true>(acc, args, strip, done);
    EACH(i, STRIP_ROWS) probed[i] += acc[i];
  }
  if (whole || layer.bias[strip.channel] != 0 || has_residual(layer)) write_strip(sums, layer, strip);
  return true;
}

extern "C" __global__ void __launch_bounds__(32 * GUARD_WARPS, 4)
conv_fft_guard(const __grid_constant__ GuardArguments args) {
  __shared__ unsigned failed[GUARD_WARPS];
  __shared__ float parts[GUARD_WARPS][STRIP_ROWS][32];
  const unsigned warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const Strip own(args, warp);
  let_next_kernel_start();
  wait_for_previous_kernel();

  unsigned lanes = unsigned(!check(args, own)) << lane;
  EACH(level, 5) lanes |= __shfl_xor_sync(~0u, lanes, 1 << level);
  if (lane == 0) failed[warp] = lanes;
  __syncthreads();

#pragma unroll 1
  for (int other = 0; other < GUARD_WARPS; ++other) {
    if (!failed[other]) continue;
    const Strip strip(args, other);
    const bool wanted = failed[other] >> lane & 1;
    // Kahan's compensation keeps the largest filters accurate. It would turn Inf into NaN.
    float sums[STRIP_ROWS] = {}, lost[STRIP_ROWS] = {}, acc[STRIP_ROWS];
    for (int number = warp; wanted && number < args.segments.number; number += GUARD_WARPS) {
      sum_segment<false>(acc, args, strip, number);
      EACH(i, STRIP_ROWS) {
        const float addend = acc[i] - lost[i], before = sums[i];
        sums[i] += addend;
        lost[i] = is_finite(sums[i]) ? sums[i] - before - addend : 0;
      }
    }
    EACH(i, STRIP_ROWS) parts[warp][i][lane] = sums[i];
    __syncthreads();
    if (warp == 0 && wanted) {
#pragma unroll 1
      for (int part = 1; part < GUARD_WARPS; ++part) EACH(i, STRIP_ROWS) sums[i] += parts[part][i][lane];
      write_strip(sums, args.layer, strip);
    }
    __syncthreads();
  }
}
