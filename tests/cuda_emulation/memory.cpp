// Shared memory, and the bounds of every access.
//
// Kernels are built with g++'s sanitizers but not linked to their libraries, so the hooks at the end
// of this file see each load and store before it is made.
#include "emulator.h"

namespace {

// A 32-bit shared address is the number of a variable, and then an offset. Number 0 is null.
constexpr int OFFSET_BITS = 20, DYNAMIC = 1, MAX_VARIABLES = 64;
alignas(1024) char dynamic[1 << OFFSET_BITS];
Range variables[MAX_VARIABLES], argument, constants, recent;
const Range* arrays;
int variable_count, array_count;

int variable_at(uintptr_t at, size_t bytes) {
  for (int i = DYNAMIC; i < variable_count; ++i)
    if (variables[i].holds(at, bytes)) return i;
  return 0;
}

bool is_global(uintptr_t at, size_t bytes) {
  if (recent.holds(at, bytes)) return true;
  int low = 0, high = array_count;
  while (high - low > 1) (arrays[(low + high) / 2].start <= at ? low : high) = (low + high) / 2;
  if (array_count) recent = arrays[low];
  return recent.holds(at, bytes);
}

void check(uintptr_t at, size_t bytes, bool writing) {
  if (!writing && (argument.holds(at, bytes) || constants.holds(at, bytes))) return;
  if (variable_at(at, bytes) || is_global(at, bytes)) return;
  fault("a %s of %zu bytes at %#zx is out of bounds", writing ? "store" : "load", bytes, at);
}

void check_alignment(uintptr_t at, size_t bytes) {
  if (at % bytes) fault("an access of %zu bytes at %#zx is misaligned", bytes, at);
}

}  // namespace

void map_memory(const Range* live, int count, Range bytes, Range tables, size_t shared_bytes) {
  arrays = live, array_count = count, argument = bytes, constants = tables, recent = {};
  variables[DYNAMIC] = {uintptr_t(dynamic), shared_bytes};
}

void reset_shared_memory() {
  memset(dynamic, POISON, variables[DYNAMIC].bytes);
  variable_count = DYNAMIC + 1;
}

char* global(char* pointer, size_t bytes) {
  const auto at = uintptr_t(pointer);
  if (!is_global(at, bytes)) fault("%zu bytes of global memory at %#zx are out of bounds", bytes, at);
  check_alignment(at, bytes);
  return pointer;
}

char* shared(uint32_t address, size_t bytes) {
  const int number = address >> OFFSET_BITS, offset = address % (1 << OFFSET_BITS);
  if (number >= variable_count || offset + bytes > variables[number].bytes)
    fault("%zu bytes of shared memory at %#x are out of bounds", bytes, address);
  check_alignment(address, bytes);
  return reinterpret_cast<char*>(variables[number].start + offset);
}

EXPORT void* emulator_dynamic_shared() { return dynamic; }

// The first thread of a block to reach a declaration poisons the variable.
EXPORT void emulator_static_shared(void* start, size_t bytes) {
  NOTE_PLACE;
  if (variable_at(uintptr_t(start), bytes)) return;
  if (variable_count == MAX_VARIABLES) fault("the emulator has no room for more shared variables");
  variables[variable_count++] = {uintptr_t(memset(start, POISON, bytes)), bytes};
}

EXPORT size_t __cvta_generic_to_shared(const void* pointer) {
  NOTE_PLACE;
  const int number = pointer == dynamic ? DYNAMIC : variable_at(uintptr_t(pointer), 1);
  if (!number) fault("%p is not in shared memory", pointer);
  return (number << OFFSET_BITS) + (uintptr_t(pointer) - variables[number].start);
}

EXPORT void* __cvta_shared_to_generic(size_t address) { return NOTE_PLACE, shared(address, 1); }

// The hooks of -fsanitize=thread.
#define HOOK(name, bytes, writing, ...)                                \
  EXPORT void __tsan_##name(uintptr_t at, ##__VA_ARGS__) {             \
    if (!stack.holds(at, bytes)) NOTE_PLACE, check(at, bytes, writing); \
  }
#define HOOKS(bytes) HOOK(read##bytes, bytes, false) HOOK(write##bytes, bytes, true)
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
HOOK(read_range, bytes, false, size_t bytes) HOOK(write_range, bytes, true, size_t bytes)
EXPORT void __tsan_init() {}
EXPORT void __tsan_func_entry(void*) {}
EXPORT void __tsan_func_exit() {}

// The hooks of -fsanitize=alignment,bounds,integer-divide-by-zero.
EXPORT void __ubsan_handle_type_mismatch_v1_abort(void*, void* pointer) {
  NOTE_PLACE, fault("an access at %p is misaligned", pointer);
}
EXPORT void __ubsan_handle_out_of_bounds_abort(void*, intptr_t index) {
  NOTE_PLACE, fault("index %zd is out of bounds", index);
}
EXPORT void __ubsan_handle_divrem_overflow_abort(void*, void*, void*) {
  NOTE_PLACE, fault("an integer is divided by zero");
}
