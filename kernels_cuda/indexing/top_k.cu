// This kernel is one stage of finding the best `k` elements of each line. A stage writes sorted
// runs, each with the best of `span` elements. The stage that has one run for a line writes `dst`.
//
// Tiling, by stage:
//   HEAP     A thread keeps a run's best elements in a heap. It suits short or strided lines.
//   BITONIC  A block sorts up to TILE elements in shared memory.
//   TREE     `lanes` threads find a run's one best element.
//   MERGE    A thread takes an entry of the last stage, and ranks it among FAN_IN runs by bisection.
//
// Contract: blocks are a power of two of at most TILE threads. Indices come from positions alone,
// so whatever the data, they are in range or -1.
#include "common/elements.cuh"

using Bits = BITS;
using Key = KEY;
struct alignas(2 * sizeof(Key)) Entry {
  Key key;
  unsigned place;  // in the order in which the line is read
};
constexpr Key WORST = ~0ull >> (65 - 8 * sizeof(Key)), MAGNITUDES = ~0ull >> (65 - 8 * sizeof(Bits));

#from opkernels._kernels.indexing.top_k import Arguments, STAGES, TILE, FAN_IN

inline bool precedes(Entry a, Entry b) { return a.key < b.key || (a.key == b.key && a.place < b.place); }

// This is run `number` of the line at (outer, inner).
struct Run {
  const Arguments& args;
  Index outer, inner, number;

  Index first() const { return number * args.span; }
  Index count() const { return min(args.span, args.size - first()); }
  Index length() const { return min(args.k, count()); }
  Entry* entries() const {
    const Index run = (outer * args.inner + inner) * args.runs + number;
    return args.workspace + args.write_at + run * min(args.k, args.span);
  }
  Index index_of(Index place) const { return args.keys.backwards ? args.size - 1 - place : place; }

  Entry read(Index i) const {
    const Keys& keys = args.keys;
    const Index index = index_of(first() + i);
    const Key bits = args.src[(outer * args.size + index) * args.inner + inner];
    const Key magnitude = bits & MAGNITUDES;
    Key key = (keys.infinity && bits < 0 ? -magnitude : bits) ^ Key(keys.flip);
    if (keys.infinity && magnitude > Key(keys.infinity)) key = index ? keys.nan : keys.first_nan;
    return {key, unsigned(first() + i)};
  }

  void write(Index rank, Entry entry) const {
    if (args.runs > 1) entries()[rank] = entry;
    else
      args.dst[(outer * args.k + rank) * args.inner + inner] =
          entry.key > args.keys.bound ? -1 : index_of(entry.place);
  }
};

inline Run run_of(const Arguments& args, Index item) {
  const Index inner = unravel(item, args.inner), number = unravel(item, args.runs);
  return {args, item, inner, number};
}

// Put `entry` in the place of the root, in a heap whose root is its worst entry.
inline void replace_root(Entry* heap, Index length, Entry entry) {
  Index at = 0;
  for (Index child = 1; child < length; at = child, child = 2 * at + 1) {
    child += child + 1 < length && precedes(heap[child], heap[child + 1]);
    if (!precedes(entry, heap[child])) break;
    heap[at] = heap[child];
  }
  heap[at] = entry;
}

inline void by_heap(const Arguments& args) {
  if (global_index() >= args.lines * args.runs) return;
  const Run run = run_of(args, global_index());
  const Index length = run.length(), count = run.count();
  Entry worst = {WORST, ~0u};
  if (length == 1) {
#pragma unroll 4
    for (Index i = 0; i < count; ++i)
      if (const Entry entry = run.read(i); precedes(entry, worst)) worst = entry;
    return run.write(0, worst);
  }
  Entry* heap = run.entries();
  for (Index i = 0; i < length; ++i) heap[i] = worst;
  for (Index i = 0; i < count; ++i)
    if (const Entry entry = run.read(i); precedes(entry, worst))
      replace_root(heap, length, entry), worst = heap[0];
  for (Index rank = length - 1; rank >= 0; --rank) {
    worst = heap[0];
    replace_root(heap, rank, heap[rank]);
    run.write(rank, worst);
  }
}

inline void by_bitonic_sort(const Arguments& args, Entry* tile) {
  const Run run = run_of(args, blockIdx.x);
  const int span = args.span, count = run.count();
  for (int i = threadIdx.x; i < span; i += blockDim.x) tile[i] = i < count ? run.read(i) : Entry{WORST, ~0u};
  for (int width = 2; width <= span; width *= 2)
    for (int step = width / 2; step; step /= 2) {
      __syncthreads();
      for (int pair = threadIdx.x; pair < span / 2; pair += blockDim.x) {
        const int i = 2 * pair - (pair & (step - 1));
        const Entry a = tile[i], b = tile[i + step];
        if (precedes(b, a) == !(i & width)) tile[i] = b, tile[i + step] = a;
      }
    }
  __syncthreads();
  for (int i = threadIdx.x; i < run.length(); i += blockDim.x) run.write(i, tile[i]);
}

inline void by_tree(const Arguments& args, Entry* tile) {
  Index item = global_index();
  const int lane = unravel(item, args.lanes);
  const Run run = run_of(args, item);
  const int count = item < args.lines * args.runs ? run.count() : 0;
  Entry best = {WORST, ~0u};
#pragma unroll 4
  for (int i = lane; i < count; i += args.lanes)
    if (const Entry entry = run.read(i); precedes(entry, best)) best = entry;
  for (int step = args.lanes / 2; step; step /= 2) {
    if (lane >= step && lane < 2 * step) tile[threadIdx.x] = best;
    __syncthreads();
    if (lane < step && precedes(tile[threadIdx.x + step], best)) best = tile[threadIdx.x + step];
  }
  if (count && !lane) run.write(0, best);
}

inline void merge(const Arguments& args) {
  const Index span = args.span / FAN_IN, runs = (args.size + span - 1) / span, pitch = min(args.k, span);
  Index line = global_index();
  Index rank = unravel(line, pitch);
  const Index own = unravel(line, runs), first = own - own % FAN_IN;
  if (line >= args.lines || own * span + rank >= args.size) return;
  const Entry* entries = args.workspace + args.read_at + line * runs * pitch;
  const Entry entry = entries[own * pitch + rank];
  // Of equal keys, those of an earlier run come first.
  for (Index other = first; other < min(first + FAN_IN, runs) && rank < args.k; ++other) {
    Index low = 0, high = other == own ? 0 : min(pitch, args.size - other * span);
    while (low < high) {
      const Index middle = (low + high) / 2;
      const Key key = entries[other * pitch + middle].key;
      if (key < entry.key || (key == entry.key && other < own)) low = middle + 1;
      else high = middle;
    }
    rank += low;
  }
  const Index inner = unravel(line, args.inner);
  if (rank < args.k) Run{args, line, inner, own / FAN_IN}.write(rank, entry);
}

extern "C" __global__ void top_k(const __grid_constant__ Arguments args) {
  __shared__ Entry tile[TILE];
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (args.stage == HEAP) by_heap(args);
  else if (args.stage == BITONIC) by_bitonic_sort(args, tile);
  else if (args.stage == TREE) by_tree(args, tile);
  else merge(args);
}
