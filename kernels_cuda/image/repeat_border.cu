// This kernel gives a demosaiced image's outermost pixels their neighbours' colours.
//
// Tiling: a thread copies one pixel of the border.
//
// Contract: the host defines PLANES, STEP (a pixel's samples in each plane) and the macros of
// sample_defines() for the image. The image is at least 3×3.
#include "image/image.cuh"

#from opkernels.cvt_color.cuda.launcher import Arguments

extern "C" __global__ void repeat_border(const __grid_constant__ Arguments args) {
  const int height = args.sizes.height, width = args.sizes.width;
  const Index index = (Index)blockIdx.x * blockDim.x + threadIdx.x, pair = index / 2;
  const int image = pair / ((Index)height + width), i = pair - image * ((Index)height + width), far = index % 2;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (image >= args.sizes.images) return;
  const int y = i < height ? i : far * (height - 1), x = i < height ? far * (width - 1) : i - height;
  EACH(plane, PLANES) {
    const Sample* inner = args.dst.row(plane, image, min(max(y, 1), height - 2)) + (Index)min(max(x, 1), width - 2) * STEP;
    EACH(c, STEP) args.dst.row<Sample>(plane, image, y)[(Index)x * STEP + c] = inner[c];
  }
}
