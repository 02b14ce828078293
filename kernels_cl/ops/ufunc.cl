// This kernel applies a ufunc to strided views of any dtypes. It also copies integers and booleans.
//
// Tiling: a work-item handles WIDTH consecutive columns. It converts its operands to DOMAIN, which is
// float or a 64-bit integer. The dtypes and the ufunc are chosen at run time, so one build serves its
// whole domain.
//
// Contract: the kernel reads and writes only the copy's elements. A float that goes into an integer is
// within the range of int64.
#define SRC UInt8  // Arrays come as bytes, with offsets in their own elements.
#define DST UInt8
#include "common/elements.clh"

#from opkernels._kernels.strided.accelerators import UfuncArguments as Arguments, UFUNC_VIEWS as VIEWS, DTYPE_CODES
#include "ops/runs.clh"

typedef VECTOR(DOMAIN) Number;
#define TO_NUMBER VECTOR(JOIN(convert_, DOMAIN))
#define TRUTH(x) ((x) != (Number)0 ? (Number)1 : (Number)0)

// Each entry is X(dtype, storage, conversion to Number, conversion to the storage's bits).
#define INTEGER(X, dtype, type, bits) X(dtype, type, TO_NUMBER, VECTOR(as_##type)(VECTOR(convert_##bits)(whole)))
#define INTEGERS(X)                                                                               \
  INTEGER(X, INT8, char, uchar) INTEGER(X, UINT8, uchar, uchar) INTEGER(X, INT16, short, ushort)  \
  INTEGER(X, UINT16, ushort, ushort) INTEGER(X, INT32, int, uint) INTEGER(X, UINT32, uint, uint)  \
  INTEGER(X, INT64, long, ulong) INTEGER(X, UINT64, ulong, ulong) INTEGER(X, BOOL, uchar, uchar)
#if IN_FLOATS
#define DTYPES(X)                                                                \
  INTEGERS(X) X(FLOAT32, float, , x) X(FLOAT16, ushort, widen_Float16, narrow_Float16(x)) \
  X(BFLOAT16, ushort, widen_BFloat16, narrow_BFloat16(x))
#else
#define DTYPES INTEGERS
#endif

static Number load_any(int dtype, global const Src* array, long at, long step, long count) {
  Number x = 0;
#define LOAD_CASE(code, type, widen, narrowed)                     \
  case code: {                                                     \
    global const type* src = (global const type*)array + at;       \
    VECTOR(type) stored = *src;                                    \
    if (step == 1 && count >= WIDTH) {                             \
      stored = LOAD(src);                                          \
    } else if (step) {                                             \
      type lanes[WIDTH];                                           \
      ROLLED for (int i = 0; i < WIDTH; ++i) lanes[i] = src[i < count ? i * step : 0]; \
      stored = LOAD(lanes);                                        \
    }                                                              \
    x = widen(stored);                                             \
    break;                                                         \
  }
  switch (dtype) { DTYPES(LOAD_CASE) }
  return dtype == BOOL ? TRUTH(x) : x;
}

INLINE void store_any(Number x, int dtype, global Dst* array, long at, long count) {
  if (dtype == BOOL) x = TRUTH(x);
#if IN_FLOATS
#define whole VECTOR(convert_long)(x)
#else
#define whole x
#endif
#define STORE_CASE(code, type, widen, narrowed)                    \
  case code: {                                                     \
    global type* dst = (global type*)array + at;                   \
    const VECTOR(type) stored = narrowed;                          \
    if (count >= WIDTH) {                                          \
      STORE(stored, dst);                                          \
    } else {                                                       \
      type lanes[WIDTH];                                           \
      STORE(stored, lanes);                                        \
      ROLLED for (int i = 0; i < count; ++i) dst[i] = lanes[i];    \
    }                                                              \
    break;                                                         \
  }
  switch (dtype) { DTYPES(STORE_CASE) }
}

kernel void ufunc(RESULT(dst), INPUT(a), INPUT(b), INPUT(c), constant Arguments* args) {
  long at[VIEWS] = {dst_at, a_at, b_at, c_at};
  const long count = locate_run(&args->runs, at);
  if (count <= 0) return;
#define OPERAND(v, array) \
  v < args->runs.views ? load_any(args->dtypes[v], array, at[v], args->runs.column_steps[v], count) : (Number)(args->fill)
  Number x = OPERAND(1, a);
  const Number y = OPERAND(2, b), z = OPERAND(3, c);
#define CASE(NUMBER, STATEMENTS) case NUMBER: { STATEMENTS break; }
  switch (args->function) { UFUNC_CASES }
  store_any(x, args->dtypes[0], dst, at[0], count);
}
