// This header holds what the CUDA image kernels share: planes, layouts and the colour matrix.
// The host defines the macros of reader_defines() in opkernels/_kernels/pixels/accelerators.py.
#include "common/numbers.cuh"

#from opkernels._kernels.pixels.formats import PACKED, PAIRS, SEMIPLANAR, PLANAR

using Sample = SAMPLE;
#if FLOATS
using Number = float;
#else
using Number = int;
#endif

#from opkernels._kernels.pixels.accelerators import DeviceFrame as FrameFields
struct DeviceFrame : FrameFields {

  Sample* row(int plane, int image, int y) const {
    return planes[plane] + (pitches.of[plane].offset + image * pitches.of[plane].image + y * pitches.of[plane].row);
  }
};

#from opkernels._kernels.pixels.accelerators import DeviceRow as Row

// Return output I of the colour matrix. `first` is output 0, for rows with feedback.
template <int I>
inline Number apply(const Number (&inputs)[4], Number first = 0) {
  constexpr Row rows[] = MATRIX, row = rows[I];
  Number total = row.offset;
#if FLOATS
  if (row.offset == 0) total = -0.0f;  // Adding -0 preserves even the sign of a zero.
#endif
  // Luma is added last, so that pixels with the same chroma can reuse the chroma terms.
  if (row.feedback) total += row.feedback * first;
  if (row.weights[3] != 0) total += row.weights[3] * inputs[3];
  if (row.weights[2] != 0) total += row.weights[2] * inputs[2];
  if (row.weights[1] != 0) total += row.weights[1] * inputs[1];
  if (row.weights[0] != 0) total += row.weights[0] * (FLOOR ? max(inputs[0], Number(FLOOR)) : inputs[0]);
#if FLOATS
  return total;
#else
  return max(min(total >> row.shift, int(Sample(-1))), 0);
#endif
}

// Compute all N outputs of one pixel.
template <int N>
inline void transform(const Number (&inputs)[4], Number (&outputs)[N]) {
  outputs[0] = apply<0>(inputs);
  if constexpr (N > 1) outputs[1] = apply<1>(inputs, outputs[0]);
  if constexpr (N > 2) outputs[2] = apply<2>(inputs, outputs[0]);
  if constexpr (N > 3) outputs[3] = apply<3>(inputs);
}

inline Number value_of(Sample sample) {
#if FLOATS
  return sample;
#else
  return sample >> UNUSED_BITS;
#endif
}

// Read the channels of one pixel, for kernels with scattered reads. In a PACKED frame, a pixel has
// `step` samples, of which SRC_CHANNELS are read, starting at sample `skip`.
inline void read_pixel(const DeviceFrame& frame, int image, int y, int x, int step, int skip, Number (&channels)[4]) {
  const Sample* row = frame.row(0, image, y);
#pragma unroll
  for (int c = 0; c < SRC_CHANNELS; ++c) {
    const Sample* at = SRC_LAYOUT == PACKED ? row + ((Index)x * step + skip + c)
        : SRC_LAYOUT == PAIRS ? row + (c ? x / 2 * 4 + 2 * c - 1 - SRC_LUMA_AT : 2 * x + SRC_LUMA_AT)
        : c == 0 ? row + x
        : SRC_LAYOUT == SEMIPLANAR ? frame.row(1, image, y >> 1) + (x & ~1) + c - 1
        : frame.row(c, image, y >> 1) + (x >> 1);
    channels[c] = value_of(*at);
  }
}
