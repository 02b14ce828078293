// This header applies a prologue to the inputs of a tensor-core instruction, in their registers.
// opkernels/_kernels/conv/prologue.py describes it. The host defines PROLOGUE, and if that is 1,
// SCALE, PER_IMAGE, SHIFTED and PROLOGUE_CASES.
#include "gemm/tensor.cuh"
#include "ptx/shared.cuh"

#if PROLOGUE
// A Prologue serves one fragment, whose two rows are `pixel` and the pixel 8 further on. Its operands
// come from earlier kernels, so it may read them only after `wait_for_previous_kernel`.
struct Prologue {
  static constexpr int PER_WORD = 4 / sizeof(Element), PER_SLICE = SLICE / sizeof(Element);
  // These are a thread's operands for the two halves of one slice.
  struct Factors {
    Words<SCALE, PER_WORD> scale[2][2];  // by half and by row
    Words<float, PER_WORD> shift[2];
  };
  const SCALE* scales[2];
  const float* shift;
  int channels;  // from this thread's first on

  Prologue() = default;
  Prologue(const TensorLayer& layer, const PrologueOperands& operands, unsigned pixel) {
    const int first = threadIdx.x % 4 * PER_WORD;
    EACH(row, 2) scales[row] = scale_of(layer, operands, pixel + 8 * row) + first;
    shift = operands.shift + first, channels = layer.conv.group_in - first;
  }

  static const SCALE* scale_of(const TensorLayer& layer, const PrologueOperands& operands, unsigned pixel) {
    const unsigned image = min(pixel / layer.line / layer.lines, layer.conv.batch - 1u);
    return static_cast<const SCALE*>(operands.scale) + (PER_IMAGE ? (Index)image * layer.conv.group_in : 0);
  }

#if __CUDA_ARCH__ >= 900
  // Brings the operands of a warp's 16 pixels into L1, while its first inputs are on their way. It
  // overwrites 128 bytes of shared memory at `sink`.
  static void warm(const TensorLayer& layer, const PrologueOperands& operands, unsigned pixel, unsigned sink) {
    const auto touch = [&](const auto* array) {
      for (int i = threadIdx.x % 32 * 32; i < layer.conv.group_in * sizeof(*array); i += 32 * 32)
        cp_async_through_l1(sink + threadIdx.x % 32 * 4, reinterpret_cast<const char*>(array) + i);
    };
    const SCALE *top = scale_of(layer, operands, pixel), *bottom = scale_of(layer, operands, pixel + 15);
    touch(top);
    if (bottom != top) touch(bottom);
    if (SHIFTED) touch(operands.shift);
    cp_async_commit();
    cp_async_wait<0>();
  }
#endif

  // Of the slice's two halves, the first `certain` are known to exist. Absent channels get zeros.
  Factors fetch(int slice, int certain) const {
    Factors factors = {};
    EACH(half, 2) {
      const int c = slice * PER_SLICE + half * PER_SLICE / 2;
      const auto load = [&](const auto* from) {
        using Loaded = decltype(load_if<PER_WORD>(from, true));
        if (half >= certain) return load_if<PER_WORD>(from + c, c < channels);
        return *static_cast<const Loaded*>(__builtin_assume_aligned(from + c, sizeof(Loaded)));
      };
      factors.scale[half][0] = load(scales[0]);
      factors.scale[half][1] = PER_IMAGE ? load(scales[1]) : factors.scale[half][0];
      if (SHIFTED) factors.shift[half] = load(shift);
    }
    return factors;
  }

  static void apply(unsigned (&words)[4], const Factors& factors) {
    EACH(word, 4) {
      const Words<Element, PER_WORD> inputs = {words[word]};
      float values[PER_WORD];
      EACH(i, PER_WORD) {
        const float scale = float(factors.scale[word / 2][word % 2][i]);
        Real x = SHIFTED ? fmaf(float(inputs[i]), scale, factors.shift[word / 2][i]) : float(inputs[i]) * scale;
#define CASE(NUMBER, STATEMENTS) STATEMENTS
        PROLOGUE_CASES
#undef CASE
        values[i] = x;
      }
      const Pack<Element, PER_WORD> rounded = narrow(values, Element());
      words[word] = reinterpret_cast<const unsigned&>(rounded);
    }
  }
};
#else
struct Prologue {
  struct Factors {};
  Prologue() = default;
  Prologue(const TensorLayer&, const PrologueOperands&, unsigned) {}
  Factors fetch(int, int) const { return {}; }
  static void apply(unsigned (&)[4], const Factors&) {}
};
#endif
