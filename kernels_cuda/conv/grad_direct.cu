// This kernel sums a weight gradient on the CUDA cores: a depthwise layer's, a bias's, or any other
// that the tensor cores do not take.
//
// Tiling: a thread sums TAPS taps of one row of the window, for OUTS by INS channels, over one split
// of the pixels. It takes a segment of a row at a time, and uses each input for all the taps that
// read it. In NCHW, LANES threads take neighbouring segments and then add up their sums.
//
// Contract: with DEPTHWISE, the INS and the OUTS are the same channels. With ONES, every input is 1.
// If TAPS > 1, the row has no dilation and a stride of X_STRIDE. IN_PACKS means NHWC, with channels
// that fill whole tiles. `sums` is (splits, out, taps, in).
#include "common/border.cuh"
#include "common/elements.cuh"

#from opkernels.conv_grad_weight.direct import Arguments, FLUSHED_SEGMENTS
constexpr int PAIRED_INS = DEPTHWISE ? 1 : INS, REACH = (SEGMENT - 1) * X_STRIDE + TAPS;

template <int N>
inline Pack<Real, N> load(const ELEMENT* first, Index step, int count, bool present) {
  Pack<Real, N> values;
  if constexpr (DOUBLES) {
    EACH(i, N) values.at[i] = present && i < count ? converted<Real>(first[i * step]) : 0;
  } else if constexpr (IN_PACKS) {
    const auto words = load_if<N>(first, present);
    EACH(i, N) values.at[i] = converted<Real>(words[i]);
  } else {
    EACH(i, N) values.at[i] = converted<Real>(load_if<1>(first + i * step, present && i < count)[0]);
  }
  return values;
}

extern "C" __global__ void grad_direct(const __grid_constant__ Arguments args) {
  const auto place = [&](const Axis& axis, int at) {
    return BORDERED ? bordered(at, axis.size, args.border) : (unsigned)at < (unsigned)axis.size ? at : -1;
  };
  const int outs = DEPTHWISE ? args.groups : args.outs, ins = DEPTHWISE ? outs : args.ins;
  Index split = global_index() / LANES;
  int in = DEPTHWISE ? 0 : unravel(split, (ins + INS - 1) / INS) * INS;
  const int out = unravel(split, (outs + OUTS - 1) / OUTS) * OUTS, group = DEPTHWISE ? 0 : unravel(split, args.groups);
  const int s = unravel(split, (args.x.taps + TAPS - 1) / TAPS) * TAPS;
  const int r = unravel(split, args.y.taps), q = unravel(split, args.z.taps), lane = threadIdx.x % LANES;
  if (DEPTHWISE) in = out;
  const Strides &from = args.src_strides, &to = args.gradient_strides;
  const ELEMENT* src = args.src + (group * ins + in) * from.channel;
  const ELEMENT* gradient = args.gradient + (group * outs + out) * to.channel;
  const int src_step = from.pixel, gradient_step = to.pixel;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (split >= args.splits) return;

  const int begin = split * args.split_segments, end = min(begin + args.split_segments, args.segments);
  for (int first = begin; first < end; first += FLUSHED_SEGMENTS * LANES) {
    Real acc[TAPS][OUTS][PAIRED_INS] = {};
#pragma unroll 1
    for (unsigned segment = first + lane; segment < min(first + FLUSHED_SEGMENTS * LANES, end); segment += LANES) {
      const unsigned row = segment / args.across, plane = row / args.down, image = plane / args.deep;
      const int left = segment % args.across * SEGMENT, count = args.x.out - left;
      const int z = place(args.z, plane % args.deep * args.z.stride - args.z.before + q * args.z.dilation);
      const int y = place(args.y, row % args.down * args.y.stride - args.y.before + r * args.y.dilation);
      const int x = left * args.x.stride - args.x.before + s * args.x.dilation;
      const ELEMENT* line = src + image * from.image + ((Index)z * args.y.size + y) * args.x.size * from.pixel;
      const ELEMENT* own = gradient + image * to.image +
                           (((Index)(plane % args.deep) * args.y.out + row % args.down) * args.x.out + left) * to.pixel;
      Pack<Real, OUTS> gradients[SEGMENT];
      Pack<Real, INS> inputs[REACH];
      EACH(i, SEGMENT) gradients[i] = load<OUTS>(own + (Index)i * gradient_step, to.channel, outs - out, i < count);
      EACH(k, ONES ? 0 : REACH) {
        const int at = place(args.x, x + k * (TAPS > 1 ? 1 : args.x.stride));
        inputs[k] = load<INS>(line + (Index)at * src_step, from.channel, ins - in, (z | y | at) >= 0);
      }
      // Pixels past the row's end are skipped, since their zeros might meet an Inf.
      EACH(i, SEGMENT) if (i < count) EACH(t, TAPS) EACH(o, OUTS) EACH(c, PAIRED_INS)
        acc[t][o][c] += gradients[i].at[o] * (ONES ? 1 : inputs[i * X_STRIDE + t].at[DEPTHWISE ? o : c]);
    }

    const int taps = args.z.taps * args.y.taps * args.x.taps;
    Real* sums = args.sums + ((split * args.groups * args.outs + group * outs + out) * taps +
                              (q * args.y.taps + r) * args.x.taps + s) * args.ins + (DEPTHWISE ? 0 : in);
    pin(sums);
    EACH(t, TAPS) EACH(o, OUTS) EACH(c, PAIRED_INS) {
      Real sum = acc[t][o][c];
      for (int step = 1; step < LANES; step *= 2) sum += __shfl_xor_sync(~0u, sum, step);
      if (!lane && s + t < args.x.taps && out + o < outs && in + c < ins) {
        Real& total = sums[((Index)o * taps + t) * args.ins + c];
        total = first == begin ? sum : total + sum;
      }
    }
  }
}
