// This kernel computes any convolution of float64, as an implicit GEMM with no local memory.
//
// Tiling: a work-item computes one pixel for a vector of WIDTH output channels of one group. Its
// neighbours take the next pixels.
//
// Contract: `weights` is (groups, panels, taps, group_in, WIDTH), and `bias` and `factor` have each
// group padded to whole panels.
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#include "common/math.clh"
#include "conv/geometry.clh"

#from opkernels._kernels.conv.structs import CHUNK

kernel void conv_gemm_float64(global double* dst, long dst_at, global const double* src, long src_at,
                              global const double* residual, long residual_at, global const Real* weights,
                              global const Real* bias, global const Real* factor, global const uchar* table, Conv conv) {
  const Strides source = source_of(conv), result = result_of(conv);
  const long panels = CEIL_DIV(conv.group_out, WIDTH);
  long group = get_global_id(0), x, y, image, panel;
  UNRAVEL(x, group, conv.x.out), UNRAVEL(y, group, conv.y.out), UNRAVEL(image, group, conv.batch);
  UNRAVEL(panel, group, panels);
  if (group >= conv.groups) return;

  const int front = front_of(conv.z, image), top = y * conv.y.stride - conv.y.before,
            left = x * conv.x.stride - conv.x.before;
  src += src_at + offset_of(source, image, group * conv.group_in, top, left);
  weights += (group * panels + panel) * planes_of_taps(conv) * conv.y.taps * conv.x.taps * conv.group_in;
  Real total = bias[group * panels + panel], acc = 0.0;
  uint pending = 0;
  for (int q = 0, dz = 0; q < planes_of_taps(conv); ++q, dz += conv.z.dilation)
    for (int r = 0, dy = 0; r < conv.y.taps; ++r, dy += conv.y.dilation)
      for (int s = 0, dx = 0; s < conv.x.taps; ++s, dx += conv.x.dilation, weights += conv.group_in) {
        if (!has_input(conv, front + dz, top + dy, left + dx)) continue;
        const long at = distance_of(source, 0, dz, dy, dx) + moved(conv, source, front + dz, top + dy, left + dx);
        for (int c = 0; c < conv.group_in; ++c) {
          acc += src[at + c * source.channel] * weights[c];
          if (++pending % CHUNK == 0) total += acc, acc = 0.0;
        }
      }
  total += acc;

  const long at = offset_of(result, image, group * conv.group_out + panel * WIDTH, y, x);
  const int count = conv.group_out - panel * WIDTH;
  double lanes[WIDTH];
  EACH(i, WIDTH) lanes[i] = residual && i < count ? residual[residual_at + at + i * result.channel] : -0.0;
  const Real added = LOAD(lanes), slope = factor[group * panels + panel];
  total = apply_activation(conv.activation, RESIDUAL_LAST ? total : total + added, slope);
  STORE(RESIDUAL_LAST ? total + added : total, lanes);
  EACH(i, WIDTH) if (i < count) dst[dst_at + at + i * result.channel] = lanes[i];
}
