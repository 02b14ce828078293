// This kernel resamples in one pass: it reads, converts colour, filters, normalises and writes.
//
// Tiling: a thread computes OUTPUTS channels of one result pixel, and computes the filter weights on
// the fly. A block is ROWS rows of COLUMNS threads.
//
// Contract: the host defines ROWS, COLUMNS and the macros in opkernels/_kernels/resample/accelerators.py.
// opkernels/_kernels/resample/view.py describes views. If `views` is not null, each result has its
// own pair of views and reads source image 0.
#include "image/image.cuh"

#from opkernels._kernels.resample.view import METHODS, FRACTION, DROPPED_BITS, View
constexpr Index ONE = 1ll << FRACTION;

#from opkernels._kernels.resample.cuda import Arguments

// An output reads the pixels from `low` to `high` along one axis. Their weights are not normalised.
struct Taps {
  int low, high, whole;
  float fraction, reach;
  bool filled;

  Taps(const View& view, int i) : filled(i < view.begin || i >= view.end) {
    Index centre = view.origin + (filled ? 0 : i - int(view.begin)) * view.step;
    if (METHOD == NEAREST) {
      low = high = (centre + ONE / 2) >> FRACTION;
    } else {
      centre = (centre + (1 << DROPPED_BITS - 1)) >> DROPPED_BITS << DROPPED_BITS;
      low = ((centre - view.radius) >> FRACTION) + 1, high = (centre + view.radius - 1) >> FRACTION;
    }
    low = min(max(low, int(view.first)), int(view.last));
    high = min(max(high, int(view.first)), int(view.last));
    whole = centre >> FRACTION;
    fraction = int((centre & ONE - 1) >> DROPPED_BITS) * (1.0f / (ONE >> DROPPED_BITS));
    reach = view.radius * (1.0f / ONE);
  }

  float filter(int j) const {
    const float distance = fabsf(j - whole - fraction), x = distance * (2 / reach);
    if (METHOD == LINEAR) return (reach - distance) * (1 / reach);
    if (METHOD == AREA) return fminf(reach - distance, fminf(2 * reach - 1, 1));
    if (x >= 2) return 0;
    return (x - 1) * (x < 1 ? ((SHARPNESS + 2) * x - 1) * x - 1 : SHARPNESS * (x - 2) * (x - 2));
  }

  // With REPLICATES, an edge pixel also gets the weights of the two taps that may lie past the edge.
  float weight(int j) const {
    if (METHOD == NEAREST || low == high) return 1;
    const int outward = !REPLICATES ? 0 : j == low ? -1 : j == high;
    return outward ? filter(j) + filter(j + outward) + filter(j + 2 * outward) : filter(j);
  }
};

#define VARIABLE(name) name
#define FETCH(plane, offset, y, start) frame.row(plane, image, y)[(Index)(start) * slices + (skip + offset)]

// A plain resize reads one of a pixel's `slices`, which starts at sample `skip`.
inline void read_pixel(const DeviceFrame& frame, int image, int y, int x, int height, int width, int slices, int skip,
                       Number (&colour)[OUTPUTS]) {
  PIXEL
}

extern "C" __global__ void __launch_bounds__(ROWS * COLUMNS)
resample(const __grid_constant__ Arguments args) {
  const Settings& s = args.settings;
  const unsigned slices = (s.depth + OUTPUTS - 1) / OUTPUTS;
  const unsigned across = (s.width * slices + COLUMNS - 1) / COLUMNS, down = (s.height + ROWS - 1) / ROWS;
  const unsigned column = blockIdx.x % across * COLUMNS + threadIdx.x % COLUMNS, line = blockIdx.x / across;
  const int image = line / down, y = line % down * ROWS + threadIdx.x / COLUMNS;
  const int x = slices == 1 ? column : column / slices, skip = (column - x * slices) * OUTPUTS;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (y >= s.height || x >= s.width) return;

  const Taps rows(args.views ? args.views[2 * image] : s.view[0], y);
  const Taps columns(args.views ? args.views[2 * image + 1] : s.view[1], x);
  const bool filled = rows.filled || columns.filled;
  float acc[OUTPUTS] = {}, down_weight = 0, across_weight = 0;
  for (int j = rows.low; j <= rows.high && !filled; ++j) {
    float row_acc[OUTPUTS] = {};
    across_weight = 0;
    for (int i = columns.low; i <= columns.high; ++i) {
      Number out[OUTPUTS];
      read_pixel(args.src, args.views ? 0 : image, j, i, s.source_height, s.source_width, slices, skip, out);
      const float weight = columns.weight(i);
      across_weight += weight;
#pragma unroll
      for (int c = 0; c < OUTPUTS; ++c) row_acc[c] += weight * out[c];
    }
    const float weight = rows.weight(j);
    down_weight += weight;
#pragma unroll
    for (int c = 0; c < OUTPUTS; ++c) acc[c] += weight * row_acc[c];
  }

  const float norm = 1 / (down_weight * across_weight);
  const Index plane = (Index)s.height * s.width, row = s.flip_y ? s.height - 1 - y : y, place = s.flip_x ? s.width - 1 - x : x;
  const Index position = TRANSPOSED ? place * s.height + row : row * s.width + place;
#pragma unroll
  for (int c = 0; c < OUTPUTS; ++c) {
    float value = acc[c] * norm;
    if (!FLOATS) value = fminf(fmaxf(value, 0), Sample(-1));
    value = (filled ? s.fills[c] : value) * s.gains[c] + s.offsets[c];
    const Index at = CHANNELS_FIRST ? ((Index)image * OUTPUTS + c) * plane + position
                                    : (image * plane + position) * slices * OUTPUTS + skip + c;
    args.dst[at] = rounded_to(value, RESULT());
  }
}
