// This header holds what the CUDA image kernels share: the types of samples, and a frame's planes.
// The host defines the macros of sample_defines() in opkernels/_kernels/pixels/accelerators.py.
#include "common/expression.cuh"
#include "ptx/dependent.cuh"

using Sample = SRC;
#if FLOATS
using Number = float;
#else
using Number = int;
#endif

#from opkernels._kernels.pixels.accelerators import DeviceFrame as FrameFields
struct DeviceFrame : FrameFields {
  template <typename T = const Sample>
  T* row(int plane, int image, int y) const {
    const Pitch& pitch = pitches.of[plane];
    return static_cast<T*>(planes[plane]) + (pitch.offset + image * pitch.image + y * pitch.row);
  }
};

// Round a result to its type. Integers saturate, and NaN gives the least.
template <typename T>
inline T rounded_to(float value, T) { return T(value); }
inline UInt8 rounded_to(float value, UInt8) { return rintf(fminf(fmaxf(value, 0), 255)); }
inline Int8 rounded_to(float value, Int8) { return rintf(fminf(fmaxf(value, -128), 127)); }
inline UInt16 rounded_to(float value, UInt16) { return rintf(fminf(fmaxf(value, 0), 65535)); }
