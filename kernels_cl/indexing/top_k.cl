// This kernel is one stage of finding the best `k` elements of each line. A stage writes sorted
// runs, each with the best of `span` elements. The stage that has one run for a line writes `dst`.
//
// Tiling, by STAGE:
//   HEAP     A work-item keeps a run's best elements in a heap. It suits a CPU, and short lines.
//   BITONIC  A work-group sorts up to TILE elements in local memory.
//   TREE     `lanes` work-items find a run's one best element.
//   MERGE    A work-item takes an entry of the last stage, and ranks it among FAN_IN runs by bisection.
//
// Contract: work-groups are a power of two of at most GROUP. Indices come from positions alone, so
// whatever the data, they are in range or -1.
#include "indexing/indexing.clh"

typedef BITS Bits;
typedef KEY Key;
typedef struct {
  Key key;
  uint place;  // in the order in which the line is read
} Entry;
#define MAGNITUDES ((Key)(~0ul >> (65 - 8 * sizeof(Bits))))
#define NO_ENTRY ((Entry){(Key)(~0ul >> (65 - 8 * sizeof(Key))), ~0u})

#from opkernels._kernels.indexing.family import GROUP
#from opkernels._kernels.indexing.top_k import Arguments, STAGES, TILE, FAN_IN

INLINE bool precedes(Entry a, Entry b) { return a.key < b.key || (a.key == b.key && a.place < b.place); }

// A run covers `count` elements of its line from `first` on, and keeps `length` of them.
typedef struct {
  constant Arguments* args;
  global long* dst;
  global Entry* entries;
  global const Bits* src;
  long first, count, length;
} Run;

INLINE Run run_of(constant Arguments* a, global long* dst, global Entry* workspace, global const Bits* src,
                  long outer, long inner, long number) {
  const long first = number * a->span, count = min(a->span, a->size - first);
  workspace += a->write_at + ((outer * a->inner + inner) * a->runs + number) * min(a->k, a->span);
  dst += outer * a->k * a->inner + inner, src += outer * a->size * a->inner + inner;
  return (Run){a, dst, workspace, src, first, count, min(a->k, count)};
}

INLINE long index_of(constant Arguments* a, long place) { return a->keys.backwards ? a->size - 1 - place : place; }

INLINE Entry read_entry(const Run* run, long i) {
  constant Keys* keys = &run->args->keys;
  const long index = index_of(run->args, run->first + i);
  const Key bits = run->src[index * run->args->inner], magnitude = bits & MAGNITUDES;
  Key key = (keys->infinity && bits < 0 ? -magnitude : bits) ^ (Key)keys->flip;
  if (keys->infinity && magnitude > (Key)keys->infinity) key = index ? keys->nan : keys->first_nan;
  return (Entry){key, run->first + i};
}

INLINE void write_entry(const Run* run, long rank, Entry entry) {
  constant Arguments* a = run->args;
  if (a->runs > 1) run->entries[rank] = entry;
  else run->dst[rank * a->inner] = entry.key > a->keys.bound ? -1 : index_of(a, entry.place);
}

// Put `entry` in the place of the root, in a heap whose root is its worst entry.
INLINE void replace_root(global Entry* heap, long length, Entry entry) {
  long at = 0;
  for (long child = 1; child < length; at = child, child = 2 * at + 1) {
    child += child + 1 < length && precedes(heap[child], heap[child + 1]);
    if (!precedes(entry, heap[child])) break;
    heap[at] = heap[child];
  }
  heap[at] = entry;
}

kernel void top_k(ARRAY(long, dst), ARRAY(uchar, scratch), ARRAY(const Bits, src), constant Arguments* a) {
  global Entry* workspace = WORKSPACE_OF(Entry, scratch);
  dst += dst_at, src += src_at;
#if STAGE == MERGE
  const long span = a->span / FAN_IN, runs = (a->size + span - 1) / span, pitch = min(a->k, span);
  long line = get_global_id(0), rank = unravel(&line, pitch);
  const long own = unravel(&line, runs), first = own - own % FAN_IN;
  if (line >= a->lines || own * span + rank >= a->size) return;
  global const Entry* entries = workspace + a->read_at + line * runs * pitch;
  const Entry entry = entries[own * pitch + rank];
  // Of equal keys, those of an earlier run come first.
  for (long other = first; other < min(first + FAN_IN, runs) && rank < a->k; ++other) {
    long low = 0, high = other == own ? 0 : min(pitch, a->size - other * span);
    while (low < high) {
      const long middle = (low + high) / 2;
      const Key key = entries[other * pitch + middle].key;
      if (key < entry.key || (key == entry.key && other < own)) low = middle + 1;
      else high = middle;
    }
    rank += low;
  }
  const long inner = unravel(&line, a->inner);
  const Run run = run_of(a, dst, workspace, src, line, inner, own / FAN_IN);
  if (rank < a->k) write_entry(&run, rank, entry);
#else
  const int id = get_local_id(0), group = get_local_size(0);
  long item = STAGE == BITONIC ? get_group_id(0) : get_global_id(0);
  const int lane = STAGE == TREE ? unravel(&item, a->lanes) : 0;
  const bool exists = item < a->lines * a->runs;
  const long inner = unravel(&item, a->inner), number = unravel(&item, a->runs);
  const Run run = run_of(a, dst, workspace, src, item, inner, number);
#endif

#if STAGE == HEAP
  if (!exists) return;
  Entry worst = NO_ENTRY;
  for (long i = 0; i < run.length; ++i) run.entries[i] = worst;
  for (long i = 0; i < run.count; ++i) {
    const Entry entry = read_entry(&run, i);
    if (!precedes(entry, worst) || entry.key > a->keys.bound) continue;
    if (run.length > 1) replace_root(run.entries, run.length, entry);
    worst = run.length > 1 ? run.entries[0] : entry;
  }
  for (long rank = run.length - 1; rank > 0; --rank) {
    replace_root(run.entries, rank, run.entries[rank]);
    write_entry(&run, rank, worst);
    worst = run.entries[0];
  }
  write_entry(&run, 0, worst);
#elif STAGE == BITONIC
  local Key keys[TILE];
  local uint places[TILE];
  const int span = a->span;
  for (int i = id; i < span; i += group) {
    const Entry entry = i < run.count ? read_entry(&run, i) : NO_ENTRY;
    keys[i] = entry.key, places[i] = entry.place;
  }
  for (int width = 2; width <= span; width *= 2)
    for (int step = width / 2; step; step /= 2) {
      barrier(CLK_LOCAL_MEM_FENCE);
      for (int pair = id; pair < span / 2; pair += group) {
        const int i = 2 * pair - (pair & (step - 1)), j = i + step;
        const Entry x = {keys[i], places[i]}, y = {keys[j], places[j]};
        if (precedes(y, x) == !(i & width)) keys[i] = y.key, places[i] = y.place, keys[j] = x.key, places[j] = x.place;
      }
    }
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int i = id; i < run.length; i += group) write_entry(&run, i, (Entry){keys[i], places[i]});
#elif STAGE == TREE
  local Entry tile[GROUP];
  Entry best = NO_ENTRY;
  for (int i = lane; exists && i < run.count; i += a->lanes) {
    const Entry entry = read_entry(&run, i);
    if (precedes(entry, best)) best = entry;
  }
  tile[id] = best;
  for (int step = a->lanes / 2; step; step /= 2) {
    barrier(CLK_LOCAL_MEM_FENCE);
    if (lane < step && precedes(tile[id + step], tile[id])) tile[id] = tile[id + step];
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  if (exists && !lane) write_entry(&run, 0, tile[id]);
#endif
}
