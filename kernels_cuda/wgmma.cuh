// Warpgroup matrix products, float16 into float32. Both operands come from shared memory.

// A K-major operand with the 128-byte swizzle: groups of eight rows lie 1024 bytes apart.
inline unsigned long long describe(unsigned address) {
  return ((address & 0x3FFFF) >> 4) | (1ull << 16) | (64ull << 32) | (1ull << 62);
}

inline void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving work on the sums across a begin or a wait.
template <int N>
inline void pin(float (&sums)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

// The instruction names each of its registers. The two descriptors come first, as %0 and %1, so
// that every width can extend the list of the one before.
#define NAMES_32 "%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17"
#define NAMES_64 NAMES_32 ",%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33"
#define NAMES_96 NAMES_64 ",%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49"
#define NAMES_128 NAMES_96 ",%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65"
#define NAMES_160 NAMES_128 ",%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81"
#define NAMES_192 NAMES_160 ",%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,%96,%97"
#define NAMES_224 NAMES_192 ",%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,%112,%113"
#define NAMES_256 NAMES_224 ",%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127,%128,%129"
#define FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)
#define SUMS_32 SIXTEEN(0)
#define SUMS_64 SUMS_32, SIXTEEN(16)
#define SUMS_96 SUMS_64, SIXTEEN(32)
#define SUMS_128 SUMS_96, SIXTEEN(48)
#define SUMS_160 SUMS_128, SIXTEEN(64)
#define SUMS_192 SUMS_160, SIXTEEN(80)
#define SUMS_224 SUMS_192, SIXTEEN(96)
#define SUMS_256 SUMS_224, SIXTEEN(112)

// d += a b, for 64 rows of a, N columns of b and a depth of 16.
#define DEFINE_WGMMA(N)                                                                \
  inline void wgmma(float (&d)[N / 2], unsigned long long a, unsigned long long b) {   \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.f16.f16 {" NAMES_##N  \
                 "}, %0, %1, 1, 1, 1, 0, 0;" : "+l"(a), "+l"(b), SUMS_##N);            \
  }
DEFINE_WGMMA(32) DEFINE_WGMMA(64) DEFINE_WGMMA(96) DEFINE_WGMMA(128) DEFINE_WGMMA(256)
