// This header has the fragment of accumulators that a thread of a tensor-core convolution holds.
//
// opkernels/conv_gemm/cuda/tensor_cores.py packs the weights in slices of 32 bytes of input channels
// by BN output channels. The host defines FORMAT, BN and RUN, and IN_PACKS as `in_packs<RUN>`.
// IN_PAIRS means that the result is 16-bit and channels-first, and that its lines are of even length.
#include "conv/conv.cuh"
#include "gemm/formats.cuh"

#from opkernels.conv_gemm.cuda.tensor_cores import PrologueOperands, TensorLayer

constexpr int PLANE_BYTES = BN * SLICE,
              SLICE_BYTES = (FORMAT == TF32X3 ? 2 : 1) * PLANE_BYTES;
constexpr unsigned INVALID = ~0u;  // stands for no pixel, or no pipeline stage

// Returns a number that identifies which taps of output `out` lie inside the image. It is the sum
// of the start and the end of that range. Neither ever rises along the axis, so the sum is unique.
inline int crossing(const Axis& axis, int out) {
  const auto taps_before = [&](int edge) {
    const unsigned distance = max(edge - (out * axis.stride - axis.before), 0), step = axis.dilation;
    return min(step == 1 ? distance : (distance + step - 1) / step, unsigned(axis.taps));
  };
  return taps_before(0) + taps_before(axis.size);
}

// Returns the offset of the row of `bias` for the output at (y, x). See TensorLayer's
// `border_pitch`.
inline int border(const TensorLayer& layer, int y, int x) {
  if (!QUANTISED || !layer.border_pitch) return 0;
  const Conv& conv = layer.conv;
  return (crossing(conv.y, y) * (2 * conv.x.taps + 1) + crossing(conv.x, x)) * layer.border_pitch;
}

// Returns the same offset for a pixel given by its index in the whole batch.
inline int border(const TensorLayer& layer, unsigned pixel) {
  return border(layer, pixel / layer.line % layer.lines, pixel % layer.line);
}

// Channels locates a thread's first channel in a column. A column is a panel of BN channels in one
// group.
struct Channels {
  // `constant` indexes the layer's per-channel arrays, `channel` indexes the result, and `count`
  // channels of the group exist from there on.
  int constant, channel, count;
  Channels(const TensorLayer& layer, unsigned column, int first) {
    const int group = column / layer.panels;
    constant = column * BN + first + threadIdx.x % 4 * RUN;
    count = layer.conv.group_out - (constant - group * layer.panels * BN);
    channel = (group + 1) * layer.conv.group_out - count;
  }
};

// A Fragment is a thread's share of the accumulators for 16 pixels by N channels. It covers two
// pixels, 8 apart, and two of every 8 MMA columns. The host permutes the weights so that those
// pairs make up runs of RUN consecutive channels, which start SPAN apart.
constexpr int SPAN = 4 * RUN;
template <int N>
struct Fragment {
  static constexpr int RUNS = N / SPAN;
  Accumulator acc[N / 2] = {};
  Accumulator input_sums[4] = {};  // for OFFSET_INT8: the inputs times a column of ones

  Accumulator& at(int row, int run, int i) { return acc[run * 2 * RUN + i / 2 * 4 + row * 2 + i % 2]; }

  void add_bias(const TensorLayer& layer, const Channels& channels, const int (&borders)[2],
                bool wanted = true) {
    EACH(run, RUNS) {
      Pack<Accumulator, RUN> bias = {};
      EACH(row, 2) {
        if (wanted && (!row || borders[1] != borders[0]))
          bias = reinterpret_cast<const Pack<Accumulator, RUN>&>(layer.bias[borders[row] + channels.constant + run * SPAN]);
        EACH(i, RUN) at(row, run, i) += bias.at[i];
      }
    }
  }

  void add_offsets(const TensorLayer& layer, const Channels& channels) {
#pragma unroll
    for (int run = 0; FORMAT == OFFSET_INT8 && run < RUNS; ++run) {
      const auto offset =
          *reinterpret_cast<const Pack<int, RUN>*>(layer.offset + channels.constant + run * SPAN);
#pragma unroll
      for (int i = 0; i < 2 * RUN; ++i)
        at(i % 2, run, i / 2) += unsigned(offset.at[i / 2]) * unsigned(input_sums[i % 2 * 2]);
    }
  }

  void write(const Layer& layer, const Channels& channels, int row, unsigned pixel) {
    // The epilogue takes this many runs at a time. More would spill registers.
    constexpr int TOGETHER = N > 192 ? RUNS / 2 : RUNS;
    const Pixel target(layer.conv, pixel, IN_PACKS);
#pragma unroll
    for (int run = 0; run < RUNS; run += TOGETHER) {
      Accumulator values[TOGETHER][RUN];
#pragma unroll
      for (int i = 0; i < TOGETHER * RUN; ++i)
        values[i / RUN][i % RUN] = at(row, run + i / RUN, i % RUN);
      finish<IN_PACKS>(values, layer, layer.factor + channels.constant + run * SPAN, target,
                     channels.channel + run * SPAN,
                     pixel == INVALID ? 0 : channels.count - run * SPAN);
    }
  }
};

