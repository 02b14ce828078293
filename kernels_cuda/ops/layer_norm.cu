// This kernel runs layer normalisation and its relatives on the rows of a matrix.
//
// Tiling: a row goes to a team, which is part of a warp for a short row. Each thread keeps RUNS runs
// of WIDTH elements in its registers, so the row is read once. A LONG row is read again in each pass.
// A layer norm's first pass estimates the mean. Its second sums the deviations as well as their
// squares, which corrects the estimate, so that nothing cancels.
//
// Contract: WIDTH divides `columns`. A team that is larger than a warp is a whole block. The kernel
// writes all of `dst`.
#include "ops/prescale.cuh"

#from opkernels._kernels.norm.problem import KINDS
#from opkernels._kernels.norm.accelerators import LayerArguments

constexpr int EARLY_BLOCKS = 256;

extern "C" __global__ void layer_norm(const __grid_constant__ LayerArguments args) {
  const Index row = team_index(args.team), start = row * args.columns;
  const Index end = row < args.rows ? args.columns : 0;
  const int first = team_member(args.team) * WIDTH, step = args.team * WIDTH;
  float held[RUNS][WIDTH];

  // Calls `use(column, run)` for each of this thread's runs.
  const auto each_run = [&](bool load, auto use) {
    Index column = first;
    do {
      if (load) {
        Words<Src, WIDTH> loaded[RUNS];
        EACH(r, RUNS)
          loaded[r] = load_if<WIDTH>(args.src + start + column + r * step, column + r * step < end);
        EACH(r, RUNS) EACH(i, WIDTH) held[r][i] = float(loaded[r][i]);
      }
      EACH(r, RUNS) if (column + r * step < end) use(column + r * step, held[r]);
      column += RUNS * step;
    } while (LONG && column < end);
  };

  // A prefetch is slow, and only the first blocks find the cache cold.
  EACH(r, RUNS) if (blockIdx.x < EARLY_BLOCKS && threadIdx.x < args.team && first + r * step < end)
    EACH(v, 2) prefetch_line(args.vectors + v * args.columns + first + r * step);
  let_next_kernel_start();
  wait_for_previous_kernel();

  float mean[1] = {};
  if (MODE == LAYER) {
    // Starting from the first value makes a constant row's mean exact.
    const float pivot = end ? float(args.src[start]) : 0;
    each_run(true, [&](Index, const float (&x)[WIDTH]) {
      float sum = 0;
      EACH(i, WIDTH) sum += x[i] - pivot;
      mean[0] += sum;
    });
    team_sum(mean, args.team);
    mean[0] = mean[0] * args.weight + pivot;
  }
  const bool floored = MODE == L1 || MODE == L2;
  float excess, norm;
  const auto measure = [&](bool load, float prescale) {
    float sums[2] = {};
    each_run(load, [&](Index, const float (&x)[WIDTH]) {
      float sum = 0, size = 0;
      EACH(i, WIDTH) {
        const float d = (x[i] - mean[0]) * prescale;
        sum += d, size += MODE == L1 ? fabsf(d) : d * d;
      }
      sums[0] += sum, sums[1] += size;
    });
    team_sum(sums, args.team);
    excess = MODE == LAYER ? sums[0] * args.weight : 0;
    const float spread = sums[1] * args.weight - excess * excess, epsilon = args.epsilon * prescale;
    norm = floored ? maximum(MODE == L1 ? spread : sqrtf(spread), epsilon)
                   : sqrtf(maximum(spread, 0) + epsilon * prescale);
  };
  measure(LONG || MODE != LAYER, 1);
  const float prescale = prescale_for(norm);
  if (__any_sync(~0u, prescale != 1)) measure(LONG, prescale);
  const float gain = floored && norm == 0 ? 0 : 1 / norm;
  each_run(LONG, [&](Index column, const float (&x)[WIDTH]) {
    float scale[WIDTH], y[WIDTH];
    load_run(scale, args.vectors + column);
    load_run(y, args.vectors + args.columns + column);
    EACH(i, WIDTH) y[i] += ((x[i] - mean[0]) * prescale - excess) * gain * scale[i];
    store_run(args.dst + start + column, y);
  });
}
