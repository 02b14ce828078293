// This kernel runs one stage of a reduction or a scan along the middle axis of an (outer, size,
// inner) array. opkernels/_kernels/reduce/stages.py defines the stages.
//
// Tiling: a team has a run of WIDTH neighbouring lines, in one part of the axis. Its threads take
// the positions in turn, BATCH at a time, and lie `stride` apart, so that neighbouring threads read
// neighbouring runs. If `inner` is 1, a reduction's runs lie along the axis instead, and their lanes
// are combined at the end. In a scan, a team is one thread.
//
// Contract: WIDTH divides `inner`, or `size` and the parts if that is 1. The kernel writes all of
// `dst`. `carries` may be null.
#include "ops/prescale.cuh"

#if WHOLE
using Value = Index;
#else
using Value = float;
#endif

#from opkernels._kernels.reduce.problem import COMBINES, FUNCTIONS
#from opkernels._kernels.reduce.accelerators import Arguments, BATCH

#if WHOLE
// Unsigned arithmetic wraps round, where a signed overflow would be undefined.
using Bits = unsigned long long;
inline Value product(Value a, Value b) { return Bits(a) * Bits(b); }
inline Value absolute(Value x) { return x < 0 ? -Bits(x) : x; }
inline Value identity(const Arguments& args) { return args.identity; }

inline Value combine(Value a, Value b) {
  if (MODE == ADD) return Bits(a) + Bits(b);
  return MODE == MULTIPLY ? product(a, b) : (a > b) == (MODE == GREATER) ? a : b;
}

inline Value finish(Value x, const Arguments& args) {
  if (args.after == UNCHANGED) return x;
  if (args.after == AVERAGE) return x / max(args.divisor, 1ll);
  if (x <= 0) return 0;
  if (args.after == LOGARITHM) return logf(x);
  const Value guess = sqrtf(x), root = (guess + x / guess) / 2;  // This is Newton's step.
  return root - (Bits(root) * root > Bits(x));
}
#else
inline Value product(Value a, Value b) { return a * b; }
inline Value absolute(Value x) { return fabsf(x); }

inline Value identity(const Arguments&) {
  return MODE == ADD ? 0 : MODE == MULTIPLY ? 1 : MODE == LESSER ? INFINITE : -INFINITE;
}

inline Value combine(Value a, Value b) {
  if (MODE == ADD) return a + b;
  if (MODE == MULTIPLY) return a * b;
  if (MODE == LESSER) return minimum(a, b);
  if (MODE == GREATER) return maximum(a, b);
  return maximum(a, b) + log1pf(expf(a == b ? 0 : -fabsf(a - b)));
}

inline Value finish(Value x, const Arguments& args) {
  if (args.after == UNCHANGED) return x;
  return args.after == AVERAGE ? x / args.divisor : args.after == ROOT ? sqrtf(x) : logf(x);
}
#endif

template <typename T>
inline Value lane(const Words<T, WIDTH>& run, int i) {
  if constexpr (sizeof(T) == 8) return (unsigned long long)run.words[2 * i + 1] << 32 | run.words[2 * i];
  else return Value(run[i]);
}

inline void write(Dst* dst, const Value (&values)[WIDTH]) {
#if WHOLE
  EACH(i, WIDTH) dst[i] = Dst(values[i]);
#else
  store_run(dst, values);
#endif
}

// Calls `use(position, run)` for `count` runs that lie `step` apart, and `end()` after each batch.
template <typename Use, typename End>
inline void each_run(const Src* src, Index step, int count, Use use, End end) {
  for (int first = 0; first < count; first += BATCH) {
    Words<Src, WIDTH> loaded[BATCH];
    EACH(b, BATCH) loaded[b] = load_if<WIDTH>(src + (first + b) * step, first + b < count);
    EACH(b, BATCH) if (first + b < count) use(first + b, loaded[b]);
    end();
  }
}

extern "C" __global__ void reduce(const __grid_constant__ Arguments args) {
  const bool along = args.inner == 1;
  const int member = team_member(args.team, args.stride);
  Index outer = team_index(args.team, args.stride);
  const Index column = unravel(outer, along ? 1 : args.inner / WIDTH) * WIDTH;
  const Index result = outer * args.inner + column, first = unravel(outer, args.parts) * args.span;
  const Index pitch = along ? WIDTH : args.inner, step = args.team * pitch;
  Index start = outer * args.length + first + member * pitch + column;
  Index left = min(args.span, args.length - first) - member * pitch + step - 1;
  unravel(left, step);
  const bool in_range = outer < args.outer;
  const int count = in_range ? left : 0;
  let_next_kernel_start();
  wait_for_previous_kernel();

  Value total[WIDTH], batch[WIDTH];
  EACH(i, WIDTH) total[i] = batch[i] = identity(args);
  if constexpr (SCAN) {
    if (args.carries && in_range) EACH(i, WIDTH) total[i] = args.carries[result + i];
    const Index onward = args.reverse ? -step : step;
    if (args.reverse) start += (count - 1) * step;
    each_run(args.src + start, onward, count, [&](int n, const Words<Src, WIDTH>& run) {
      Value sums[WIDTH];
      EACH(i, WIDTH) {
        const Value next = combine(batch[i], lane(run, i));
        sums[i] = combine(total[i], args.exclusive ? batch[i] : next), batch[i] = next;
      }
      write(args.dst + start + n * onward, sums);
    }, [] {});
  } else {
    Value prescale[WIDTH];
    const auto accumulate = [&](bool prescaled) {
      each_run(args.src + start, step, count, [&](int, const Words<Src, WIDTH>& run) {
        Value x[WIDTH];
        EACH(i, WIDTH) x[i] = prescaled ? lane(run, i) * prescale[i] : lane(run, i);
        if (MODE == ADD && args.before != UNCHANGED)
          EACH(i, WIDTH) x[i] = args.before == SQUARE ? product(x[i], x[i]) : absolute(x[i]);
        EACH(i, WIDTH) batch[i] = combine(batch[i], x[i]);
      }, [&] { EACH(i, WIDTH) total[i] = combine(total[i], batch[i]), batch[i] = identity(args); });
      const auto combined = [](Value a, Value b) { return combine(a, b); };
      if (along) {
        Value one[1] = {total[0]};
        EACH(i, WIDTH - 1) one[0] = combine(one[0], total[i + 1]);
        team_reduce(one, args.team, args.stride, combined);
        EACH(i, WIDTH) total[i] = one[0];
      } else {
        team_reduce(total, args.team, args.stride, combined);
      }
    };
    accumulate(false);
    const auto write_result = [&](bool prescaled) {
      if (!in_range || member) return;
      const auto finished = [&](int i) {
        return prescaled ? finish(total[i], args) / prescale[i] : finish(total[i], args);
      };
      if (along) return void(args.dst[result] = Dst(finished(0)));
      EACH(i, WIDTH) total[i] = finished(i);
      write(args.dst + result, total);
    };
#if PRESCALES
    // If any sum of squares may have vanished or overflowed, the whole block sums again.
    bool again = false;
    EACH(i, WIDTH) again |= total[i] < SMALLEST * SMALLEST || total[i] >= LARGEST * LARGEST;
    if (__syncthreads_or(in_range && again)) {
      EACH(i, WIDTH) prescale[i] = prescale_for(sqrtf(total[i])), total[i] = 0;
      accumulate(true);
      return write_result(true);
    }
#endif
    write_result(false);
  }
}
