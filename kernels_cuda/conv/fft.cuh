// One block computes the complex FFT of opkernels/_kernels/fft/roots.py, on 2^LEVELS points.
//
// A thread holds 16 points whose indices differ in four adjacent bits, and does the butterflies of
// those bits in its registers. Then the threads exchange points through shared memory. A thread
// starts with the points `thread + i * THREADS`, and ends with the leaves (the frequencies) `16 *
// thread + i`.
#include "ptx/shared.cuh"

#from opkernels.conv_fft.cuda.launcher import HELD
constexpr int POINTS = 1 << LEVELS, THREADS = POINTS / HELD;

inline float2 complex_mul(float2 a, float2 b) { return {a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x}; }

// Returns the index of this thread's first point, when its points differ in the four bits from
// `low` up.
inline unsigned first_point(int low) {
  return threadIdx.x >> low << (low + 4) | (threadIdx.x & ((1 << low) - 1));
}

// Returns a point's byte offset in shared memory, swizzled to avoid bank conflicts.
inline unsigned slot(unsigned point) { return (point ^ (point >> 4 & 15)) * 8; }

inline float2& stored(int low, int i) {
  return shared<float2>(shared_start() + (slot(first_point(low)) ^ slot(i << low)));
}

// Does the butterflies of the index bits from `low` up to, but not including, `end`.
template <bool BACKWARD>
inline void butterflies(float2 (&values)[HELD], const float2* twiddles, int low, int end) {
#pragma unroll
  for (int level = 0; level < 4; ++level) {
    const int bit = BACKWARD ? level : 3 - level, half = 1 << bit;
    if (low + bit >= end) continue;
    const float2* nodes = twiddles + ((POINTS + first_point(low)) >> (low + bit + 1));
#pragma unroll
    for (int i = 0; i < HELD / 2; ++i) {
      const int node = i / half;
      float2 &a = values[node * 2 * half + i % half], &b = values[node * 2 * half + i % half + half];
      const float2 even = nodes[node & ~1],
                   // An odd node's twiddle factor is its even sibling's times the imaginary unit.
                   w = node % 2 ? float2{-even.y, even.x} : even;
      const float2 twiddled = BACKWARD ? b : complex_mul(b, w), difference = {a.x - twiddled.x, a.y - twiddled.y};
      a = {a.x + twiddled.x, a.y + twiddled.y};
      b = BACKWARD ? complex_mul(difference, {w.x, -w.y}) : difference;
    }
  }
}

// A thread writes only the slots that it last read, so one barrier is enough.
inline void exchange(float2 (&values)[HELD], int from, int to) {
#pragma unroll
  for (int i = 0; i < HELD; ++i) stored(from, i) = values[i];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < HELD; ++i) values[i] = stored(to, i);
}

// BACKWARD gives the inverse transform, scaled by POINTS.
template <bool BACKWARD>
inline void fft(float2 (&values)[HELD], const float2* twiddles) {
  constexpr int PASSES = (LEVELS + 3) / 4;
  const auto low = [](int pass) { return max(LEVELS - 4 * pass - 4, 0); };
  // Unrolled, this loop would keep its addresses and twiddle factors for the inverse transform, and
  // there are not enough registers for them.
#pragma unroll 1
  for (int i = 0; i < PASSES; ++i) {
    const int pass = BACKWARD ? PASSES - 1 - i : i;
    if (i) exchange(values, low(BACKWARD ? pass + 1 : pass - 1), low(pass));
    butterflies<BACKWARD>(values, twiddles, low(pass), LEVELS - 4 * pass);
  }
}
