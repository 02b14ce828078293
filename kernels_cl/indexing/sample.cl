// This kernel samples NHWC maps at the points of a grid, with TAPS taps along each axis.
//
// Tiling: a work-item computes `block` channels of one point, in vectors of WIDTH.
//
// Contract: the kernel reads only pixels of `src`, whatever the coordinates, and writes all of `dst`.
#include "indexing/indexing.clh"

#from opkernels._kernels.indexing.sample import Arguments, PADDINGS, FARTHEST, SHARPNESS

INLINE float clamped(float x) { return fmin(fmax(x, (float)-FARTHEST), (float)FARTHEST); }

// Return the pixel that a tap at `i` reads, or -1 if it reads zero.
INLINE int padded(constant Sizes* s, int i, int size) {
  if (i >= 0 && i < size) return i;
  if (s->padding != REFLECTION) return s->padding == ZEROS ? -1 : i < 0 ? 0 : size - 1;
  const int period = max(2 * (size - (int)s->aligned), 1);
  i = (i % period + period) % period;
  return i < size ? i : period - i - 1 + s->aligned;
}

INLINE void find_taps(constant Sizes* s, float given, int size, int* pixels, float* weights) {
  const float extent = size - s->aligned, scaled = (given + 1) * extent;
  const float at = extent != 0 ? clamped((scaled - !s->aligned) / 2) : 0;
  const float whole = TAPS == 1 ? rint(at) : floor(at), a = SHARPNESS;
  EACH(tap, TAPS) {
    const int offset = tap - (TAPS - 1) / 2;
    const float d = fabs(at - whole - offset);
    pixels[tap] = padded(s, (int)whole + offset, size);
    if (TAPS < 4) weights[tap] = TAPS == 1 ? 1 : 1 - d;
    else if (offset == 0 || offset == 1) weights[tap] = ((a + 2) * d - (a + 3)) * d * d + 1;
    else weights[tap] = a * (d - 1) * (d - 2) * (d - 2);
  }
}

kernel void sample(RESULT(dst), INPUT(src), ARRAY(const STORAGE(GRID), grid), constant Arguments* args) {
  constant Sizes* s = &args->sizes;
  long point = get_global_id(0);
  const long first = unravel(&point, CEIL_DIV(s->channels, s->block)) * s->block;
  if (point >= s->points) return;
  long image = point;
  unravel(&image, s->points_per_image);
  const float x = WIDEN_ONE(GRID, grid[grid_at + 2 * point]), y = WIDEN_ONE(GRID, grid[grid_at + 2 * point + 1]);
  int columns[TAPS], rows[TAPS];
  float column_weights[TAPS], row_weights[TAPS];
  find_taps(s, x, s->width, columns, column_weights);
  find_taps(s, y, s->height, rows, row_weights);
  for (long c = first; c < min(first + s->block, s->channels); c += WIDTH) {
    Floats total = x != x || y != y ? NAN : 0.0f;
    EACH(i, TAPS) EACH(j, TAPS) {
      if (rows[i] < 0 || columns[j] < 0) continue;
      const long at = ((image * s->height + rows[i]) * s->width + columns[j]) * s->channels + c;
      total += load_run(src, src_at + at, 1, s->channels - c) * (row_weights[i] * column_weights[j]);
    }
    store_run(total, dst, dst_at + point * s->channels + c, s->channels - c);
  }
}
