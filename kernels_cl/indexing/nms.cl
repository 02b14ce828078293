// This kernel suppresses overlapping boxes, which are of type SRC, or of float64 if DOUBLE.
//
// Tiling: a work-group takes one class of one image, a candidate for each work-item at a time. Each
// tests its candidate against the boxes kept so far. The survivors are then kept in turn, and each
// is tested against the later ones. On a CPU, a work-group is one work-item.
//
// Contract: work-groups have at most GROUP work-items. The kernel writes all of `dst`.
#include "indexing/indexing.clh"

#ifdef DOUBLE
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double Stored;
typedef double Number;
typedef double4 Box;  // the low corner, and the high corner
#define NUMBER_OF(bits) as_double(bits)
#define READ_BOX(pointer) LOAD(pointer)
#else
typedef Src Stored;
typedef float Number;
typedef float4 Box;
#define NUMBER_OF(bits) as_float((int)bits)
#define READ_BOX(pointer) WIDEN(SRC, LOAD(pointer))
#endif
#define SYNCHRONIZE() if (GROUP > 1) barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
// A fused product would round otherwise than the other devices do.
#pragma OPENCL FP_CONTRACT OFF

#from opkernels._kernels.indexing.nms import Arguments, FORMATS

INLINE Box corners_of(int format, Box box) {
  if (format == CENTRED) return (Box)(box.lo - box.hi / 2, box.lo + box.hi / 2);
  if (format == CORNERS) return (Box)(box.lo > box.hi ? box.hi : box.lo, box.lo > box.hi ? box.lo : box.hi);
  return box;
}

INLINE bool overlaps(Box a, Box b, Number limit) {
  const Number width = (a.z < b.z ? a.z : b.z) - (a.x > b.x ? a.x : b.x);
  const Number height = (a.w < b.w ? a.w : b.w) - (a.y > b.y ? a.y : b.y);
  const Number shared = (width > 0) & (height > 0) ? width * height : 0;
  if (shared == 0 && limit >= 0) return false;
  const Number whole = (a.z - a.x) * (a.w - a.y) + (b.z - b.x) * (b.w - b.y) - shared;
  if (!(whole > 0 && isfinite(whole) && limit > 0)) return shared / whole > limit;
  // OpenCL's division may be off by 2.5 ulp, which would decide ties otherwise than the other
  // devices do. The rounded quotient exceeds the limit if the exact one does by over half an ulp.
  return fma(-limit, whole, shared) > (nextafter(limit, (Number)INFINITY) - limit) / 2 * whole;
}

kernel void nms(ARRAY(long, dst), ARRAY(uchar, scratch), ARRAY(const Stored, boxes), ARRAY(const long, order),
                constant Arguments* args) {
  local Box candidates[GROUP];
  local int alive[GROUP], ended;
  constant Sizes* s = &args->sizes;
  const long line = get_group_id(0);
  const int id = get_local_id(0), group = GROUP > 1 ? get_local_size(0) : 1;
  const Number limit = NUMBER_OF(args->limit);
  global Box* kept = WORKSPACE_OF(Box, scratch) + line * s->most;
  boxes += boxes_at + line / s->classes * s->count * 4, dst += dst_at + line * s->most;
  long count = 0;
  bool is_done = false;
  for (long first = 0; !is_done; first += group) {
    const long index = first + id < s->count ? order[order_at + line * s->count + first + id] : -1;
    const bool exists = index >= 0 && index < s->count;
    const Box box = exists ? corners_of(s->format, READ_BOX(boxes + 4 * index)) : (Box)0;
    bool survives = exists;
    for (long i = 0; survives && i < count; ++i) survives = !overlaps(kept[i], box, limit);
    candidates[id] = box, alive[id] = survives;
    if (id == group - 1) ended = !exists;
    const int turns = min(s->count - first, (long)group);
    for (int i = 0; i < turns; ++i) {
      SYNCHRONIZE();
      const bool is_kept = alive[i] && count < s->most;
      if (is_kept && id == i) kept[count] = box, dst[count] = line * s->count + index;
      if (is_kept && id > i && alive[id] && overlaps(candidates[i], box, limit)) alive[id] = false;
      count += is_kept;
    }
    SYNCHRONIZE();
    is_done = ended || count == s->most;
    SYNCHRONIZE();
  }
  for (long i = count + id; i < s->most; i += group) dst[i] = -1;
}
