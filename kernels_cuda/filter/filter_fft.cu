// This kernel runs each stage of a filter by FFT, as opkernels/_kernels/filter/gpu/fft.py lists them.
//
// Tiling: a launch takes a batch of tiles, and a thread takes HELD complex points of one. A sweep runs
// up to four levels of the tree on them, in registers. Near the leaves, a block's points make whole
// subtrees, so it runs several sweeps and exchanges the points through shared memory.
//
// Contract: the host defines THREADS. `tiles` holds the weights' tile, then the batch's, and then two
// ints for each of those. They survey its inputs: the high word of the greatest size, and whether any
// has a fraction.
#include "filter/filter.cuh"

#from opkernels._kernels.filter.gpu.structs import STAGES, Spectra as Arguments
#from opkernels._kernels.filter.gpu.fft import SWEEP_LEVELS

constexpr int LEVELS = SWEEP_LEVELS, HELD = 1 << LEVELS;
constexpr int AHEAD = 8;  // inputs whose loads are in flight together

using Complex = Pack<Real, 2>;
union Shared {
  Complex points[HELD * THREADS];
  Real numbers[2 * HELD][THREADS];  // A thread keeps its own here, where a loop can index them.
};

// Runs the levels from `skipped` on below `node`, or undoes them.
template <bool UNDOES>
inline void transform(Real (&x)[HELD], Real (&y)[HELD], const Real* twiddles, unsigned node, int skipped) {
  EACH(step, LEVELS) {
    const int level = UNDOES ? LEVELS - 1 - step : step, half = HELD / 2 >> level;
    if (level >= skipped) EACH(i, HELD / 2) {
      const int a = i / half * 2 * half + i % half, b = a + half, is_odd = i / half % 2;
      // An odd node's twiddle factor is its even sibling's times the imaginary unit.
      const Complex w = (reinterpret_cast<const Complex*>(twiddles) + (node << level))[i / half - is_odd];
      const Real c = is_odd ? -w.at[1] : w.at[0], s = w.at[!is_odd];
      if (UNDOES) {
        const Real re = x[a] - x[b], im = y[a] - y[b];
        x[a] += x[b], y[a] += y[b], x[b] = re * c + im * s, y[b] = im * c - re * s;
      } else {
        const Real re = x[b] * c - y[b] * s, im = y[b] * c + x[b] * s;
        x[b] = x[a] - re, y[b] = y[a] - im, x[a] += re, y[a] += im;
      }
    }
  }
}

// Returns the index of a thread's point `i`, when its points differ in the four bits from `low` up.
inline unsigned point(unsigned thread, int low, int i) {
  return (thread >> low << low + LEVELS) + (thread & (1u << low) - 1) + (i << low);
}

// A thread writes only the slots that it last read, so one barrier is enough.
inline void exchange(Real (&x)[HELD], Real (&y)[HELD], Shared& memory, int from, int to) {
  const auto slot = [&](int low, int i) -> Complex& {
    const auto swizzled = [](unsigned at) { return at ^ (at >> LEVELS & HELD - 1); };
    return memory.points[swizzled(point(threadIdx.x, low, 0)) ^ swizzled(i << low)];
  };
  EACH(i, HELD) slot(from, i) = {x[i], y[i]};
  __syncthreads();
  EACH(i, HELD) {
    const Complex value = slot(to, i);
    x[i] = value.at[0], y[i] = value.at[1];
  }
}

// A Box is the part of the arrays that one tile covers.
struct Box {
  Index outer, channel;
  int front, top, left;
  Box(const Arguments& args, Index tile) {
    const Arrays& a = args.arrays;
    const auto start = [&](const Axis& axis, int side) {
      const int step = side - axis.taps + 1;
      return unravel(tile, (axis.out + step - 1) / step) * step;
    };
    channel = unravel(tile, a.inner);
    left = start(a.x, args.width), top = start(a.y, args.height), front = start(a.z, args.depth);
    outer = tile;
  }
};

struct Place {
  int z, y, x;
  Place(const Arguments& args, unsigned number) {
    const unsigned line = number / args.width;
    z = line / args.height, y = line - z * args.height, x = number - line * args.width;
  }
};

// A BoxIterator gives the place in the box of each number that a thread holds in the first sweep.
// Those numbers are evenly spaced, so it adds a step with carries instead of dividing.
struct BoxIterator {
  Place at, step;
  BoxIterator(const Arguments& args, unsigned thread) : at(args, thread), step(args, 1u << args.levels - 1 - LEVELS) {}
  Place next(const Arguments& args) {
    const Place here = at;
    at.x += step.x, at.y += step.y, at.z += step.z;
    if (at.x >= args.width) at.x -= args.width, ++at.y;
    if (at.y >= args.height) at.y -= args.height, ++at.z;
    return here;
  }
};

inline void gather_weights(const Arguments& args, Shared& memory, BoxIterator places) {
  const Arrays& a = args.arrays;
#pragma unroll 4
  for (int k = 0; k < 2 * HELD; ++k) {
    const auto [z, y, x] = places.next(args);
    const bool is_tap = z < a.z.taps && y < a.y.taps && x < a.x.taps;
    memory.numbers[k][threadIdx.x] = is_tap ? args.weights[(z * a.y.taps + y) * a.x.taps + x] : 0;
  }
}

