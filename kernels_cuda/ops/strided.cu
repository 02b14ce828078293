// A strided move, through a chain of functions.
//
// Tiling: a thread takes a run of WIDTH columns. It loads all its sources, and then interprets the
// chain, so one build serves every chain. The host orders the axes, fastest first.
//
// Contract: reads and writes only the move's elements.
#include "common/elements.cuh"

using Src = Sized<SRC_BYTES>::Type;
using Dst = Sized<DST_BYTES>::Type;

// As opkernels/strided/ has them. Walk 0 is the result's.
enum { ADD, SUBTRACT, MULTIPLY, DIVIDE, MAXIMUM, MINIMUM, PRELU, FILL,
       SIGMOID, TANH, SILU, HARD_SWISH, EXP, SQRT, ABS, RECIPROCAL, LOG };
struct Axis { Index size, column, steps[WALKS]; };
struct Move {
  Index items, columns, axes, walks, links;
  Axis axis[AXES];
  Index starts[WALKS], column_steps[WALKS], aligned[WALKS];
  int functions[LINKS], taken[LINKS];
  float values[LINKS];
};
struct Arguments {
  Dst* dst;
  const Src* sources[WALKS - 1];
  Move move;
};

inline void apply(int function, float (&xs)[WIDTH], const float (&ys)[WIDTH]) {
#define CASE(NAME, RESULT)              \
  case NAME:                            \
    EACH(i, WIDTH) {                    \
      const float x = xs[i], y = ys[i]; \
      xs[i] = ((void)x, (void)y, RESULT); \
    }                                   \
    break
  switch (function) {
    CASE(ADD, x + y);
    CASE(SUBTRACT, x - y);
    CASE(MULTIPLY, x * y);
    CASE(DIVIDE, x / y);
    CASE(MAXIMUM, maximum(x, y));
    CASE(MINIMUM, minimum(x, y));
    CASE(PRELU, x < 0 ? x * y : x);
    CASE(FILL, y);
    CASE(SIGMOID, 1 / (1 + expf(-x)));
    CASE(TANH, tanhf(x));
    CASE(SILU, x / (1 + expf(-x)));
    CASE(HARD_SWISH, x * fminf(fmaxf(x + 3, 0), 6) * (1 / 6.0f));
    CASE(EXP, expf(x));
    CASE(SQRT, sqrtf(x));
    CASE(ABS, fabsf(x));
    CASE(RECIPROCAL, 1 / x);
    CASE(LOG, logf(x));
  }
}

extern "C" __global__ void strided(const __grid_constant__ Arguments args) {
  const Move& move = args.move;
  Index rest = item_number(), count = move.columns, at[WALKS];
  const bool wanted = rest < move.items;
  EACH(w, WALKS) at[w] = move.starts[w];
  for (int a = 0; a < move.axes; ++a) {
    const Axis& axis = move.axis[a];
    const Index index = a + 1 < move.axes ? take(rest, axis.size) : rest;
    count -= index * axis.column;
    EACH(w, WALKS) at[w] += index * axis.steps[w];
  }
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (!wanted) return;

  float runs[WALKS][WIDTH] = {};
  EACH(w, WALKS) {
    if (w == 0 || w >= move.walks) continue;
    const Src* src = args.sources[w - 1] + at[w];
    if (move.aligned[w]) load_run(runs[w], src);
    else EACH(i, WIDTH) if (i < count) runs[w][i] = float(src[i * move.column_steps[w]]);
  }
  for (int link = 0; link < move.links; ++link) {
    float other[WIDTH];
    EACH(i, WIDTH) other[i] = move.values[link];
    EACH(w, WALKS) if (w > 1 && w == move.taken[link]) EACH(i, WIDTH) other[i] = runs[w][i];
    apply(move.functions[link], runs[1], other);
  }
  if (move.aligned[0]) store_run(args.dst + at[0], runs[1]);
  else EACH(i, WIDTH) if (i < count) args.dst[at[0] + i] = Dst(runs[1][i]);
}
