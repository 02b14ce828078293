// This kernel runs a strided copy through a function of quantised tensors.
//
// Tiling: a thread handles WIDTH consecutive columns. The host orders the axes with the
// fastest-varying first.
//
// Contract: the kernel reads and writes only the copy's elements.
#include "common/elements.cuh"

#from opkernels._kernels.strided.copies import BYTE_FUNCTIONS
#from opkernels._kernels.strided.accelerators import ByteArguments, VIEWS
#include "common/quantised.cuh"
#include "ops/runs.cuh"

template <typename T>
inline Pack<T, WIDTH> load_view(const ByteArguments& args, int v, Index at, Index count) {
  const T* src = static_cast<const T*>(args.sources[v - 1]) + at;
  if (args.runs.aligned[v]) return *reinterpret_cast<const Pack<T, WIDTH>*>(src);
  Pack<T, WIDTH> run = {};
  EACH(i, WIDTH) if (i < count) run.at[i] = src[i * args.runs.column_steps[v]];
  return run;
}

template <typename First, typename Second>
inline auto apply(First x, Second y, const ByteArguments& args) {
  const Arithmetic& a = args.arithmetic;
  if constexpr (FUNCTION == QUANTISE) return rounded(float(x) / a.x_factor, a.rounding);
  else if constexpr (FUNCTION == DEQUANTISE) return centred(x, a.x_zero) * a.x_factor;
  else if constexpr (FUNCTION == ADD)
    return rounded(fmaf(centred(x, a.x_zero), a.x_factor, __fmul_rn(centred(y, a.y_zero), a.y_factor)), a.rounding);
  else if constexpr (FUNCTION == MULTIPLY)
    return rounded(centred(x, a.x_zero) * centred(y, a.y_zero) * a.x_factor, a.rounding);
  else return int(FUNCTION == LOOKUP ? args.table[int(x)] : x);
}

extern "C" __global__ void bytewise(const __grid_constant__ ByteArguments args) {
  Index at[VIEWS];
  const Index count = locate_run(args.runs, at);
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (count <= 0) return;

  const auto x = load_view<Src>(args, 1, at[1], count);
  Pack<SECOND, WIDTH> y = {};
  if (FUNCTION == ADD || FUNCTION == MULTIPLY) y = load_view<SECOND>(args, 2, at[2], count);
  decltype(apply(x.at[0], y.at[0], args)) values[WIDTH];
  EACH(i, WIDTH) values[i] = apply(x.at[i], y.at[i], args);
  const auto results = narrow(values, Dst());
  if (args.runs.aligned[0]) store(args.dst + at[0], results);
  else EACH(i, WIDTH) if (i < count) args.dst[at[0] + i] = results.at[i];
}
