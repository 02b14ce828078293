// Implicit GEMM in registers, float32.
//
// Tiling: a work-item keeps ROWS output pixels by WIDTH output channels in ROWS vectors. Each step
// multiplies one input of each pixel with one row of packed weights. There is no local memory and
// no barrier. Neighbouring items take neighbouring pixels, so they share their weights.
//
// Contract: the host defines ROWS, WIDTH, CHUNK, TILE_RUN and CHANNELS_LAST. `weights` is (groups, panels,
// taps, group_in, WIDTH), `bias` and `slope` are (groups, panels, WIDTH), and `zeros` holds
// group_in zeros, which stand in for padding. `residual` may be null.
#include "conv.clh"

kernel void conv_gemm(global float* dst, long dst_at, global const float* src, long src_at,
                      global const float* residual, long residual_at,
                      global const float* weights, global const float* bias,
                      global const float* slope, global const float* zeros, Conv conv) {
  const long plane = (long)conv.y.size * conv.x.size, out_plane = (long)conv.y.out * conv.x.out;
  const long pixels = conv.batch * out_plane, tiles = (pixels + ROWS - 1) / ROWS;
  const int channels = conv.groups * conv.group_in, channels_out = conv.groups * conv.group_out;
  const int panels = (conv.group_out + WIDTH - 1) / WIDTH;

  // A run of tiles meets every panel before the next run starts, so its input stays in the cache.
  const long run = get_global_id(0) / TILE_RUN, runs = (tiles + TILE_RUN - 1) / TILE_RUN;
  const long first_pixel = (run / panels % runs * TILE_RUN + get_global_id(0) % TILE_RUN) * ROWS;
  const int panel = run % panels, group = run / panels / runs;
  if (first_pixel >= pixels || group >= conv.groups) return;

  long image[ROWS];
  int out_y[ROWS], out_x[ROWS];
  long n = first_pixel / out_plane;
  int y = first_pixel % out_plane / conv.x.out, x = first_pixel % conv.x.out;
  EACH(row, ROWS) {
    image[row] = n, out_y[row] = y, out_x[row] = x;
    if (first_pixel + row + 1 < pixels && ++x == conv.x.out) {  // spare rows repeat the last pixel
      x = 0;
      if (++y == conv.y.out) y = 0, ++n;
    }
  }

  const long constants = ((long)group * panels + panel) * WIDTH;
  const long channel_step = CHANNELS_LAST ? 1 : plane, pixel_step = CHANNELS_LAST ? channels : 1;
  src += src_at + group * conv.group_in * channel_step;
  weights += constants * conv.y.taps * conv.x.taps * conv.group_in;

  // Sums run for about CHUNK products and then join the totals, which keeps their error small.
  Floats totals[ROWS], sums[ROWS];
  EACH(row, ROWS) totals[row] = LOAD(bias + constants), sums[row] = 0.0f;
  int pending = 0;
  for (int r = 0; r < conv.y.taps; ++r) {
    for (int s = 0; s < conv.x.taps; ++s) {
      global const float* inputs[ROWS];
      long steps[ROWS];
      EACH(row, ROWS) {
        const int y = out_y[row] * conv.y.stride - conv.y.before + r * conv.y.dilation;
        const int x = out_x[row] * conv.x.stride - conv.x.before + s * conv.x.dilation;
        const bool inside = (uint)y < (uint)conv.y.size && (uint)x < (uint)conv.x.size;
        const long at = image[row] * plane * channels + ((long)y * conv.x.size + x) * pixel_step;
        inputs[row] = inside ? src + at : zeros;
        steps[row] = inside || CHANNELS_LAST ? channel_step : 0;
      }
      for (int begin = 0; begin < conv.group_in; begin += CHUNK) {
        const int end = min(begin + CHUNK, conv.group_in);
        for (long c = begin; c < end; ++c, weights += WIDTH) {
          const Floats w = *(global const Floats*)weights;
          EACH(row, ROWS) sums[row] += inputs[row][c * steps[row]] * w;
        }
        if ((pending += end - begin) >= CHUNK) {
          EACH(row, ROWS) totals[row] += sums[row], sums[row] = 0.0f;
          pending = 0;
        }
      }
    }
  }

  const int channel = group * conv.group_out + panel * WIDTH;
  const long out_step = CHANNELS_LAST ? 1 : out_plane;
  EACH(row, ROWS) if (first_pixel + row < pixels) {
    const long position = (long)out_y[row] * conv.x.out + out_x[row];
    const long at = image[row] * out_plane * channels_out + channel * out_step +
                    position * (CHANNELS_LAST ? channels_out : 1);
    finish(totals[row] + sums[row], LOAD(slope + constants), conv.activation,
           residual ? residual + residual_at : residual, dst + dst_at, at, out_step,
           conv.group_out - panel * WIDTH);
  }
}
