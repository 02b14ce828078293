// This kernel applies a ufunc to strided views of any dtypes. It also copies integers and booleans.
//
// Tiling: a thread handles WIDTH consecutive columns. It converts its operands to DOMAIN, which is
// float or a 64-bit integer. The dtypes and the ufunc are chosen at run time, so one build serves
// its whole domain.
//
// Contract: the kernel reads and writes only the copy's elements. A float that goes into an integer
// is within the range of int64.
#include "common/elements.cuh"

#from opkernels._kernels.strided.accelerators import UfuncArguments as Arguments, UFUNC_VIEWS as VIEWS, DTYPE_CODES
#include "ops/runs.cuh"

using Number = DOMAIN;

template <typename T> constexpr bool is_float = false;
template <> constexpr bool is_float<Float32> = true;
template <> constexpr bool is_float<Float16> = true;
template <> constexpr bool is_float<BFloat16> = true;

// Calls `use` with a value of the type that stores a dtype. Integer domains never meet floats.
template <typename Use>
inline void with_type(int dtype, Use use) {
  switch (dtype) {
    case BOOL: case UINT8: return use(UInt8());
    case INT8: return use((signed char)0);
    case INT16: return use(short());
    case UINT16: return use(UInt16());
    case INT32: return use(0);
    case UINT32: return use(0u);
    case INT64: return use(0ll);
    case UINT64: return use(0ull);
  }
  if constexpr (IN_FLOATS) {
    if (dtype == FLOAT32) use(0.0f);
    else if (dtype == FLOAT16) use(Float16());
    else use(BFloat16());
  }
}

extern "C" __global__ void ufunc(const __grid_constant__ Arguments args) {
  Index at[VIEWS];
  const Index count = locate_run(args.runs, at);
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (count <= 0) return;

  Number runs[VIEWS][WIDTH] = {};
  EACH(i, WIDTH) runs[1][i] = Number(args.fill);
  EACH(v, VIEWS) {
    if (v == 0 || v >= args.runs.views) continue;
    with_type(args.dtypes[v], [&](auto type) {
      using T = decltype(type);
      const T* src = static_cast<const T*>(args.sources[v - 1]) + at[v];
      if (args.runs.aligned[v]) {
        const Pack<T, WIDTH> pack = *reinterpret_cast<const Pack<T, WIDTH>*>(src);
        EACH(i, WIDTH) runs[v][i] = Number(pack.at[i]);
      } else {
        EACH(i, WIDTH) if (i < count) runs[v][i] = Number(src[i * args.runs.column_steps[v]]);
      }
    });
    if (args.dtypes[v] == BOOL) EACH(i, WIDTH) runs[v][i] = runs[v][i] != 0;
  }

#define CASE(NUMBER, STATEMENTS)                                    \
  case NUMBER:                                                      \
    EACH(i, WIDTH) {                                                \
      Number x = runs[1][i];                                        \
      [[maybe_unused]] const Number y = runs[2][i], z = runs[3][i]; \
      STATEMENTS runs[0][i] = x;                                    \
    }                                                               \
    break;
  switch (args.function) { UFUNC_CASES }

  if (args.dtypes[0] == BOOL) EACH(i, WIDTH) runs[0][i] = runs[0][i] != 0;
  with_type(args.dtypes[0], [&](auto type) {
    using T = decltype(type);
    Pack<T, WIDTH> pack;
    EACH(i, WIDTH) {
      if constexpr (is_float<T>) pack.at[i] = T(runs[0][i]);
      else pack.at[i] = T((long long)runs[0][i]);
    }
    T* dst = static_cast<T*>(args.dst) + at[0];
    if (args.runs.aligned[0]) store(dst, pack);
    else EACH(i, WIDTH) if (i < count) dst[i] = pack.at[i];
  });
}
