// CUDA's built-ins, as a kernel's text sees them. No standard header is included, so builds are quick.

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

using size_t = decltype(sizeof 0);
struct uint3 { unsigned x, y, z; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };

extern "C" {
// From threads.cpp and memory.cpp.
extern const uint3 threadIdx, blockIdx, blockDim, gridDim;
void __syncthreads();
int __syncthreads_or(int condition);
void __syncwarp(unsigned mask = ~0u);
size_t __cvta_generic_to_shared(const void* pointer);
void* __cvta_shared_to_generic(size_t address);
void* emulator_dynamic_shared();
void emulator_static_shared(void* start, size_t bytes);
void emulator_shuffle(unsigned mask, void* value, int from);

// From the C library.
float fabsf(float), sqrtf(float), rintf(float), floorf(float), ceilf(float), truncf(float);
float expf(float), exp2f(float), expm1f(float), logf(float), log2f(float), log1pf(float);
float tanhf(float), erff(float), erfcf(float), fmaf(float, float, float);
float fminf(float, float), fmaxf(float, float), copysignf(float, float), powf(float, float);
float atanf(float), fmodf(float, float);
double fabs(double), floor(double), ceil(double), rint(double), exp(double), log(double);
double log1p(double), sqrt(double), tanh(double), erf(double), erfc(double);
}

#define __uint_as_float(x) __builtin_bit_cast(float, unsigned(x))
#define __int_as_float(x) __builtin_bit_cast(float, int(x))
#define __longlong_as_double(x) __builtin_bit_cast(double, (long long)(x))
#define __double_as_longlong(x) __builtin_bit_cast(long long, double(x))
#define __float_as_uint(x) __builtin_bit_cast(unsigned, float(x))
#define __float_as_int(x) __builtin_bit_cast(int, float(x))

inline float min(float a, float b) { return fminf(a, b); }
inline float max(float a, float b) { return fmaxf(a, b); }
template <typename A, typename B>
constexpr auto min(A a, B b) -> decltype(a + b) { return a < b ? a : b; }
template <typename A, typename B>
constexpr auto max(A a, B b) -> decltype(a + b) { return a < b ? b : a; }

inline float __fmul_rn(float a, float b) { return a * b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline float __expf(float x) { return exp2f(x * 1.44269504f); }
inline float __fdividef(float a, float b) { return a * (fabsf(b) > 0x1p126f ? 0 / b : 1 / b); }
inline void atomicMax(int* address, int value) { *address = max(*address, value); }  // Threads take turns.
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned __vmaxu2(unsigned a, unsigned b) { return max(a >> 16, b >> 16) << 16 | max(a & 0xFFFF, b & 0xFFFF); }

template <typename T>
inline T __ldg(const T* address) { return *address; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) { return ((unsigned long long)high << 32 | low) >> by % 32; }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned word = 0;
  for (int i = 0; i < 4; ++i) word |= (bytes >> (selector >> 4 * i & 7) * 8 & 255) << 8 * i;
  return word;
}

template <typename T>
inline T __shfl_sync(unsigned mask, T value, int lane) {
  static_assert(sizeof(T) % 4 == 0);
  for (unsigned i = 0; i < sizeof(T); i += 4) emulator_shuffle(mask, reinterpret_cast<char*>(&value) + i, lane);
  return value;
}

template <typename T>
inline T __shfl_xor_sync(unsigned mask, T value, int bits) {
  return __shfl_sync(mask, value, threadIdx.x ^ bits);
}

inline int __any_sync(unsigned mask, int condition) {
  for (int bits = 1; bits < 32; bits *= 2) condition |= __shfl_xor_sync(mask, condition, bits);
  return condition != 0;
}
