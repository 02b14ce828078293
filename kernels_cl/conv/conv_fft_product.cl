// This kernel computes a convolution's output spectra, as a small complex GEMM for each frequency.
//
// Tiling: a work-item accumulates one cell for TILES tiles by OUTS output channels, over a group's
// terms (see conv_fft.cl). It does so for RUN cells of a band, and its neighbours take the others.
//
// Contract: the host defines TILES, OUTS and RUN. The spectra are ordered (tiles, groups, terms) in
// `inputs`, (groups, outs, terms) in `filters`, and (tiles, groups, outs) in `outputs`.
#include "conv/spectra.clh"

#define CHUNK 128  // An accumulator takes this many terms, and is then added to its total.

#from opkernels.conv_fft.opencl.launcher import Sizes

kernel void conv_fft_product(global Cell* outputs, long outputs_at, global const Cell* inputs,
                             long inputs_at, global const Cell* filters, Sizes sizes) {
  uint band = get_global_id(0), first, out, tile, group;
  UNRAVEL(first, band, BAND / RUN), UNRAVEL(out, band, CEIL_DIV(sizes.outs, OUTS));
  UNRAVEL(tile, band, CEIL_DIV(sizes.tiles, TILES)), UNRAVEL(group, band, sizes.groups);
  if (band >= sizes.bands) return;
  out *= OUTS, tile *= TILES;
  outputs += outputs_at / (2 * WIDTH), inputs += inputs_at / (2 * WIDTH);
  const long all_tiles = (long)sizes.tiles * sizes.groups,
             all_outs = (long)sizes.groups * sizes.outs;

  ROLLED for (int step = 0; step < RUN; ++step) {
    const uint cell = band * BAND + first * RUN + step;
    global const Cell *xs[TILES], *ws[OUTS];
    EACH(i, TILES) {
      const long row = (long)min(tile + i, sizes.tiles - 1) * sizes.groups + group;
      xs[i] = inputs + cell_index(cell, row * sizes.terms, all_tiles * sizes.terms);
    }
    EACH(j, OUTS) {
      const long row = (long)group * sizes.outs + min(out + j, sizes.outs - 1);
      ws[j] = filters + cell_index(cell, row * sizes.terms, all_outs * sizes.terms);
    }

    Cell totals[TILES][OUTS], acc[TILES][OUTS];
    EACH(i, TILES)
      EACH(j, OUTS) totals[i][j].re = totals[i][j].im = 0.0f;
    for (uint begin = 0; begin < sizes.terms; begin += CHUNK) {
      EACH(i, TILES)
        EACH(j, OUTS) acc[i][j].re = acc[i][j].im = 0.0f;
      const long end = min(begin + CHUNK, sizes.terms);
      _Pragma("unroll 2") for (long term = begin; term < end; ++term) {
        EACH(j, OUTS)
          EACH(i, TILES) {
            const Cell x = xs[i][term * BAND], w = ws[j][term * BAND];
            acc[i][j].re += x.re * w.re, acc[i][j].im += x.re * w.im;
            acc[i][j].re -= x.im * w.im, acc[i][j].im += x.im * w.re;
          }
      }
      EACH(i, TILES)
        EACH(j, OUTS) totals[i][j].re += acc[i][j].re, totals[i][j].im += acc[i][j].im;
    }
    EACH(i, TILES)
      EACH(j, OUTS)
        if (tile + i < sizes.tiles && out + j < sizes.outs)
          outputs[cell_index(cell, ((long)(tile + i) * sizes.groups + group) * sizes.outs + out + j,
                             all_tiles * sizes.outs)] = totals[i][j];
  }
}