// Runs each step of the epilogue on all the fragments' rows before the next step. A load cannot pass
// an earlier store, so row by row, each row would wait in turn for its residual.
template <int M, int N, typename Locate>
inline void write_together(Fragment<N> (&fragments)[M], const Layer& layer, const Channels& channels,
                           const float* factor, Locate pixel) {
  Accumulator values[2 * M][N / SPAN][RUN];
  EACH(i, 2 * M) EACH(run, N / SPAN) EACH(c, RUN) values[i][run][c] = fragments[i / 2].at(i % 2, run, c);
  const auto each_row = [&](auto step) {
    EACH(i, 2 * M) {
      const unsigned at = pixel(i / 2, i % 2);
      step(values[i], Pixel(layer.conv, at, true), at == INVALID ? 0 : channels.count);
    }
  };
  const auto activate_all = [&] { EACH(i, 2 * M) activate<SPAN>(values[i], layer, factor); };
  EACH(i, 2 * M) multiply_each<SPAN>(values[i], factor);
  if (RESIDUAL_LAST) activate_all();
  if (has_residual(layer)) {
    each_row([&](auto& row, Pixel at, int count) { add_residual<true>(row, layer, at, channels.channel, count); });
    round_sums(values, layer);
  }
  if (!RESIDUAL_LAST) activate_all();
  each_row([&](auto& row, Pixel at, int count) { write<true>(row, layer, at, channels.channel, count); });
}

// Runs the epilogue on a channels-first fragment. Threads that hold neighbouring pixels trade one pixel
// each, so that a store takes two pixels, and a warp writes whole sectors.
template <int N>
inline void write_in_pairs(Fragment<N>& fragment, const Layer& layer, const Channels& channels,
                           const unsigned (&pixels)[2]) {
  const bool is_odd = threadIdx.x & 4;
  const unsigned own = is_odd ? pixels[1] : pixels[0];
  const int count = own == INVALID ? 0 : channels.count;
  Pixel target(layer.conv, own & ~1u);
  pin(target.step);  // Otherwise the compiler keeps its multiples between tiles.
  Element* dst = layer.dst + target.start + channels.channel * target.step;
  EACH(run, N / SPAN) {
    Accumulator values[2][1][RUN];
    EACH(c, RUN) {
      const Accumulator upper = fragment.at(0, run, c), lower = fragment.at(1, run, c),
                        taken = __shfl_xor_sync(~0u, is_odd ? upper : lower, 4);
      values[0][0][c] = is_odd ? taken : upper, values[1][0][c] = is_odd ? lower : taken;
    }
    EACH(i, 2) complete<false>(values[i], layer, layer.factor + channels.constant + run * SPAN,
                               Pixel(target.start + i, target.step), channels.channel + run * SPAN, count - run * SPAN);
    EACH(c, RUN) {
      const Accumulator pair[2] = {values[0][0][c], values[1][0][c]};
      if (run * SPAN + c < count) store(dst, narrow(pair, Element()));
      dst += target.step;
    }
    dst += (SPAN - RUN) * target.step;
  }
}

// Starts to fetch a tile's residual into L2, so that the epilogue need not wait for memory. One of
// the four threads that share a span fetches it all.
template <int M, int N, typename Locate>
inline void prefetch_residual(const Layer& layer, const Channels& channels, Locate pixel) {
  if (!has_residual(layer) || !layer.conv.channels_last || threadIdx.x % 4) return;
  EACH(i, 2 * M) {
    const unsigned at = pixel(i / 2, i % 2);
    const Element* row = layer.residual + Pixel(layer.conv, at, true).start + channels.channel;
    EACH(run, N / SPAN) if (at != INVALID && run * SPAN < channels.count) prefetch_to_l2(row + run * SPAN);
  }
}

// Runs the epilogue on the fragments. `pixel(m, row)` returns the index of one of fragment m's two
// pixels, or INVALID.
template <int M, int N, typename Locate>
inline void write(Fragment<N> (&fragments)[M], const Layer& layer, const Channels& channels,
                  Locate pixel) {
  if constexpr (IN_PAIRS) EACH(m, M) write_in_pairs(fragments[m], layer, channels, {pixel(m, 0), pixel(m, 1)});
  // Wider rows keep enough loads in flight by themselves, and would need too many registers.
  else if (N <= 64 && IN_PACKS) write_together(fragments, layer, channels, layer.factor + channels.constant, pixel);
  else EACH(i, 2 * M) fragments[i / 2].write(layer, channels, i % 2, pixel(i / 2, i % 2));
}
