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
#include "ops/prescale.clh"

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
  local int flag;
  const long member = unravel(&image, s->team), width = columns / s->groups;
  const long column = unravel(&image, s->groups) * width, items = image < s->images ? s->chunks * width : 0;
  // Starting from the first value makes a constant group's mean exact.
  float mean = items ? last[last_at + 3 * image * s->chunks * columns + column] : 0, prescale = 1, excess = 0, norm = 0;
  // Pass 0 estimates the mean, and pass 1 sums the deviations from that estimate. If the moments'
  // squares may be lost, pass 2 does so again from the source, with a prescale.
  for (int pass = 0; pass < 3; ++pass) {
    if (pass == 1) mean += excess;
    if (pass == 2 && !any_in_group((prescale = PRESCALE_FOR(norm)) != 1, &flag)) break;
    float2 sums = 0.0f, lost = 0.0f;
    const long count = items && prescale != 1 ? s->pixels * width : items;
    for (long item = member; item < count; item += s->team) {
      long row = item;  // This becomes a chunk, or a pixel if there is a prescale.
      const long c = column + unravel(&row, width);
      float2 term;
      if (prescale == 1) {
        global const float* at = last + last_at + 3 * (image * s->chunks + row) * columns + c;
        const float pixels = min((long)s->chunk, s->pixels - row * s->chunk), d = at[0] - mean + at[columns];
        term = (float2)(pixels * d, pixels * d * d + at[2 * columns]) - lost;
      } else {
        const float d = (WIDEN_ONE(SRC, src[src_at + (image * s->pixels + row) * columns + c]) - mean) * prescale;
        term = (float2)(d, d * d) - lost;
      }
      const float2 next = sums + term;
      lost = (next - sums) - term, sums = next;  // This is Kahan summation.
    }
    TEAM_REDUCE(sums, s->team, 1, PLUS, exchange)
    sums /= (float)(s->pixels * width), excess = sums.x;
    const float variance = sums.y - excess * excess;
    norm = sqrt(MAXIMUM_OF(variance, 0.0f) + s->epsilon * prescale * prescale);
  }
  for (long c = column + member; items && c < column + width; c += s->team) {
    global float* at = dst + dst_at + 3 * image * columns + c;
    const float gain = vectors[c] / norm;
    at[0] = mean, at[columns] = gain * prescale, at[2 * columns] = vectors[columns + c] - excess * gain;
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
