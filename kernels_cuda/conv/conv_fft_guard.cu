// This kernel applies the guard of opkernels/conv_fft/guard.py to the result of an FFT filter.
//
// Tiling: a thread takes a strip of STRIP_ROWS outputs in one column, and a block takes adjacent
// strips of one FFT tile. Down a segment, the strip's windows slide through registers, so that one
// load serves every row.
//
// Contract: `dst` holds the sums without their bias, and `surveys` is as conv_fft.cu left it. Each
// group has one input channel, and there is no activation.
#include "common/elements.cuh"
#include "conv/conv.cuh"

#from opkernels.conv_fft.guard import MEAN_NOISE, PEAK_NOISE, INPUT_NOISE, WORST_NOISE, MARGIN
#from opkernels.conv_fft.guard import EXACT_BELOW, PROBE_PACE, STRIP_ROWS
#from opkernels.conv_fft.cuda.launcher import GUARD_THREADS, Survey, GuardArguments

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

// Sets `acc` to the sum of x * w, or of |x| * |w|, over one segment of each window of a strip.
// `corner` is the source's pixel (top, left), where the first window starts.
template <bool MAGNITUDES>
inline void sum_segment(float (&acc)[STRIP_ROWS], const GuardArguments& args, const float* corner,
                        int top, int left, int channel, int number) {
  const Conv& conv = args.layer.conv;
  const Images images = source(conv);
  const int* start = args.starts + 2 * ((Index)channel * args.segments.number + number);
  const int row = start[0], column = start[1], taps = min(args.segments.taps, conv.y.taps - row);
  const float* w = static_cast<const float*>(args.layer.weights) +
                   ((Index)channel * conv.y.taps + row) * conv.x.taps + column;
  const float* x = corner + images.at(0, 0, row, column);
  const unsigned height = inside(conv.x, left + column) ? conv.y.size : 0;
  unsigned y = top + row;
  const auto term = [](float value) { return MAGNITUDES ? fabsf(value) : value; };
  const auto next_input = [&](bool wanted) {
    const float value = load_if<1>(x, wanted && y < height)[0];
    x += images.row, ++y;
    return term(value);
  };
  float window[2 * STRIP_ROWS - 1];
  EACH(i, STRIP_ROWS) acc[i] = 0;
  EACH(i, STRIP_ROWS - 1) window[i] = next_input(true);
#pragma unroll 1
  for (int left_over = taps; left_over > 0; left_over -= STRIP_ROWS) {
    float weights[STRIP_ROWS];
    EACH(r, STRIP_ROWS) {
      window[STRIP_ROWS - 1 + r] = next_input(r < left_over);
      weights[r] = term(load_if<1>(w, r < left_over)[0]), w += conv.x.taps;
    }
    // An absent tap is skipped, since a weight of zero would not cancel a NaN.
    EACH(r, STRIP_ROWS)
      if (r < left_over) EACH(i, STRIP_ROWS) acc[i] = fmaf(window[r + i], weights[r], acc[i]);
    EACH(i, STRIP_ROWS - 1) window[i] = window[STRIP_ROWS + i];
  }
}

extern "C" __global__ void __launch_bounds__(GUARD_THREADS)
conv_fft_guard(const __grid_constant__ GuardArguments args) {
  const Layer& layer = args.layer;
  const Conv& conv = layer.conv;
  const unsigned transform = blockIdx.x / args.blocks, channels = conv.groups * conv.group_out,
                 strip = blockIdx.x % args.blocks * GUARD_THREADS + threadIdx.x,
                 tile = transform / channels, channel = transform % channels;
  const int image = tile / args.x.tiles / args.y.tiles, group = channel / conv.group_out,
            row = strip / args.x.step * STRIP_ROWS;
  const int y = tile / args.x.tiles % args.y.tiles * args.y.step + row,
            x = tile % args.x.tiles * args.x.step + strip % args.x.step;
  const int rows = x < conv.x.out ? min(args.y.step - row, conv.y.out - y) : 0;
  const float norm = args.filters[2 * channel], bias = layer.bias[channel];
  const Images outputs = result(conv);
  const Index first = outputs.at(image, channel, y, x);
  let_next_kernel_start();
  wait_for_previous_kernel();

  float sums[STRIP_ROWS];
  EACH(i, STRIP_ROWS) sums[i] = load_if<1>(layer.dst + first + i * outputs.row, i < rows)[0];
  const int pieces = args.y.pieces * args.x.pieces;
  const Index forward = pieces > 1 ? ((Index)tile * conv.groups + group) * pieces : transform;
  const Survey of_x = combined(args.surveys + args.inputs_start + forward * args.warps, pieces * args.warps),
               of_y = combined(args.surveys + (Index)transform * args.warps, args.warps);
  const float of_inputs = INPUT_NOISE * norm * of_x.peak,
              noise = MEAN_NOISE * (of_y.total / args.area) + PEAK_NOISE * of_y.peak + of_inputs;
  const bool whole = args.filters[2 * channel + 1] != 0 && of_x.total == 0;
  float enough = MARGIN * noise;
  if (whole) {
    EACH(i, STRIP_ROWS) sums[i] = rintf(sums[i]);
    enough = WORST_NOISE * of_y.peak + of_inputs < 0.5f ? 0 : fmaxf(enough, EXACT_BELOW + noise);
  }

  const int top = y - conv.y.before, left = x - conv.x.before, count = args.segments.number;
  const float* corner = args.src + source(conv).at(image, group, top, left);
  float acc[STRIP_ROWS], probed[STRIP_ROWS] = {};
  // A tile that is not finite held an outlier, and so none of its sums can be kept.
  bool recompute = rows > 0 && !is_finite(noise);
  for (int done = 0; !recompute; ++done) {
    float least = INFINITE;
    EACH(i, STRIP_ROWS)
      if (i < rows && fabsf(sums[i]) < enough) least = fminf(least, probed[i]);
    if (least >= enough) break;
    recompute = done == count || least < enough * PROBE_PACE * done / count;
    if (recompute) break;
    sum_segment<true>(acc, args, corner, top, left, channel, done);
    EACH(i, STRIP_ROWS) probed[i] += acc[i];
  }
  if (recompute) {
    // Kahan's compensation keeps the largest filters accurate. It would turn Inf into NaN.
    float lost[STRIP_ROWS] = {};
    EACH(i, STRIP_ROWS) sums[i] = 0;
    for (int number = 0; number < count; ++number) {
      sum_segment<false>(acc, args, corner, top, left, channel, number);
      EACH(i, STRIP_ROWS) {
        const float addend = acc[i] - lost[i], before = sums[i];
        sums[i] += addend;
        lost[i] = is_finite(sums[i]) ? sums[i] - before - addend : 0;
      }
    }
  }
  if (!recompute && !whole && bias == 0 && !has_residual(layer)) return;
  EACH(i, STRIP_ROWS) {
    float sum[1] = {sums[i] + bias};
    finish<true>(sum, layer, layer.factor + channel, Pixel(first + i * outputs.row, 1), 0, i < rows);
  }
}
