// Runs a grid, with a fibre for each thread of a block.
//
// A warp runs as far as it can before the next one starts, and so does each lane. Odd blocks take
// both in reverse. So a missing barrier shows as a read of poison or of stale data.
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <ucontext.h>

#include "emulator.h"

struct uint3 { unsigned x, y, z; };
EXPORT uint3 threadIdx, blockIdx, blockDim, gridDim;
uint3 threadIdx, blockIdx, blockDim = {1, 1, 1}, gridDim = {1, 1, 1};
Range stack;
const void* place;

namespace {

enum State { READY, AT_WARP_BARRIER, AT_BLOCK_BARRIER, ENDED };

struct Thread {
  State state;
  bool resumable;  // Its fibre exists, and waits in `yield`.
  jmp_buf context;
  unsigned mask;
  Collective operation;
  Operands operands;
  const void* place;
} threads[MAX_THREADS];

alignas(64) char stacks[MAX_THREADS][(128 << 10) + 192];  // The odd size spreads them over the cache.
jmp_buf scheduler, failure;
char message[512];
void (*kernel)(const void*);
const void* argument;

// Only a fibre's start needs ucontext, whose switches each make a system call.
void yield(State state) {
  Thread& thread = threads[threadIdx.x];
  thread.state = state, thread.place = place;
  if (!_setjmp(thread.context)) _longjmp(scheduler, 1);
}

void fibre() {
  for (;;) kernel(argument), yield(ENDED);
}

void select(int number) {
  threadIdx.x = number, place = threads[number].place;
  stack = {uintptr_t(stacks[number]), sizeof stacks[number]};
}

void resume(int number) {
  select(number);
  if (_setjmp(scheduler)) return;
  if (threads[number].resumable) _longjmp(threads[number].context, 1);
  threads[number].resumable = true;
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp = stacks[number], start.uc_stack.ss_size = sizeof stacks[number];
  makecontext(&start, fibre, 0);
  setcontext(&start);
}

int in_order(int i, int count) { return blockIdx.x % 2 ? count - 1 - i : i; }

// Completes the operation that a lane waits for, if all its partners have arrived or ended.
bool release(int first, int lane) {
  Thread* warp = threads + first;
  const Thread& leader = warp[lane];
  if (leader.state != AT_WARP_BARRIER) return false;
  Operands lanes[WARP] = {};
  for (int i = 0; i < WARP; ++i) {
    if (!(leader.mask >> i & 1) || warp[i].state == ENDED) continue;
    if (warp[i].state != AT_WARP_BARRIER || warp[i].operation != leader.operation) return false;
    lanes[i] = warp[i].operands;
  }
  select(first + lane);
  leader.operation(lanes);
  for (int i = 0; i < WARP; ++i)
    if (leader.mask >> i & 1 && warp[i].state != ENDED) warp[i].state = READY;
  return true;
}

void run_warp(int first) {
  for (bool released = true; released;) {
    for (int i = 0; i < WARP; ++i)
      if (const int number = first + in_order(i, WARP); threads[number].state == READY) resume(number);
    released = false;
    for (int lane = 0; lane < WARP; ++lane) released |= release(first, lane);
  }
}

void run_block() {
  const int warps = (blockDim.x + WARP - 1) / WARP;
  for (int i = 0; i < warps * WARP; ++i) threads[i].state = i < int(blockDim.x) ? READY : ENDED;
  reset_shared_memory(), drop_pending_copies();
  for (bool released = true; released;) {
    for (int i = 0; i < warps; ++i) run_warp(in_order(i, warps) * WARP);
    released = false;
    for (unsigned i = 0; i < blockDim.x; ++i) {
      if (threads[i].state == AT_WARP_BARRIER) select(i), fault("deadlock: its warp has diverged");
      if (threads[i].state == AT_BLOCK_BARRIER) threads[i].state = READY, released = true;
    }
  }
}

}  // namespace

void fault(const char* format, ...) {
  const int used = snprintf(message, sizeof message, "thread %u of block %u: ", threadIdx.x, blockIdx.x);
  va_list values;
  va_start(values, format);
  vsnprintf(message + used, sizeof message - used, format, values);
  va_end(values);
  _longjmp(failure, 1);
}

int thread_number() { return threadIdx.x; }

void converge(unsigned mask, Collective operation, Operands operands) {
  if (!(mask >> threadIdx.x % WARP & 1)) fault("it is not in its own mask");
  Thread& thread = threads[threadIdx.x];
  thread.mask = mask, thread.operation = operation, thread.operands = operands;
  yield(AT_WARP_BARRIER);
}

EXPORT void __syncthreads() { yield(AT_BLOCK_BARRIER); }

EXPORT int __syncthreads_or(int condition) {
  static bool any;
  any = false;
  __syncthreads();
  any |= condition;
  __syncthreads();
  const bool result = any;
  __syncthreads();
  return result;
}

EXPORT void __syncwarp(unsigned mask) {
  NOTE_PLACE;
  converge(mask, [](auto&) {}, {});
}

// Gives null, or else the message of a fault and in `offset` its place in the kernel's library.
EXPORT const char* emulator_launch(void (*entry)(const void*), const Range* image, unsigned blocks,
                                   unsigned block_threads, size_t shared_bytes, const char* bytes,
                                   size_t size, const Range* arrays, int count, size_t* offset) {
  kernel = entry, argument = bytes, gridDim.x = blocks, blockDim.x = block_threads;
  map_memory(arrays, count, {uintptr_t(bytes), size}, *image, shared_bytes);
  if (_setjmp(failure)) {
    for (Thread& thread : threads) thread.resumable = false;
    *offset = uintptr_t(place) - 1 - image->start;
    return message;
  }
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) run_block();
  return nullptr;
}
