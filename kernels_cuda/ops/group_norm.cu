// This kernel runs one stage of a group norm. opkernels/_kernels/norm/problem.py defines the stages.
//
// Tiling: in MOMENTS and APPLY, a thread has a run of WIDTH channels in a chunk of pixels, and loads
// BATCH pixels at once. In FACTORS, a team has one group of one image.
//
// Contract: WIDTH divides `columns`. A team that is larger than a warp is a whole block. The kernel
// writes all of `dst`.
#include "ops/prescale.cuh"

#from opkernels._kernels.norm.problem import STAGES
#from opkernels._kernels.norm.accelerators import GroupArguments

constexpr int BATCH = MODE == MOMENTS ? 8 : 4;

// Calls `use(i, run)` for each of `count` pixels.
template <typename Use>
inline void each_pixel(const Src* src, Index columns, int count, Use use) {
  for (int first = 0; first < count; first += BATCH) {
    Words<Src, WIDTH> loaded[BATCH];
    EACH(b, BATCH) loaded[b] = load_if<WIDTH>(src + (first + b) * columns, first + b < count);
    EACH(b, BATCH) if (first + b < count) use(first + b, loaded[b]);
  }
}

inline void factors(const GroupArguments& args) {
  Index image = team_index(args.team);
  const Index width = args.columns / args.groups, column = unravel(image, args.groups) * width;
  const Index items = image < args.images ? args.chunks * width : 0;
  const int member = team_member(args.team);
  // The first pass estimates the mean, and the second sums the deviations from that estimate.
  // Starting from the first value makes a constant group's mean exact.
  float mean = items ? args.last[3 * image * args.chunks * args.columns + column] : 0, excess = 0, squares = 0;
  for (int pass = 0; pass < 2; ++pass) {
    mean += excess;
    float sums[2] = {};
#pragma unroll 4
    for (Index item = member; item < items; item += args.team) {
      Index chunk = item;
      const Index c = column + unravel(chunk, width);
      const float* at = args.last + 3 * (image * args.chunks + chunk) * args.columns + c;
      const float pixels = min((Index)args.chunk, args.pixels - chunk * args.chunk);
      const float d = at[0] - mean + at[args.columns];
      sums[0] += pixels * d, sums[1] += pixels * d * d + at[2 * args.columns];
    }
    team_sum(sums, args.team);
    excess = sums[0] / (args.pixels * width), squares = sums[1] / (args.pixels * width);
  }
  float norm = sqrtf(maximum(squares - excess * excess, 0) + args.epsilon);
  const float prescale = prescale_for(norm);
  if (__any_sync(~0u, prescale != 1)) {  // The moments' squares may be lost, so this reads the source.
    double totals[2] = {};
    for (Index item = member; items && prescale != 1 && item < args.pixels * width; item += args.team) {
      Index pixel = item;
      const Index c = column + unravel(pixel, width);
      const double d = (float(args.src[(image * args.pixels + pixel) * args.columns + c]) - mean) * prescale;
      totals[0] += d, totals[1] += d * d;
    }
    float sums[2] = {float(totals[0] / (args.pixels * width)), float(totals[1] / (args.pixels * width))};
    team_sum(sums, args.team);
    if (prescale != 1) {
      excess = sums[0];
      norm = sqrtf(maximum(sums[1] - excess * excess, 0) + args.epsilon * prescale * prescale);
    }
  }
  for (Index c = column + member; items && c < column + width; c += args.team) {
    float* at = (float*)args.dst + 3 * image * args.columns + c;
    const float gain = args.vectors[c] / norm;
    at[0] = mean, at[args.columns] = gain * prescale;
    at[2 * args.columns] = args.vectors[args.columns + c] - excess * gain;
  }
}

extern "C" __global__ void group_norm(const __grid_constant__ GroupArguments args) {
  Index image = global_index();
  const Index columns = args.columns, column = unravel(image, columns / WIDTH) * WIDTH;
  const Index chunk = unravel(image, args.chunks), pixel = chunk * args.chunk;
  const Index start = (image * args.pixels + pixel) * columns + column;
  const int count = min((Index)args.chunk, args.pixels - pixel);
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (MODE == FACTORS) return factors(args);
  if (image >= args.images) return;

#if MODE == MOMENTS
  float pivot[WIDTH], mean[WIDTH] = {}, squares[WIDTH] = {};
  load_run(pivot, args.src + start);
  each_pixel(args.src + start, columns, count, [&](int n, const Words<Src, WIDTH>& run) {
    const float share = fast_reciprocal(n + 1);
    EACH(i, WIDTH) {  // This is Welford's update.
      const float x = float(run[i]) - pivot[i], step = x - mean[i];
      mean[i] += step * share;
      squares[i] += step * (x - mean[i]);
    }
  });
  float* dst = (float*)args.dst + 3 * (image * args.chunks + chunk) * columns + column;
  store_run(dst, pivot), store_run(dst + columns, mean), store_run(dst + 2 * columns, squares);
#elif MODE == APPLY
  float planes[3][WIDTH], slopes[WIDTH];
  EACH(p, 3) load_run(planes[p], args.last + (3 * image + p) * columns + column);
  load_run(slopes, args.vectors + 2 * columns + column);
  each_pixel(args.src + start, columns, count, [&](int n, const Words<Src, WIDTH>& run) {
    float y[WIDTH];
    EACH(i, WIDTH) y[i] = (float(run[i]) - planes[0][i]) * planes[1][i] + planes[2][i];
    apply_activation(args.activation, y, [&](int i) { return slopes[i]; });
    store_run((Dst*)args.dst + start + n * columns, y);
  });
#endif
}
