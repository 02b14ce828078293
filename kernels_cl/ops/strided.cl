// A strided move, through a chain of functions.
//
// Tiling: an item takes a run of WIDTH columns, and interprets the chain, so one build serves every
// chain. The host orders the axes, fastest first.
//
// Contract: reads and writes only the move's elements.
#include "common/elements.clh"

// As opkernels/strided/ has them. Walk 0 is the result's.
enum { ADD, SUBTRACT, MULTIPLY, DIVIDE, MAXIMUM, MINIMUM, PRELU, FILL,
       SIGMOID, TANH, SILU, HARD_SWISH, EXP, SQRT, ABS, RECIPROCAL, LOG };
typedef struct {
  long size, column, steps[WALKS];
} Axis;
typedef struct {
  long items, columns, axes, walks, links;
  Axis axis[AXES];
  long starts[WALKS], column_steps[WALKS], aligned[WALKS];
  int functions[LINKS], taken[LINKS];
  float values[LINKS];
} Move;

INLINE Floats apply(int function, Floats x, Floats y) {
  switch (function) {
    case ADD: return x + y;
    case SUBTRACT: return x - y;
    case MULTIPLY: return x * y;
    case DIVIDE: return x / y;
    case MAXIMUM: return MAXIMUM_OF(x, y);
    case MINIMUM: return MINIMUM_OF(x, y);
    case PRELU: return x < 0.0f ? x * y : x;
    case FILL: return y;
    case SIGMOID: return 1.0f / (1.0f + exp(-x));
    case TANH: return tanh(x);
    case SILU: return x / (1.0f + exp(-x));
    case HARD_SWISH: return x * fmin(fmax(x + 3.0f, 0.0f), 6.0f) * (1 / 6.0f);
    case EXP: return exp(x);
    case SQRT: return sqrt(x);
    case ABS: return fabs(x);
    case RECIPROCAL: return 1.0f / x;
    default: return log(x);
  }
}

kernel void strided(RESULT(dst), INPUT(a), INPUT(b), INPUT(c), INPUT(d), constant Move* move) {
  long rest = get_global_id(0), count = move->columns;
  if (rest >= move->items) return;
  long at[WALKS] = {dst_at, a_at, b_at, c_at, d_at};
  EACH(w, WALKS) at[w] += move->starts[w];
  for (int i = 0; i < move->axes; ++i) {
    constant Axis* axis = move->axis + i;
    const long index = i + 1 < move->axes ? take(&rest, axis->size) : rest;
    count -= index * axis->column;
    EACH(w, WALKS) at[w] += index * axis->steps[w];
  }

  Floats values = load_run(a, at[1], move->column_steps[1], count, SRC_BYTES);
  for (int link = 0; link < move->links; ++link) {
    const int w = move->taken[link];
    Floats other = move->values[link];
    if (w)
      other = load_run(w == 2 ? b : w == 3 ? c : d, w == 2 ? at[2] : w == 3 ? at[3] : at[4],
                       move->column_steps[w], count, SRC_BYTES);
    values = apply(move->functions[link], values, other);
  }
  store_run(values, dst, at[0], count, DST_BYTES);
}
