// This kernel warps: it locates, gathers, converts colour, interpolates, normalises and writes.
//
// Tiling: a work-item computes one slice of the channels of RUN pixels in a row.
//
// Contract: the host defines RUN and the macros in opkernels/_kernels/warp/accelerators.py. Offsets within
// a source image fit in 32 bits. Nothing outside its rows is read. The device is little-endian.
#define WIDTH 1
#include "image/image.clh"

#from opkernels._kernels.warp.problem import COORDINATES, MATRIX_WORDS, Settings

typedef struct __attribute__((packed)) { int word; } Unaligned;

#define VARIABLE(name) name
#define MATRIX(i) matrix[i]
#define GAIN(c) s.gains[c]
#define OFFSET(c) s.offsets[c]
#define FILL(c) (TRANSPARENT ? (float)background[background_at + at + c] : s.fills[c])
#define ADDRESS(plane, down, across, row, start) (planes[plane] + (((row) + down) * pitches[plane] + (start)) + across)
#define FETCH(plane, down, across, row, start) *ADDRESS(plane, down, across, row, start)
#define WORD(plane, down, across, bytes, k, row, start) ((global const Unaligned*)ADDRESS(plane, down, across, row, start))[k].word

kernel void warp(global Result* dst, long dst_at, global const float* coordinates, long coordinates_at,
                 global const float* map_y, long map_y_at, global const Result* background, long background_at,
                 FRAME(Sample, src), Pitches src_pitches, Settings s) {
  long image = get_global_id(0);
  int slice, left, line;
  UNRAVEL(slice, image, SLICES), UNRAVEL(left, image, CEIL_DIV(s.width, RUN)), UNRAVEL(line, image, s.height);
  if (image >= s.images) return;

  const int height = s.source_height, width = s.source_width, skip = slice * CHANNELS;
  const long area = (long)s.height * s.width, n = s.own_source ? image : 0, own = s.own_coordinates ? image : 0;
  global const Sample* planes[3] = {ROW(src, 0, n, 0) + skip, ROW(src, 1, n, 0), ROW(src, 2, n, 0)};
  const int pitches[3] = {src_pitches.of[0].row, src_pitches.of[1].row, src_pitches.of[2].row};
  float matrix[MATRIX_WORDS];
  if (POSITIONS < MAP) EACH(i, MATRIX_WORDS) matrix[i] = coordinates[coordinates_at + own * MATRIX_WORDS + i];

  ROLLED for (int column = left * RUN; column < min(left * RUN + RUN, s.width); ++column) {
    const long pixel = (long)line * s.width + column, mapped = own * area + pixel;
    const long at = image * area * (SLICES * CHANNELS) + (CHANNELS_FIRST ? pixel : pixel * (SLICES * CHANNELS) + skip);
    float y = line, x = column, colour[CHANNELS];
    if (POSITIONS == MAP) x = coordinates[coordinates_at + 2 * mapped], y = coordinates[coordinates_at + 2 * mapped + 1];
    if (POSITIONS == TWO_MAPS) x = coordinates[coordinates_at + mapped], y = map_y[map_y_at + mapped];
    int test;
    { IS_INSIDE }
    if (test) {
      INSIDE
    } else {
      { IS_NEAR }
      if (test) { ANYWHERE } else { FILLED }
    }
    EACH(c, CHANNELS) put_one(dst + dst_at + at + (CHANNELS_FIRST ? c * area : c), colour[c]);
  }
}
