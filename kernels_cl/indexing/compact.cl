// This kernel compacts an array into a counted list, in two launches.
//
// Tiling: a work-item takes `chunk` consecutive elements. The first launch counts each work-group's
// items. In the second, a work-group sums the counts before its own, and a scan gives each work-item
// its position.
//
// Contract: work-groups have at most GROUP work-items. The second launch writes all of `dst`.
#include "indexing/indexing.clh"

#from opkernels._kernels.indexing.compact import Arguments

// Return the sum of the values of the group's earlier work-items, and set `*total` to the sum of all.
INLINE long scan(long value, long* total, local long* sums) {
  if (GROUP == 1) return *total = value, 0;
  const int id = get_local_id(0);
  sums[id] = value;
  for (int step = 1; step < get_local_size(0); step *= 2) {
    barrier(CLK_LOCAL_MEM_FENCE);
    const long earlier = id >= step ? sums[id - step] : 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    sums[id] += earlier;
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  *total = sums[get_local_size(0) - 1];
  return sums[id] - value;
}

kernel void compact(ARRAY(long, dst), ARRAY(uchar, scratch), ARRAY(const WORD, src), constant Arguments* args) {
  local long sums[3][GROUP];
  constant Sizes* s = &args->sizes;
  global long* counts = WORKSPACE_OF(long, scratch);
  const long first = get_global_id(0) * s->chunk, end = min(first + s->chunk, s->elements);
  long count = 0, before = 0, total = 0;
  for (long i = first; i < end; ++i) count += (src[src_at + i] & s->mask) != s->absent;
  for (int i = get_local_id(0); args->writes && i < s->groups; i += get_local_size(0))
    total += counts[i], before += i < get_group_id(0) ? counts[i] : 0;
  long at = scan(count, &count, sums[0]);
  scan(before, &before, sums[1]), scan(total, &total, sums[2]);
  if (!args->writes) {
    if (!get_local_id(0)) counts[get_group_id(0)] = count;
    return;
  }
  at += before;
  for (long i = first; i < end; ++i) {
    const long word = src[src_at + i];
    if ((word & s->mask) != s->absent && at < total) dst[dst_at + at++] = s->values ? word : i;
    if (i >= total) dst[dst_at + i] = 0;
  }
  if (!get_global_id(0)) dst[dst_at + s->elements] = total;
}
