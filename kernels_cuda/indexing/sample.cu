// This kernel samples NHWC maps at the points of a grid, with TAPS taps along each axis.
//
// Tiling: a thread computes WIDTH channels of one point, and neighbouring threads take neighbouring
// channels.
//
// Contract: WIDTH divides the channels. The kernel reads only pixels of `src`, whatever the
// coordinates, and writes all of `dst`.
#include "common/elements.cuh"

#from opkernels._kernels.indexing.sample import Arguments, PADDINGS, FARTHEST, SHARPNESS

inline float clamped(float x) { return fminf(fmaxf(x, -FARTHEST), FARTHEST); }

// Return the pixel that a tap at `i` reads, or -1 if it reads zero.
inline int padded(const Sizes& s, int i, int size) {
  if (i >= 0 && i < size) return i;
  if (s.padding != REFLECTION) return s.padding == ZEROS ? -1 : i < 0 ? 0 : size - 1;
  const int period = max(2 * (size - int(s.aligned)), 1);
  i = (i % period + period) % period;
  return i < size ? i : period - i - 1 + s.aligned;
}

inline void find_taps(const Sizes& s, float given, int size, int (&pixels)[TAPS], float (&weights)[TAPS]) {
  const float extent = size - s.aligned;
  const float at = extent ? clamped((__fmul_rn(given + 1, extent) - !s.aligned) / 2) : 0;
  const float whole = TAPS == 1 ? rintf(at) : floorf(at), a = SHARPNESS;
  EACH(tap, TAPS) {
    const int offset = tap - (TAPS - 1) / 2;
    const float d = fabsf(at - whole - offset);
    pixels[tap] = padded(s, int(whole) + offset, size);
    if (TAPS < 4) weights[tap] = TAPS == 1 ? 1 : 1 - d;
    else if (offset == 0 || offset == 1) weights[tap] = ((a + 2) * d - (a + 3)) * d * d + 1;
    else weights[tap] = a * (d - 1) * (d - 2) * (d - 2);
  }
}

extern "C" __global__ void sample(const __grid_constant__ Arguments args) {
  const Sizes& s = args.sizes;
  Index point = global_index();
  const Index channel = unravel(point, s.channels / WIDTH) * WIDTH;
  Index image = point;
  unravel(image, s.points_per_image);
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (point >= s.points) return;
  const float x = float(args.grid[2 * point]), y = float(args.grid[2 * point + 1]);
  int columns[TAPS], rows[TAPS];
  float column_weights[TAPS], row_weights[TAPS], total[WIDTH], values[WIDTH];
  find_taps(s, x, s.width, columns, column_weights);
  find_taps(s, y, s.height, rows, row_weights);
  EACH(c, WIDTH) total[c] = x != x ? x : y != y ? y : 0;
  EACH(i, TAPS) EACH(j, TAPS) {
    if (rows[i] < 0 || columns[j] < 0) continue;
    load_run(values, args.src + ((image * s.height + rows[i]) * s.width + columns[j]) * s.channels + channel);
    EACH(c, WIDTH) total[c] += values[c] * (row_weights[i] * column_weights[j]);
  }
  store_run(args.dst + point * s.channels + channel, total);
}
