// The spectra of a convolution's results: for each frequency, a small complex matrix product.
//
// Tiling: an item sums one cell of TILES tiles by OUTS output channels, over a group's terms. It
// takes RUN cells of a band, and its neighbours the others.
//
// Contract: the host defines those. The spectra of `inputs` are (tiles, groups, terms), those of
// `filters` (groups, outs, terms), and those of `outputs` (tiles, groups, outs).
#include "conv/spectra.clh"

#define CHUNK 128  // terms in a running sum

#from opkernels.conv_fft.opencl.launcher import Sizes

kernel void conv_fft_product(global Cell* outputs, long outputs_at, global const Cell* inputs,
                             long inputs_at, global const Cell* filters, Sizes sizes) {
  uint band = get_global_id(0), first, out, tile, group;
  TAKE(first, band, BAND / RUN), TAKE(out, band, PARTS(sizes.outs, OUTS));
  TAKE(tile, band, PARTS(sizes.tiles, TILES)), TAKE(group, band, sizes.groups);
  if (band >= sizes.bands) return;
  out *= OUTS, tile *= TILES;
  outputs += outputs_at / (2 * WIDTH), inputs += inputs_at / (2 * WIDTH);
  const long all_tiles = (long)sizes.tiles * sizes.groups,
             all_outs = (long)sizes.groups * sizes.outs;

  ROLLED for (int turn = 0; turn < RUN; ++turn) {
    const uint cell = band * BAND + first * RUN + turn;
    global const Cell *xs[TILES], *ws[OUTS];
    EACH(i, TILES) {
      const long own = (long)min(tile + i, sizes.tiles - 1) * sizes.groups + group;
      xs[i] = inputs + spectral(cell, own * sizes.terms, all_tiles * sizes.terms);
    }
    EACH(j, OUTS) {
      const long own = (long)group * sizes.outs + min(out + j, sizes.outs - 1);
      ws[j] = filters + spectral(cell, own * sizes.terms, all_outs * sizes.terms);
    }

    Cell totals[TILES][OUTS], sums[TILES][OUTS];
    EACH(i, TILES)
      EACH(j, OUTS) totals[i][j].re = totals[i][j].im = 0.0f;
    for (uint begin = 0; begin < sizes.terms; begin += CHUNK) {
      EACH(i, TILES)
        EACH(j, OUTS) sums[i][j].re = sums[i][j].im = 0.0f;
      const long end = min(begin + CHUNK, sizes.terms);
      _Pragma("unroll 2") for (long term = begin; term < end; ++term) {
        EACH(j, OUTS)
          EACH(i, TILES) {
            const Cell x = xs[i][term * BAND], w = ws[j][term * BAND];
            sums[i][j].re += x.re * w.re, sums[i][j].im += x.re * w.im;
            sums[i][j].re -= x.im * w.im, sums[i][j].im += x.im * w.re;
          }
      }
      EACH(i, TILES)
        EACH(j, OUTS) totals[i][j].re += sums[i][j].re, totals[i][j].im += sums[i][j].im;
    }
    EACH(i, TILES)
      EACH(j, OUTS)
        if (tile + i < sizes.tiles && out + j < sizes.outs)
          outputs[spectral(cell, ((long)(tile + i) * sizes.groups + group) * sizes.outs + out + j,
                           all_tiles * sizes.outs)] = totals[i][j];
  }
}
