// This kernel computes batched matrix products on a GPU.
//
// Tiling: a work-group computes BM rows by BN columns of one product, and a work-item 4 by 4. In
// each step, the group packs BK of the depth of both operands into local memory, depth-major.
// Neighbouring work-items read along an operand's lines, so the loads coalesce however it lies. The
// next step is fetched into registers while the current one is multiplied.
//
// Contract: BM equals BN. The kernel reads nothing outside `a` and `b`, and writes all of `dst`.
#include "gemm/matmul.clh"

#define ITEMS (BM * BN / 16)
#define LOADS (BM * BK / ITEMS)
#define PITCH (BM / 4 + 1)  // in vectors; it is odd, to avoid bank conflicts down a column

// Returns the place of a work-item's i-th element in a step: its row or column, and its depth.
INLINE int2 place(Matrix matrix, int i) {
  const int at = get_local_id(0) + i * ITEMS;
  return matrix.along_depth ? (int2)(at / BK, at % BK) : (int2)(at % BM, at / BM);
}

INLINE void fetch(float values[LOADS], global const Src* src, long start, Matrix matrix, int count,
                  long k, long depth) {
  EACH(i, LOADS) {
    const int2 at = place(matrix, i);
    const long offset = at.x * outer_stride(matrix) + (k + at.y) * depth_stride(matrix);
    values[i] = at.x < count && k + at.y < depth ? load_one(src, start + offset) : 0.0f;
  }
}

INLINE void stage(const float values[LOADS], Matrix matrix, local float4* staged) {
  EACH(i, LOADS) {
    const int2 at = place(matrix, i);
    ((local float*)staged)[at.y * PITCH * 4 + at.x] = values[i];
  }
}

kernel __attribute__((reqd_work_group_size(ITEMS, 1, 1))) void matmul_gpu(
    RESULT(dst), INPUT(a), INPUT(b), const Arguments args) {
  local float4 staged_a[BK * PITCH], staged_b[BK * PITCH];
  const Product p = args.product;
  const Tile tile = locate(&args, get_group_id(0));
  const int down = get_local_id(0) / (BN / 4), across = get_local_id(0) % (BN / 4);
  float next_a[LOADS], next_b[LOADS];
  float4 acc[4], totals[4];
  EACH(i, 4) acc[i] = totals[i] = 0.0f;

  fetch(next_a, a, a_at + tile.a, p.a, tile.rows, 0, p.depth);
  fetch(next_b, b, b_at + tile.b, p.b, tile.columns, 0, p.depth);
  for (long k = BK; k < p.depth + BK; k += BK) {
    barrier(CLK_LOCAL_MEM_FENCE);
    stage(next_a, p.a, staged_a), stage(next_b, p.b, staged_b);
    fetch(next_a, a, a_at + tile.a, p.a, tile.rows, k, p.depth);
    fetch(next_b, b, b_at + tile.b, p.b, tile.columns, k, p.depth);
    barrier(CLK_LOCAL_MEM_FENCE);
    EACH(step, BK) {
      const float4 x = staged_a[step * PITCH + down], w = staged_b[step * PITCH + across];
      acc[0] += x.s0 * w, acc[1] += x.s1 * w, acc[2] += x.s2 * w, acc[3] += x.s3 * w;
    }
    if (k % CHUNK == 0) EACH(i, 4) totals[i] += acc[i], acc[i] = 0.0f;
  }

  EACH(i, 4)
    if (4 * down + i < tile.rows)
      store_run((totals[i] + acc[i]) * args.scale, dst,
                dst_at + tile.dst + (4 * down + i) * p.columns + 4 * across,
                tile.columns - 4 * across);
}
