// What CUDA convolutions share: the geometry and the epilogue.
#include "numbers.cuh"

// As Problem.geometry() in opkernels/conv/problem.py lays them out.
struct Axis { int size, taps, stride, dilation, before, out; };
struct Conv {
  Axis y, x;
  int batch, groups, group_in, group_out, channels_last, activation;
};
enum { NO_ACTIVATION, RELU, RELU6, LEAKY_RELU };

// `dst` and `residual` start on 16 bytes. `residual` may be null.
template <typename T>
struct Epilogue {
  T* dst;
  const T* residual;
  const float *bias, *slope;  // each group's are filled up to whole tiles
};

// Where an output pixel's channels lie: the first at `start`, and the rest `step` apart.
struct Pixel {
  Index start, step;
  Pixel() = default;
  template <typename Count>
  Pixel(const Conv& conv, Count pixel) {
    const Count plane = (Count)conv.y.out * conv.x.out;
    const Index channels = conv.groups * conv.group_out;
    start = conv.channels_last ? pixel * channels : pixel / plane * channels * plane + pixel % plane;
    step = conv.channels_last ? 1 : plane;
  }
};

// Whether runs of N channels are aligned, and lie wholly inside or outside their group.
template <int N>
inline bool in_packs(const Conv& conv) {
  return conv.channels_last && conv.group_out % N == 0;
}

// Adds the residual to a pixel's sums for N channels, which hold the bias already, activates and
// writes them. The first `count` exist. PACKED is `in_packs<N>`. NaN passes through.
template <bool PACKED, int N, typename T>
inline void finish(float (&sums)[N], const Epilogue<T>& epilogue, int activation,
                   const float* slope, Pixel pixel, int channel, int count) {
  if (count <= 0) return;
  const Index at = pixel.start + (PACKED ? channel : channel * pixel.step);
  if (epilogue.residual) {
    Pack<T, N> pack;
    if constexpr (PACKED) pack = *reinterpret_cast<const Pack<T, N>*>(epilogue.residual + at);
#pragma unroll
    for (int i = 0; i < N; ++i)
      if (PACKED || i < count)
        sums[i] += float(PACKED ? pack.at[i] : epilogue.residual[at + i * pixel.step]);
  }
  if (activation == RELU || activation == RELU6) {
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] = at_least(sums[i], 0.0f);
  }
  if (activation == RELU6) {
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] = sums[i] > 6.0f ? 6.0f : sums[i];
  } else if (activation == LEAKY_RELU) {
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] = sums[i] < 0.0f ? sums[i] * slope[i] : sums[i];
  }
  if constexpr (PACKED) {
    *reinterpret_cast<Pack<T, N>*>(epilogue.dst + at) = narrow(sums, T());
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i)
      if (i < count) epilogue.dst[at + i * pixel.step] = T(sums[i]);
  }
}
