// What the kernels on tensor cores share: the formats, and the sums that a thread holds.
//
// Every format is multiplied a slice at a time: 32 bytes of input channels, by BN output channels.
// opkernels/conv_gemm/cuda/tensor_cores.py packs the weights so. The host defines FORMAT, BN and RUN.
#include "conv/conv.cuh"

#from opkernels.conv_gemm.cuda.tensor_cores import FORMATS, TensorLayer

constexpr int SLICE = 32, PLANE_BYTES = BN * SLICE,
              SLICE_BYTES = (FORMAT == TF32X3 ? 2 : 1) * PLANE_BYTES;
constexpr unsigned NOWHERE = ~0u;  // in place of a pixel's number

// Going along an axis, the first tap and the last one inside the image both only fall.
inline int crossing(const Axis& axis, int out) {
  const auto taps_before = [&](int edge) {
    const unsigned distance = max(edge - (out * axis.stride - axis.before), 0), step = axis.dilation;
    return min(step == 1 ? distance : (distance + step - 1) / step, unsigned(axis.taps));
  };
  return taps_before(0) + taps_before(axis.size);
}

inline int border(const TensorLayer& layer, int y, int x) {
  if (!QUANTISED || !layer.border_pitch) return 0;
  const Conv& conv = layer.conv;
  return (crossing(conv.y, y) * (2 * conv.x.taps + 1) + crossing(conv.x, x)) * layer.border_pitch;
}

// For the pixel with this number.
inline int border(const TensorLayer& layer, unsigned pixel) {
  return border(layer, pixel / layer.line % layer.lines, pixel % layer.line);
}

// A thread's first channel in a column, which is a panel of BN channels in one group.
struct Channels {
  int constant, channel, count;  // in the layer's constants, in the result, and how many follow it
  Channels(const TensorLayer& layer, unsigned column, int first) {
    const int group = column / layer.panels;
    constant = column * BN + first + threadIdx.x % 4 * RUN;
    count = layer.conv.group_out - (constant - group * layer.panels * BN);
    channel = (group + 1) * layer.conv.group_out - count;
  }
};

// A thread's share of 16 pixels by N channels: two pixels, 8 apart, and a pair of each 8 columns.
// The weights are ordered so that the pairs make up runs of RUN channels, SPAN apart.
constexpr int SPAN = 4 * RUN;
template <int N>
struct Fragment {
  static constexpr int RUNS = N / SPAN;
  Accumulator sums[N / 2] = {};
  Accumulator inputs[4] = {};  // for OFFSET_INT8, the product with a column of ones

  Accumulator& at(int row, int run, int i) { return sums[run * 2 * RUN + i / 2 * 4 + row * 2 + i % 2]; }

  void add_bias(const TensorLayer& layer, const Channels& channels, const int (&borders)[2],
                bool wanted = true) {
#pragma unroll
    for (int row = 0; row < 2; ++row)
#pragma unroll
      for (int run = 0; run < RUNS; ++run) {
        Pack<Accumulator, RUN> bias = {};
        if (wanted)
          bias = *reinterpret_cast<const Pack<Accumulator, RUN>*>(layer.bias + borders[row] +
                                                          channels.constant + run * SPAN);
#pragma unroll
        for (int i = 0; i < RUN; ++i) at(row, run, i) += bias.at[i];
      }
  }

  void add_offsets(const TensorLayer& layer, const Channels& channels) {
#pragma unroll
    for (int run = 0; FORMAT == OFFSET_INT8 && run < RUNS; ++run) {
      const auto offset =
          *reinterpret_cast<const Pack<int, RUN>*>(layer.offset + channels.constant + run * SPAN);
#pragma unroll
      for (int i = 0; i < 2 * RUN; ++i)
        at(i % 2, run, i / 2) += unsigned(offset.at[i / 2]) * unsigned(inputs[i % 2 * 2]);
    }
  }

  template <bool PACKED>
  void write(const Layer& layer, const Channels& channels, int row, unsigned pixel) {
    constexpr int TOGETHER = N > 192 ? RUNS / 2 : RUNS;  // runs; more would spill
    const Pixel target(layer.conv, pixel, PACKED);
#pragma unroll
    for (int run = 0; run < RUNS; run += TOGETHER) {
      Accumulator values[TOGETHER][RUN];
#pragma unroll
      for (int i = 0; i < TOGETHER * RUN; ++i)
        values[i / RUN][i % RUN] = at(row, run + i / RUN, i % RUN);
      finish<PACKED>(values, layer, layer.factor + channels.constant + run * SPAN, target,
                     channels.channel + run * SPAN,
                     pixel == NOWHERE ? 0 : channels.count - run * SPAN);
    }
  }
};

// `pixel(m, row)` gives the number of a fragment's pixel.
template <int M, int N, typename Locate>
inline void write(Fragment<N> (&fragments)[M], const Layer& layer, const Channels& channels,
                  Locate pixel) {
  if (in_packs<RUN>(layer.conv)) {
#pragma unroll
    for (int i = 0; i < 2 * M; ++i)
      fragments[i / 2].template write<true>(layer, channels, i % 2, pixel(i / 2, i % 2));
  } else {
#pragma unroll
    for (int i = 0; i < 2 * M; ++i)
      fragments[i / 2].template write<false>(layer, channels, i % 2, pixel(i / 2, i % 2));
  }
}

// A thread's share of 16 pixels by a slice, as float32 in two parts. The tail of Inf would be NaN,
// and so might its product with a weight's tail, so both of those see a zero.
struct Parts {
  unsigned head[4], finite_head[4], tail[4];
  Parts() = default;
  explicit Parts(const unsigned (&bits)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float value = __uint_as_float(bits[i]);
      const float finite = fabsf(value) > 3.40282347e38f ? 0.0f : value;
      head[i] = bits[i] & 0xFFFFE000, finite_head[i] = __float_as_uint(finite) & 0xFFFFE000;
      tail[i] = __float_as_uint(finite - __uint_as_float(finite_head[i]));
    }
  }
};