inline void gather(const Arguments& args, Shared& memory, BoxIterator places, const Box& box, int* survey) {
  constexpr Index SPARE = -2;  // A tile may have more numbers than its box.
  const Arrays& a = args.arrays;
  int peak = 0, fraction = 0;
#pragma unroll 1
  for (int k = 0; k < 2 * HELD; k += AHEAD) {
    Index offsets[AHEAD];
    Real values[AHEAD];
    EACH(i, AHEAD) {
      const auto [z, y, x] = places.next(args);
      const Index row = find_row(a, box.outer, box.front + z - a.z.before, box.top + y - a.y.before);
      offsets[i] = z < args.depth ? find_input(a, row, box.left + x - a.x.before, box.channel) : SPARE;
    }
    EACH(i, AHEAD) values[i] = input_at(a, args.src, offsets[i]);
    EACH(i, AHEAD) {
      const Real value = memory.numbers[k + i][threadIdx.x] = offsets[i] == SPARE ? 0 : values[i];
      if (GUARDED) peak = max(peak, int(__double_as_longlong(fabs(value)) >> 32) | (value != 0)), fraction |= value != rint(value);
    }
  }
  if (!GUARDED) return;
#pragma unroll
  for (int step = 1; step < 32; step *= 2)
    peak = max(peak, __shfl_xor_sync(~0u, peak, step)), fraction |= __shfl_xor_sync(~0u, fraction, step);
  if (threadIdx.x % 32 == 0) atomicMax(survey, peak), atomicMax(survey + 1, fraction);
}

inline void scatter(const Arguments& args, const Shared& memory, BoxIterator places, const Box& box, const int* survey) {
  const Arrays& a = args.arrays;
  double least = 0;
  bool rounds = ROUNDING != TO_FLOAT && ROUNDING != NEAREST;
  if (GUARDED) {
    const double noise = __longlong_as_double((Index)survey[0] << 32 | 0xFFFFFFFF) * number(args.noise);
    const bool whole = args.whole_weights && !survey[1];
    rounds = whole && noise < 0.25;
    least = rounds || !survey[0] ? 0 : whole || noise != noise ? INFINITE : noise * number(args.margin);
  }
#pragma unroll 2
  for (int k = 0; k < 2 * HELD; ++k) {
    const auto [z, y, x] = places.next(args);
    const int plane = box.front + z - a.z.taps + 1, row = box.top + y - a.y.taps + 1, column = box.left + x - a.x.taps + 1;
    if (plane < box.front || row < box.top || column < box.left || z >= args.depth) continue;
    if (plane >= a.z.out || row >= a.y.out || column >= a.x.out) continue;
    const Real value = memory.numbers[k][threadIdx.x], sum = rounds ? rint(value) : value;
    args.dst[find_result(a, box.outer, plane, row) + column * a.inner + box.channel] =
        finished(a, GUARDED && fabs(sum) < least ? INFINITE : sum, 1);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 3) filter_fft(const __grid_constant__ Arguments args) {
  __shared__ Shared memory;
  const int stage = args.stage, thread_bits = args.levels - 1 - LEVELS;  // A tile has 2^thread_bits threads.
  const unsigned points = HELD << thread_bits, thread = global_index() & (1u << thread_bits) - 1,
                 own = global_index() >> thread_bits;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (own >= args.tile_count) return;
  Real* tile = args.tiles + ((Index)(args.slot + own) << args.levels);
  int* survey = reinterpret_cast<int*>(args.tiles + ((Index)(1 + args.batch) << args.levels)) + 2 * own;
  if (stage == CLEAR) {
    if (thread < 2) survey[thread] = 0;
    return;
  }

  // These are the values of `low`, as `point` takes it, in this launch's top and bottom sweeps.
  const int highest = thread_bits - args.level, lowest = stage == SPECTRUM || stage == MULTIPLY ? 0 : highest;
  const auto node = [&](int low) { return (1u << thread_bits) + thread >> low; };
  const auto at = [&](int i) { return point(thread, highest, i); };
  Real x[HELD], y[HELD];
  if (stage == WEIGHTS || stage == GATHER) {
    if (stage == WEIGHTS) gather_weights(args, memory, BoxIterator(args, thread));
    else gather(args, memory, BoxIterator(args, thread), Box(args, args.first + own), survey);
    EACH(i, HELD) x[i] = memory.numbers[i][threadIdx.x], y[i] = memory.numbers[HELD + i][threadIdx.x];
  } else {
    EACH(i, HELD) x[i] = tile[at(i)], y[i] = tile[points + at(i)];
  }
#pragma unroll 1
  for (int low = highest; stage <= MULTIPLY && low >= lowest; low -= LEVELS) {
    if (low != highest) exchange(x, y, memory, low + LEVELS, low);
    transform<false>(x, y, args.twiddles, node(low), low == highest ? args.skipped : 0);
  }
  // The order of the leaves does not matter, so the weights' spectrum lies where its threads began.
  if (stage == MULTIPLY) EACH(i, HELD) {
    const Real u = args.tiles[at(i)], v = args.tiles[points + at(i)], re = x[i] * u - y[i] * v;
    y[i] = x[i] * v + y[i] * u, x[i] = re;
  }
#pragma unroll 1
  for (int low = lowest; stage >= MULTIPLY && low <= highest; low += LEVELS) {
    if (low != lowest) exchange(x, y, memory, low - LEVELS, low);
    transform<true>(x, y, args.twiddles, node(low), low == highest ? args.skipped : 0);
  }
  if (stage == SCATTER) {
    EACH(i, HELD) memory.numbers[i][threadIdx.x] = x[i], memory.numbers[HELD + i][threadIdx.x] = y[i];
    scatter(args, memory, BoxIterator(args, thread), Box(args, args.first + own), survey);
  } else {
    EACH(i, HELD) tile[at(i)] = x[i], tile[points + at(i)] = y[i];
  }
}
