// The complex FFT of opkernels/conv_fft/roots.py, on 2^LEVELS points, by one block.
//
// A thread holds 16 points whose indices differ in four neighbouring bits, and does the butterflies
// of those bits in its registers. Then the block trades points through shared memory. At the start
// a thread has points `thread + i * THREADS`, and at the end leaves `16 * thread + i`.
#include "ptx/shared.cuh"

constexpr int POINTS = 1 << LEVELS, HELD = 16, THREADS = POINTS / HELD;

inline float2 times(float2 a, float2 b) { return {a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x}; }

// Of a thread, when it holds the bits from `low` up.
inline unsigned first_point(int low) {
  return threadIdx.x >> low << (low + 4) | (threadIdx.x & ((1 << low) - 1));
}

// Where a point lies in shared memory, so that no two of a warp's share a bank.
inline unsigned slot(unsigned point) { return (point ^ (point >> 4 & 15)) * 8; }

inline float2& stored(int low, int i) {
  return shared<float2>(shared_start() + (slot(first_point(low)) ^ slot(i << low)));
}

// The butterflies of the bits from `low` up to `end`.
template <bool BACK>
inline void butterflies(float2 (&values)[HELD], const float2* factors, int low, int end) {
#pragma unroll
  for (int level = 0; level < 4; ++level) {
    const int bit = BACK ? level : 3 - level, half = 1 << bit;
    if (low + bit >= end) continue;
    const float2* nodes = factors + ((POINTS + first_point(low)) >> (low + bit + 1));
#pragma unroll
    for (int i = 0; i < HELD / 2; ++i) {
      const int node = i / half;
      float2 &a = values[node * 2 * half + i % half], &b = values[node * 2 * half + i % half + half];
      const float2 even = nodes[node & ~1],
                   w = node % 2 ? float2{-even.y, even.x} : even;  // a quarter turn on
      const float2 turned = BACK ? b : times(b, w), difference = {a.x - turned.x, a.y - turned.y};
      a = {a.x + turned.x, a.y + turned.y};
      b = BACK ? times(difference, {w.x, -w.y}) : difference;
    }
  }
}

// A thread writes just where it last read, so one barrier will do.
inline void trade(float2 (&values)[HELD], int from, int to) {
#pragma unroll
  for (int i = 0; i < HELD; ++i) stored(from, i) = values[i];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < HELD; ++i) values[i] = stored(to, i);
}

// BACK undoes it, but for a factor of POINTS.
template <bool BACK>
inline void fft(float2 (&values)[HELD], const float2* factors) {
  constexpr int PASSES = (LEVELS + 3) / 4;
  const auto low = [](int pass) { return max(LEVELS - 4 * pass - 4, 0); };
#pragma unroll 1  // or addresses and factors would be kept for the way back, with no registers for them
  for (int i = 0; i < PASSES; ++i) {
    const int pass = BACK ? PASSES - 1 - i : i;
    if (i) trade(values, low(BACK ? pass + 1 : pass - 1), low(pass));
    butterflies<BACK>(values, factors, low(pass), LEVELS - 4 * pass);
  }
}
