// The PTX instructions that kernels write inline. To add one, add a line to the table at the end.
#include "emulator.h"
#include "formats.h"

namespace {

constexpr float NOT_A_NUMBER = __builtin_nanf("");

float flushed(float x) { return __builtin_fabsf(x) < 0x1p-126f ? __builtin_copysignf(0, x) : x; }
bool unordered(Operands r) { return __builtin_isunordered(r[1].f32, r[2].f32); }

void load(Operands r, int words) {
  const char* from = global(r[words].pointer, 4 * words);
  for (int i = 0; i < words; ++i) memcpy(&r[i].u32, from + 4 * i, 4);
}

void store(Operands r, int words) {
  char* to = global(r[0].pointer, 4 * words);
  for (int i = 0; i < words; ++i) memcpy(to + 4 * i, &r[1 + i].u32, 4);
}

// An asynchronous copy poisons its target at once, and lands only when its thread waits for it.
constexpr int MAX_COPIES = 256;
struct Copies {
  int count, group;
  struct { char* to; char data[16]; int group; } pending[MAX_COPIES];
} copies[MAX_THREADS];

void copy_async(uint32_t to, char* from, bool ignore_source) {
  Copies& own = copies[thread_number()];
  if (own.count == MAX_COPIES) fault("the emulator has no room for more pending copies");
  auto& copy = own.pending[own.count++] = {shared(to, 16), {}, own.group};
  if (!ignore_source) memcpy(copy.data, global(from, 16), 16);
  memset(copy.to, POISON, 16);
}

void wait_for_copies(int groups_left) {
  Copies& own = copies[thread_number()];
  int kept = 0;
  for (int i = 0; i < own.count; ++i)
    if (own.pending[i].group < own.group - groups_left) memcpy(own.pending[i].to, own.pending[i].data, 16);
    else own.pending[kept++] = own.pending[i];
  own.count = kept;
}

void require_all(const Operands (&lanes)[WARP]) {
  for (Operands lane : lanes)
    if (!lane.registers) fault("the instruction needs the whole warp");
}

void shuffle(const Operands (&lanes)[WARP]) {
  uint32_t values[WARP];
  for (int i = 0; i < WARP; ++i) values[i] = lanes[i].registers ? lanes[i][0].u32 : ~0u;
  for (Operands lane : lanes)
    if (lane.registers) lane[0].u32 = values[lane[1].u32 % WARP];
}

template <int COUNT, bool TRANSPOSED = false>
void ldmatrix(const Operands (&lanes)[WARP]) {
  require_all(lanes);
  for (int row = 0; row < 8 * COUNT; ++row) {
    const char* from = shared(lanes[row][COUNT].u32, 16);
    for (int column = 0; column < 8; ++column) {
      const int at = TRANSPOSED ? column * 8 + row % 8 : row % 8 * 8 + column;
      memcpy((char*)&lanes[at / 2][row / 8].u32 + at % 2 * 2, from + 2 * column, 2);
    }
  }
}

// Tensor cores round their sums towards zero.
float truncated(double sum) {
  const float near = sum;
  return __builtin_fabs(near) > __builtin_fabs(sum) && !__builtin_isinf(near) ? as_float(as_bits(near) - 1) : near;
}

// D = A B + C, where A is M by K and B is K by 8, in the fragments of the PTX manual.
template <int M, int K, typename A, typename B = A>
void mma(const Operands (&lanes)[WARP]) {
  require_all(lanes);
  constexpr int PACKED = 32 / A::BITS, IN_D = M / 4, IN_A = M * K / PACKED / WARP, IN_B = 8 * K / PACKED / WARP;
  double a[M][K], b[8][K];
  for (int lane = 0; lane < WARP; ++lane)
    for (int e = 0; e < PACKED; ++e) {
      const int row = lane / 4, k = lane % 4 * PACKED + e;
      for (int i = 0; i < IN_A; ++i)
        a[row + i % 2 * 8][k + i / 2 * 4 * PACKED] = A::decode(lanes[lane][IN_D + i].u32 >> e * A::BITS);
      for (int i = 0; i < IN_B; ++i)
        b[row][k + i * 4 * PACKED] = B::decode(lanes[lane][IN_D + IN_A + i].u32 >> e * B::BITS);
    }
  for (int lane = 0; lane < WARP; ++lane)
    for (int i = 0; i < IN_D; ++i) {
      double sum = 0;
      for (int k = 0; k < K; ++k) sum += a[lane / 4 + i / 2 * 8][k] * b[lane % 4 * 2 + i % 2][k];
      Register &d = lanes[lane][i], &c = lanes[lane][IN_D + IN_A + IN_B + i];
      if (A::BITS == 8) d.u32 = c.u32 + int(sum);
      else d.f32 = truncated(c.f32 + sum);
    }
}

}  // namespace

