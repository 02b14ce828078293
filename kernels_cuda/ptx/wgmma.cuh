// This header has the warpgroup-level MMA. Both operands come from shared memory, except that
// TF32X3 and a prologue hold the inputs in registers. The including file declares Accumulator. If it
// defines TRANSPOSED, both operands have a row for each step along the depth.
#include "common/numbers.cuh"
#include "gemm/formats.cuh"

#define HOLDS_INPUTS (FORMAT == TF32X3 || PROLOGUE)

// A Descriptor describes an operand in shared memory. Only its low word depends on the address.
struct Descriptor {
  unsigned low, high;
  Descriptor operator+(unsigned bytes) const { return {low + bytes / 16, high}; }
  unsigned long long bits() const { return (unsigned long long)high << 32 | low; }
};

// Describes rows of 32, 64 or 128 bytes, swizzled as TMA writes them. The swizzle is a function of
// the address, so an operand may start on any row.
inline Descriptor describe_inputs(unsigned address, unsigned row_bytes) {
  return {(address & 0x3FFFF) >> 4 | 1 << 16, 8 * row_bytes >> 4 | (3 - row_bytes / 64) << 30};
}

// Describes such rows as a transposed operand. Its second eight rows start `eight_bytes` after the
// first, and it continues in further boxes that are `box_bytes` apart.
inline Descriptor describe_boxes(unsigned address, unsigned row_bytes, unsigned box_bytes, unsigned eight_bytes) {
  return {(address & 0x3FFFF) >> 4 | box_bytes >> 4 << 16, eight_bytes >> 4 | (3 - row_bytes / 64) << 30};
}

// Describes one slice of weights, which is stored as pairs of core matrices of 8 rows by 16 bytes.
inline Descriptor describe_weights(unsigned address) {
  return {(address & 0x3FFFF) >> 4 | (128 >> 4) << 16, 256 >> 4};
}

inline void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// The producer warpgroup gives up registers, and the consumer warpgroups take them.
template <int COUNT>
inline void give_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT>
inline void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

#if PROLOGUE
#define HALF_OPERANDS "{%2, %3, %4, %5}, %1, p, 1, 1, 0;"
#elif TRANSPOSED
#define HALF_OPERANDS "%0, %1, 1, 1, 1, 1, 1;"
#else
#define HALF_OPERANDS "%0, %1, 1, 1, 1, 0, 0;"
#endif
#if FORMAT == FP16
#define TYPES "k16.f32.f16.f16"
#define OPERANDS HALF_OPERANDS
#elif FORMAT == BF16
#define TYPES "k16.f32.bf16.bf16"
#define OPERANDS HALF_OPERANDS
#elif FORMAT == TF32
#define TYPES "k8.f32.tf32.tf32"
#define OPERANDS "%0, %1, 1, 1, 1;"
#elif FORMAT == TF32X3
#define TYPES "k8.f32.tf32.tf32"
#define OPERANDS "{%2, %3, %4, %5}, %1, p, 1, 1;"
#else
#define TYPES "k32.s32.u8.s8"
#define OPERANDS "%0, %1, 1;"
#endif
#if QUANTISED
#define FOUR(i) "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3])
#else
#define FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#endif

// The instruction lists every accumulator register. The other operands are numbered first, so that
// each width's list can extend that of the width before.
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)
#define NAMES_8 "%6,%7,%8,%9"
#define NAMES_32 NAMES_8 ",%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21"
#define NAMES_64 NAMES_32 ",%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37"
#define NAMES_96 NAMES_64 ",%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53"
#define NAMES_128 NAMES_96 ",%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65,%66,%67,%68,%69"
#define NAMES_160 NAMES_128 ",%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%84,%85"
#define NAMES_192 NAMES_160 ",%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,%96,%97,%98,%99,%100,%101"
#define NAMES_224 NAMES_192 ",%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,%112,%113,%114,%115,%116,%117"
#define NAMES_256 NAMES_224 ",%118,%119,%120,%121,%122,%123,%124,%125,%126,%127,%128,%129,%130,%131,%132,%133"
#define ACC_8 FOUR(0)
#define ACC_32 SIXTEEN(0)
#define ACC_64 ACC_32, SIXTEEN(16)
#define ACC_96 ACC_64, SIXTEEN(32)
#define ACC_128 ACC_96, SIXTEEN(48)
#define ACC_160 ACC_128, SIXTEEN(64)
#define ACC_192 ACC_160, SIXTEEN(80)
#define ACC_224 ACC_192, SIXTEEN(96)
#define ACC_256 ACC_224, SIXTEEN(112)

// Computes d += a b for 64 pixels, N channels and one slice. See also the overload below.
#define DEFINE_WGMMA(N)                                                                         \
  inline void wgmma(Accumulator (&d)[N / 2], Descriptor a, Descriptor b, Pack<unsigned, 4> held = {}) { \
    unsigned long long inputs = a.bits(), weights = b.bits();                                   \
    asm volatile("{.reg .pred p; setp.ne.b64 p, %0, 0; wgmma.mma_async.sync.aligned.m64n" #N     \
                 TYPES " {" NAMES_##N "}, " OPERANDS "}"                                        \
                 : "+l"(inputs), "+l"(weights), "+r"(held.at[0]), "+r"(held.at[1]),             \
                   "+r"(held.at[2]), "+r"(held.at[3]), ACC_##N);                               \
  }
DEFINE_WGMMA(8) DEFINE_WGMMA(32) DEFINE_WGMMA(64) DEFINE_WGMMA(96) DEFINE_WGMMA(128)
DEFINE_WGMMA(192) DEFINE_WGMMA(256)

// Computes d += a b, or d = a b if `overwrite`, for inputs that are held in registers. The
// operand that would otherwise describe the inputs carries that flag.
template <int N>
inline void wgmma(Accumulator (&d)[N], const unsigned (&a)[4], Descriptor b, bool overwrite = false) {
  wgmma(d, Descriptor{!overwrite, 0}, b, Pack<unsigned, 4>{a[0], a[1], a[2], a[3]});
}
