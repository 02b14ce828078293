// What the parts of the emulator share. A launch runs one block at a time, and one thread at a time.
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define EXPORT extern "C" __attribute__((visibility("default")))

constexpr int WARP = 32, MAX_THREADS = 1024;
constexpr int POISON = 0xFF;  // It is NaN in every float format.

struct Range {
  uintptr_t start, bytes;
  bool holds(uintptr_t at, size_t size) const { return at - start < bytes && size <= bytes - (at - start); }
};

// An operand may be narrower than this, so an instruction touches only the member of its type.
union Register {
  uint16_t u16;
  uint32_t u32;
  int32_t s32;
  float f32;
  char* pointer;
};

// An instruction's operands, in the order of its text, with vectors written out.
struct Operands {
  Register* const* registers;
  Register& operator[](int i) const { return *registers[i]; }
};

// threads.cpp

// Ends the launch with a message that names the running thread.
[[noreturn]] void fault(const char* format, ...) __attribute__((format(printf, 1, 2)));
int thread_number();
extern Range stack;        // It is the running thread's.
extern const void* place;  // It is in the kernel's code, where that last called the emulator.
#define NOTE_PLACE (place = __builtin_return_address(0))

// Waits for the lanes in `mask`, and has `operation` run once on the operands of all of them.
// A lane that takes no part has null registers.
using Collective = void (*)(const Operands (&lanes)[WARP]);
void converge(unsigned mask, Collective operation, Operands operands);

// memory.cpp

// `arrays` are in the order of their addresses. `constants` are the kernel's tables.
void map_memory(const Range* arrays, int count, Range argument, Range constants, size_t shared_bytes);
void reset_shared_memory();

// These give a pointer to `bytes` that are in bounds and aligned to their size, or else fault.
char* global(char* pointer, size_t bytes);
char* shared(uint32_t address, size_t bytes);

// instructions.cpp

void drop_pending_copies();
