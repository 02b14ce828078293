// This header applies a prologue to the inputs of a tensor-core instruction, in their registers.
// opkernels/_kernels/conv/prologue.py describes it. The host defines PROLOGUE, and if that is 1,
// SCALE, PER_IMAGE, SHIFTED and PROLOGUE_CASES.
#include "gemm/tensor.cuh"

#if PROLOGUE
// A Prologue serves one fragment, whose two rows are `pixel` and the pixel 8 further on. Its operands
// come from earlier kernels, so it may be made only after `wait_for_previous_kernel`.
struct Prologue {
  static constexpr int PER_WORD = 4 / sizeof(Element), PER_SLICE = SLICE / sizeof(Element);
  const SCALE* scales[2];
  const float* shift;
  int channels;  // from this thread's first on

  Prologue() = default;
  Prologue(const TensorLayer& layer, const PrologueOperands& operands, unsigned pixel) {
    const int first = threadIdx.x % 4 * PER_WORD, all = layer.conv.group_in;
    EACH(row, 2) {
      const unsigned image = min((pixel + 8 * row) / layer.line / layer.lines, layer.conv.batch - 1u);
      scales[row] = static_cast<const SCALE*>(operands.scale) + (PER_IMAGE ? (Index)image * all : 0) + first;
    }
    shift = operands.shift + first, channels = all - first;
  }

  // Fetches the operands into L1 while the first inputs are on their way.
  void prefetch() const {
    for (int c = threadIdx.x % 32 * 32; c < channels; c += 32 * 32) {
      prefetch_line(scales[PER_IMAGE] + c);
      if (SHIFTED) prefetch_line(shift + c);
    }
  }

  // Transforms one slice, of whose two halves the first `certain` are known to exist. Channels past
  // the last are zero, and stay zero.
  void apply(unsigned (&words)[4], int slice, int certain) const {
    EACH(half, 2) {
      const int c = slice * PER_SLICE + half * PER_SLICE / 2;
      const auto load = [&](const auto* from) {
        using Loaded = decltype(load_if<PER_WORD>(from, true));
        if (half >= certain) return load_if<PER_WORD>(from + c, c < channels);
        return *static_cast<const Loaded*>(__builtin_assume_aligned(from + c, sizeof(Loaded)));
      };
      const Words<SCALE, PER_WORD> upper = load(scales[0]), scale[] = {upper, PER_IMAGE ? load(scales[1]) : upper};
      Words<float, PER_WORD> added = {};
      if (SHIFTED) added = load(shift);
      EACH(row, 2) {
        const Words<Element, PER_WORD> inputs = {words[2 * half + row]};
        float values[PER_WORD];
        EACH(i, PER_WORD) {
          Real x = SHIFTED ? fmaf(float(inputs[i]), float(scale[row][i]), added[i])
                           : float(inputs[i]) * float(scale[row][i]);
#define CASE(NUMBER, STATEMENTS) STATEMENTS
          PROLOGUE_CASES
#undef CASE
          values[i] = x;
        }
        const Pack<Element, PER_WORD> rounded = narrow(values, Element());
        words[2 * half + row] = reinterpret_cast<const unsigned&>(rounded);
      }
    }
  }
};
#else
struct Prologue {
  Prologue() = default;
  Prologue(const TensorLayer&, const PrologueOperands&, unsigned) {}
  void prefetch() const {}
  void apply(unsigned (&)[4], int, int) const {}
};
#endif
