// This kernel sums the gradient of a layer's weights, or of its bias.
//
// Tiling: a work-item sums TAPS taps of one row of the window, for OUTS by INS channels, over one
// split of the pixels. It takes a segment of a row at a time, and uses each input for all the taps
// that read it.
//
// Contract: with DEPTHWISE, the INS and the OUTS are the same channels. With ONES, every input is 1.
// If TAPS > 1, the row has no dilation and a stride of X_STRIDE. `sums` is (splits, out, taps, in).
#include "common/real.clh"
#include "common/border.clh"

#from opkernels.conv_grad_weight.direct import Arguments, FLUSHED_SEGMENTS
#define PAIRED_INS (DEPTHWISE ? 1 : INS)
#define REACH ((SEGMENT - 1) * X_STRIDE + TAPS)
#define PLACE(axis, at) bordered(at, args->axis.size, BORDERED ? args->border : ZEROS)

kernel void grad_direct(global Real* sums, long sums_at, global const STORAGE(ELEMENT)* src, long src_at,
                        global const STORAGE(ELEMENT)* gradient, long gradient_at, constant Arguments* args) {
  const int outs = DEPTHWISE ? args->groups : args->outs, ins = DEPTHWISE ? outs : args->ins;
  long split = get_global_id(0);
  int in = DEPTHWISE ? 0 : unravel(&split, CEIL_DIV(ins, INS)) * INS;
  const int out = unravel(&split, CEIL_DIV(outs, OUTS)) * OUTS, group = DEPTHWISE ? 0 : unravel(&split, args->groups);
  const int s = unravel(&split, CEIL_DIV(args->x.taps, TAPS)) * TAPS;
  const int r = unravel(&split, args->y.taps), q = unravel(&split, args->z.taps);
  if (split >= args->splits) return;
  if (DEPTHWISE) in = out;
  const Strides from = args->src_strides, to = args->gradient_strides;
  const int taps = args->z.taps * args->y.taps * args->x.taps;
  src += src_at + (group * ins + in) * from.channel, gradient += gradient_at + (group * outs + out) * to.channel;
  sums += sums_at + ((split * args->groups * args->outs + group * outs + out) * taps +
                     (q * args->y.taps + r) * args->x.taps + s) * args->ins + (DEPTHWISE ? 0 : in);

  const int begin = split * args->split_segments, end = min(begin + args->split_segments, args->segments);
  for (int first = begin; first < end; first += FLUSHED_SEGMENTS) {
    Real acc[TAPS][OUTS][PAIRED_INS] = {{{0}}};
    for (int segment = first; segment < min(first + FLUSHED_SEGMENTS, end); ++segment) {
      uint image = segment, left, row, plane;
      UNRAVEL(left, image, args->across.value), UNRAVEL(row, image, args->y.out), UNRAVEL(plane, image, args->z.out);
      const int count = args->x.out - (left *= SEGMENT), x = left * args->x.stride - args->x.before + s * args->x.dilation;
      const int z = PLACE(z, plane * args->z.stride - args->z.before + q * args->z.dilation);
      const int y = PLACE(y, row * args->y.stride - args->y.before + r * args->y.dilation);
      const long line = image * from.image + ((long)z * args->y.size + y) * args->x.size * from.pixel;
      const long own = image * to.image + (((long)plane * args->y.out + row) * args->x.out + left) * to.pixel;
      Real inputs[REACH][INS];
      EACH(k, REACH) {
        const int at = PLACE(x, x + k * (TAPS > 1 ? 1 : args->x.stride));
        const bool present = !ONES && (z | y | at) >= 0;
        EACH(c, INS)
          inputs[k][c] = present ? WIDEN_ONE(ELEMENT, src[line + at * from.pixel + min(c, ins - in - 1) * from.channel]) : ONES;
      }
      EACH(i, SEGMENT) if (i < count) EACH(o, OUTS) {
        const Real factor = WIDEN_ONE(ELEMENT, gradient[own + i * to.pixel + min(o, outs - out - 1) * to.channel]);
        EACH(t, TAPS) EACH(c, PAIRED_INS) acc[t][o][c] += factor * inputs[i * X_STRIDE + t][DEPTHWISE ? o : c];
      }
    }
    EACH(t, TAPS) EACH(o, OUTS) EACH(c, PAIRED_INS) if (s + t < args->x.taps && out + o < outs && in + c < ins) {
      global Real* total = sums + ((long)o * taps + t) * args->ins + c;
      *total = first == begin ? acc[t][o][c] : *total + acc[t][o][c];
    }
  }
}
