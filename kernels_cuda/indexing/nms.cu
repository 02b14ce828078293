// This kernel suppresses overlapping boxes, which are of type SRC, or of float64 if DOUBLE.
//
// Tiling: a block takes one class of one image, GROUP candidates at a time. Each thread tests its
// candidate against the boxes kept so far. The survivors are then kept in turn, and each is tested
// against the later ones.
//
// Contract: blocks have GROUP threads. The kernel writes all of `dst`.
#include "common/elements.cuh"

#ifdef DOUBLE
using Stored = double;
using Number = double;
#define NUMBER_OF(bits) __longlong_as_double(bits)
#define PRODUCT __dmul_rn
#else
using Stored = Src;
using Number = float;
#define NUMBER_OF(bits) __int_as_float(bits)
#define PRODUCT __fmul_rn  // A fused product would round otherwise than the other devices do.
#endif
struct alignas(16) Box {
  Number x0, y0, x1, y1;
};

#from opkernels._kernels.indexing.nms import Arguments, FORMATS

inline void read_side(int format, const Stored* given, Number& low, Number& high) {
  const Number p = Number(given[0]), q = Number(given[2]);
  if (format == CENTRED) low = p - q / 2, high = p + q / 2;
  else if (format == CORNERS && p > q) low = q, high = p;
  else low = p, high = q;
}

inline bool overlaps(const Box a, const Box b, Number limit) {
  const Number width = (a.x1 < b.x1 ? a.x1 : b.x1) - (a.x0 > b.x0 ? a.x0 : b.x0);
  const Number height = (a.y1 < b.y1 ? a.y1 : b.y1) - (a.y0 > b.y0 ? a.y0 : b.y0);
  const Number shared = width > 0 && height > 0 ? PRODUCT(width, height) : 0;
  if (shared == 0 && limit >= 0) return false;
  return shared / (PRODUCT(a.x1 - a.x0, a.y1 - a.y0) + PRODUCT(b.x1 - b.x0, b.y1 - b.y0) - shared) > limit;
}

extern "C" __global__ void __launch_bounds__(GROUP) nms(const __grid_constant__ Arguments args) {
  __shared__ Box candidates[GROUP];
  __shared__ bool alive[GROUP], ended;
  const Sizes& s = args.sizes;
  const Index line = blockIdx.x;
  const int id = threadIdx.x;
  const Number limit = NUMBER_OF(args.limit);
  const Stored* boxes = args.boxes + blockIdx.x / unsigned(s.classes) * s.count * 4;
  Box* kept = args.kept + line * s.most;
  Index* dst = args.dst + line * s.most;
  let_next_kernel_start();
  wait_for_previous_kernel();
  Index count = 0;
  for (Index first = 0; count < s.most; first += GROUP) {
    const Index index = first + id < s.count ? args.order[line * s.count + first + id] : -1;
    const bool exists = index >= 0 && index < s.count;
    Box box = {};
    if (exists) {
      read_side(s.format, boxes + 4 * index, box.x0, box.x1);
      read_side(s.format, boxes + 4 * index + 1, box.y0, box.y1);
    }
    bool survives = exists;
    for (Index i = 0; survives && i < count; i += 4)
      EACH(j, 4) survives &= !overlaps(kept[min(i + j, count - 1)], box, limit);
    candidates[id] = box, alive[id] = survives;
    if (id == GROUP - 1) ended = !exists;
    __syncthreads();
    const bool is_last = ended;
    for (int i = 0; i < min(s.count - first, Index(GROUP)) && count < s.most; ++i) {
      if (!alive[i]) continue;
      if (id == i) kept[count] = box, dst[count] = line * s.count + index;
      if (id > i && survives && overlaps(candidates[i], box, limit)) alive[id] = survives = false;
      ++count;
      __syncthreads();
    }
    if (is_last) break;
    __syncthreads();
  }
  for (Index i = count + id; i < s.most; i += GROUP) dst[i] = -1;
}