void drop_pending_copies() {
  for (Copies& own : copies) own.count = own.group = 0;
}

EXPORT void emulator_shuffle(unsigned mask, Register* value, int from) {
  NOTE_PLACE;
  Register lane = {.s32 = from}, *registers[] = {value, &lane};
  converge(mask, shuffle, {registers});
}

// The name is the instruction with underscores for its dots, and `r` holds its operands.
#define PTX(name, ...) \
  EXPORT void ptx_##name(Register* const* registers) { const Operands r = {registers}; NOTE_PLACE, __VA_ARGS__; }
#define WARP_PTX(name, ...) PTX(name, converge(~0u, __VA_ARGS__, r))

PTX(setp_eq_b32, r[0].u32 = r[1].u32 == r[2].u32)
PTX(setp_ne_b32, r[0].u32 = r[1].u32 != r[2].u32)
PTX(max_NaN_f32, r[0].f32 = unordered(r) ? NOT_A_NUMBER : __builtin_fmaxf(r[1].f32, r[2].f32))
PTX(min_NaN_f32, r[0].f32 = unordered(r) ? NOT_A_NUMBER : __builtin_fminf(r[1].f32, r[2].f32))
PTX(ex2_approx_ftz_f32, r[0].f32 = flushed(__builtin_exp2f(r[1].f32)))
PTX(rcp_approx_ftz_f32, r[0].f32 = flushed(1 / flushed(r[1].f32)))
PTX(tanh_approx_f32, r[0].f32 = __builtin_tanhf(r[1].f32))

PTX(cvt_f32_f16, r[0].f32 = F16::decode(r[1].u16))
PTX(cvt_rn_f16_f32, r[0].u16 = F16::encode(r[1].f32))
PTX(cvt_rn_f16x2_f32, r[0].u32 = F16::encode(r[1].f32) << 16 | F16::encode(r[2].f32))
PTX(cvt_rn_bf16_f32, r[0].u16 = BF16::encode(r[1].f32))
PTX(cvt_rn_bf16x2_f32, r[0].u32 = BF16::encode(r[1].f32) << 16 | BF16::encode(r[2].f32))
PTX(cvt_pack_sat_u8_s32_b32, r[0].u32 = r[3].u32 << 16 | U8::encode(r[1].s32) << 8 | U8::encode(r[2].s32))

PTX(ld_global_u8, r[0].u32 = *reinterpret_cast<uint8_t*>(global(r[1].pointer, 1)))
PTX(ld_global_u16, r[0].u32 = *reinterpret_cast<uint16_t*>(global(r[1].pointer, 2)))
PTX(ld_global_b32, load(r, 1))
PTX(ld_global_v2_b32, load(r, 2))
PTX(ld_global_v4_b32, load(r, 4))
PTX(st_global_b32, store(r, 1))
PTX(st_global_v2_b32, store(r, 2))
PTX(st_global_v4_b32, store(r, 4))
PTX(prefetch_global_L1, void(r))
PTX(prefetch_global_L2, void(r))

PTX(cp_async_cg_shared_global, copy_async(r[0].u32, r[1].pointer, r[3].u32))
PTX(cp_async_commit_group, ++copies[thread_number()].group)
PTX(cp_async_wait_group, wait_for_copies(r[0].s32))

WARP_PTX(ldmatrix_sync_aligned_m8n8_x4_shared_b16, ldmatrix<4>)
WARP_PTX(ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16, ldmatrix<4, true>)
WARP_PTX(mma_sync_aligned_m16n8k8_row_col_f32_tf32_tf32_f32, mma<16, 8, TF32>)
WARP_PTX(mma_sync_aligned_m16n8k8_row_col_f32_f16_f16_f32, mma<16, 8, F16>)
WARP_PTX(mma_sync_aligned_m16n8k16_row_col_f32_f16_f16_f32, mma<16, 16, F16>)
WARP_PTX(mma_sync_aligned_m16n8k16_row_col_f32_bf16_bf16_f32, mma<16, 16, BF16>)
WARP_PTX(mma_sync_aligned_m8n8k16_row_col_s32_u8_s8_s32, mma<8, 16, U8, S8>)
WARP_PTX(mma_sync_aligned_m16n8k32_row_col_s32_u8_s8_s32, mma<16, 32, U8, S8>)
