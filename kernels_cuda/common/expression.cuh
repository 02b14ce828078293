// This header has the types and macros of a traced formula: see opkernels/_backends/expression_code.py.
#include "common/numbers.cuh"

using Tests = bool;
using Ints = int;
using Floats = float;

// These products are never fused with a sum, so that every device rounds alike.
inline float PRODUCT(float a, float b) { return __fmul_rn(a, b); }
inline double PRODUCT(double a, double b) { return __dmul_rn(a, b); }
inline float ABSOLUTE(float x) { return fabsf(x); }
inline double ABSOLUTE(double x) { return fabs(x); }
inline float FLOOR(float x) { return floorf(x); }
inline double FLOOR(double x) { return floor(x); }
inline float RINT(float x) { return rintf(x); }
inline double RINT(double x) { return rint(x); }
#define CEIL ceil
#define FMA fmaf
#define MINIMUM min
#define MAXIMUM max
#define TO_INTS int
#define TO_FLOATS float
#define AS_INTS __float_as_int
#define AS_FLOATS __int_as_float
#define AS_FLOAT __int_as_float
