// This kernel gives a demosaiced image's outermost pixels their neighbours' colours.
//
// Tiling: a work-item copies one pixel of the border.
//
// Contract: the host defines PLANES, STEP (a pixel's samples in each plane) and the macros of
// sample_defines() for the image. The image is at least 3×3.
#define WIDTH 1
#include "image/image.clh"

#from opkernels.cvt_color.param import Sizes

kernel void repeat_border(FRAME(Sample, dst), Pitches dst_pitches, Sizes sizes) {
  const long height = sizes.height, width = sizes.width, pair = get_global_id(0) / 2, far = get_global_id(0) % 2;
  const long image = pair / (height + width), i = pair % (height + width);
  if (image >= sizes.images) return;
  const long y = i < height ? i : far * (height - 1), x = i < height ? far * (width - 1) : i - height;
  const long inner_y = clamp(y, 1L, height - 2), inner_x = clamp(x, 1L, width - 2);
#define COPY(plane) EACH(c, STEP) ROW(dst, plane, image, y)[x * STEP + c] = ROW(dst, plane, image, inner_y)[inner_x * STEP + c];
  COPY(0)
  if (PLANES > 1) { COPY(1) COPY(2) }
}
