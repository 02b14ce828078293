// This kernel runs each stage of a filter by FFT, as opkernels/_kernels/filter/gpu/fft.py lists them.
//
// Tiling: a launch takes a batch of tiles, and a work-item takes HELD complex points of one. A sweep
// runs up to four levels of the tree on them, in registers.
//
// Contract: `tiles` holds the weights' tile, then the batch's, and then two ints for each of those.
// They survey its inputs: the high word of the greatest size, and whether any has a fraction.
#include "filter/filter.clh"

#from opkernels._kernels.filter.gpu.structs import STAGES, Spectra as Arguments
#from opkernels._kernels.filter.gpu.fft import SWEEP_LEVELS as LEVELS

#define HELD (1 << LEVELS)

// Runs the levels from `skipped` on below `node`, or undoes them.
INLINE void transform(Real x[HELD], Real y[HELD], global const Real* twiddles, uint node, int skipped, bool inverse) {
  EACH(step, LEVELS) {
    const int level = inverse ? LEVELS - 1 - step : step, apart = HELD / 2 >> level;
    if (level >= skipped) EACH(i, HELD / 2) {
      const int a = i / apart * 2 * apart + i % apart, b = a + apart;
      const Real c = twiddles[2 * ((node << level) + i / apart)], s = twiddles[2 * ((node << level) + i / apart) + 1];
      if (inverse) {
        const Real re = x[a] - x[b], im = y[a] - y[b];
        x[a] += x[b], y[a] += y[b], x[b] = re * c + im * s, y[b] = im * c - re * s;
      } else {
        const Real re = x[b] * c - y[b] * s, im = y[b] * c + x[b] * s;
        x[b] = x[a] - re, y[b] = y[a] - im, x[a] += re, y[a] += im;
      }
    }
  }
}

INLINE void sweep(constant Arguments* args, global Real* tile, global const Real* spectrum,
                  global const Real* twiddles, uint item) {
  const uint points = 1u << args->levels - 1, part = points >> args->level + LEVELS;
  const uint node = (1u << args->level) + item / part, first = item / part * part * HELD + item % part;
  Real x[HELD], y[HELD];
  EACH(i, HELD) x[i] = tile[first + i * part], y[i] = tile[points + first + i * part];
  if (args->stage <= MULTIPLY) transform(x, y, twiddles, node, args->skipped, false);
  if (args->stage == MULTIPLY) EACH(i, HELD) {
    const Real u = spectrum[first + i], v = spectrum[points + first + i], re = x[i] * u - y[i] * v;
    y[i] = x[i] * v + y[i] * u, x[i] = re;
  }
  if (args->stage >= MULTIPLY) transform(x, y, twiddles, node, args->skipped, true);
  EACH(i, HELD) tile[first + i * part] = x[i], tile[points + first + i * part] = y[i];
}

// Copies numbers between the arrays and a tile. A work-item copies just those that it holds in the
// first sweep, so it needs no barrier.
INLINE void copy(constant Arguments* args, global Dst* dst, global const Src* src, global const Real* weights,
                 global Real* tile, global int* survey, uint number, uint item) {
  constant Arrays* a = &args->arrays;
  const uint items = (1u << args->levels) / (2 * HELD);
  long outer = args->first + number;
  const long channel = unravel(&outer, a->inner);
  const int wide = args->width - a->x.taps + 1, high = args->height - a->y.taps + 1, deep = args->depth - a->z.taps + 1;
  const int left = unravel(&outer, CEIL_DIV(a->x.out, wide)) * wide, top = unravel(&outer, CEIL_DIV(a->y.out, high)) * high,
            front = unravel(&outer, CEIL_DIV(a->z.out, deep)) * deep;
  Real least = 0;
  bool rounds = ROUNDING != TO_FLOAT && ROUNDING != NEAREST;
#if GUARDED
  int peak = 0, fraction = 0;
  if (args->stage == SCATTER) {
    const double noise = as_double((long)survey[0] << 32 | 0xFFFFFFFF) * NUMBER(args->noise);
    const bool whole = args->whole_weights && !survey[1];
    rounds = whole && noise < 0.25;
    least = rounds || !survey[0] ? 0 : whole || noise != noise ? INFINITY : noise * NUMBER(args->margin);
  }
#endif
  for (uint i = item; i < 2 * HELD * items; i += items) {
    const int x = i % args->width, y = i / args->width % args->height, z = i / args->width / args->height;
    if (args->stage == WEIGHTS) {
      const bool is_tap = z < a->z.taps && y < a->y.taps && x < a->x.taps;
      tile[i] = is_tap ? weights[(z * a->y.taps + y) * a->x.taps + x] : 0;
    } else if (args->stage == GATHER) {
      const long row = find_row(a, outer, front + z - a->z.before, top + y - a->y.before);
      const Real value = tile[i] = z < args->depth ? input(a, src, row, left + x - a->x.before, channel) : 0;
#if GUARDED
      peak = max(peak, (int)(as_long(fabs(value)) >> 32) | (value != 0)), fraction |= value != rint(value);
#endif
    } else {
      const int plane = front + z - a->z.taps + 1, row = top + y - a->y.taps + 1, column = left + x - a->x.taps + 1;
      if (plane < front || row < top || column < left || z >= args->depth) continue;
      if (plane >= a->z.out || row >= a->y.out || column >= a->x.out) continue;
      const Real sum = rounds ? rint(tile[i]) : tile[i];
      dst[find_result(a, outer, plane, row) + column * a->inner + channel] =
          finished(a, fabs(sum) < least ? INFINITY : sum, 1);
    }
  }
#if GUARDED
  if (args->stage == GATHER) atomic_max(survey, peak), atomic_max(survey + 1, fraction);
#endif
}

kernel void filter_fft(ARRAYS, global Real* tiles, long tiles_at, global const Real* weights,
                       global const Real* twiddles, constant Arguments* args) {
  const uint items = (1u << args->levels) / (2 * HELD), item = get_global_id(0) % items, number = get_global_id(0) / items;
  if (number >= args->tile_count) return;
  tiles += tiles_at;
  global Real* tile = tiles + ((long)(args->slot + number) << args->levels);
  global int* survey = (global int*)(tiles + ((long)(1 + args->batch) << args->levels)) + 2 * number;
  if (args->stage == CLEAR) {
    if (item < 2) survey[item] = 0;
    return;
  }
  if (args->stage <= GATHER) copy(args, dst + dst_at, src + src_at, weights, tile, survey, number, item);
  sweep(args, tile, tiles, twiddles, item);
  if (args->stage == SCATTER) copy(args, dst + dst_at, src + src_at, weights, tile, survey, number, item);
}
