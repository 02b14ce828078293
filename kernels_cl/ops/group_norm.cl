// This kernel runs one stage of a group norm. opkernels/_kernels/norm/problem.py defines the stages.
//
// Tiling: in MOMENTS and APPLY, a work-item has a run of WIDTH channels in a chunk of pixels. In
// FACTORS, a team has one group of one image.
//
// Contract: WIDTH more floats follow `vectors`. The kernel writes all of `dst`.
#from opkernels._kernels.norm.problem import STAGES
#if MODE != APPLY
#undef DST
#define DST Float32
#endif
#include "common/teams.clh"

#from opkernels._kernels.norm.accelerators import GroupArguments

INLINE Floats load_floats(global const float* at, long count) {
  if (count >= WIDTH) return LOAD(at);
  float lanes[WIDTH];
  EACH(i, WIDTH) lanes[i] = i < count ? at[i] : 0.0f;
  return LOAD(lanes);
}

kernel void group_norm(RESULT(dst), INPUT(src), global const float* last, long last_at,
                       global const float* vectors, constant GroupArguments* s) {
  const long columns = s->columns;
  long image = get_global_id(0);
#if MODE == FACTORS
  local float2 exchange[GROUP];
  const long member = unravel(&image, s->team), width = columns / s->groups;
  const long column = unravel(&image, s->groups) * width, items = image < s->images ? s->chunks * width : 0;
  // The first pass estimates the mean, and the second sums the deviations from that estimate.
  float mean = 0;
  float2 sums = 0.0f;
  EACH(pass, 2) {
    mean = sums.x, sums = 0.0f;
    float2 lost = 0.0f;
    for (long item = member; item < items; item += s->team) {
      long chunk = item;
      const long c = column + unravel(&chunk, width);
      global const float* at = last + last_at + 3 * (image * s->chunks + chunk) * columns + c;
      const float pixels = min((long)s->chunk, s->pixels - chunk * s->chunk), d = at[0] - mean + at[columns];
      const float2 term = (float2)(pixels * d, pixels * d * d + at[2 * columns]) - lost, next = sums + term;
      lost = (next - sums) - term, sums = next;  // This is Kahan summation.
    }
    TEAM_REDUCE(sums, s->team, 1, PLUS, exchange)
    sums /= (float)(s->pixels * width);
  }
  const float variance = sums.y - sums.x * sums.x, norm = sqrt(MAXIMUM_OF(variance, 0.0f) + s->epsilon);
  for (long c = column + member; items && c < column + width; c += s->team) {
    global float* at = dst + dst_at + 3 * image * columns + c;
    const float gain = vectors[c] / norm;
    at[0] = mean, at[columns] = gain, at[2 * columns] = vectors[columns + c] - sums.x * gain;
  }
#else
  const long column = unravel(&image, (columns + WIDTH - 1) / WIDTH) * WIDTH, left = columns - column;
  const long chunk = unravel(&image, s->chunks), pixel = chunk * s->chunk;
  const long start = (image * s->pixels + pixel) * columns + column;
  const int count = min((long)s->chunk, s->pixels - pixel);
  if (image >= s->images) return;
#if MODE == MOMENTS
  Floats planes[3] = {load_run(src, src_at + start, 1, left), (Floats)0.0f, (Floats)0.0f};
  for (int n = 1; n < count; ++n) {  // This is Welford's update.
    const Floats x = load_run(src, src_at + start + n * columns, 1, left) - planes[0], step = x - planes[1];
    planes[1] += step * (1.0f / (n + 1));
    planes[2] += step * (x - planes[1]);
  }
  EACH(p, 3) store_run(planes[p], dst, dst_at + (3 * (image * s->chunks + chunk) + p) * columns + column, left);
#else
  Floats planes[3];
  EACH(p, 3) planes[p] = load_floats(last + last_at + (3 * image + p) * columns + column, left);
  const Floats slopes = LOAD(vectors + 2 * columns + column);
  for (int n = 0; n < count; ++n) {
    const Floats y = (load_run(src, src_at + start + n * columns, 1, left) - planes[0]) * planes[1] + planes[2];
    store_run(apply_activation(s->activation, y, slopes), dst, dst_at + start + n * columns, left);
  }
#endif
#endif
}
