// This header wraps Hopper's asynchronous TMA copies, and the mbarriers that track their
// completion.

struct alignas(64) TensorMap { char bytes[128]; };

struct Barrier {
  unsigned address;

  void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  void arrive_if(bool wanted) const {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}"
                 ::"r"(address), "r"(int(wanted)) : "memory");
  }
  void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 ::"r"(address), "r"(bytes) : "memory");
  }
  void wait(int parity) const {
    asm volatile("{.reg .pred p; W: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra W;}"
                 ::"r"(address), "r"(parity) : "memory");
  }
};

// Makes this thread's writes to shared memory, including barrier initialisation, visible to TMA.
inline void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

inline void prefetch(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

inline void prefetch_bytes(const void* start, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
}

inline void copy_bytes(unsigned dst, const void* src, int bytes, Barrier done) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(dst), "l"(src), "r"(bytes), "r"(done.address) : "memory");
}

// Copies a box of a matrix, whose top left corner is at (row, column).
inline void copy_box(unsigned dst, const TensorMap& src, int row, int column, Barrier done) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];"
               ::"r"(dst), "l"(&src), "r"(done.address), "r"(column), "r"(row) : "memory");
}

// Copies the inputs under one tap, at offset (dy, dx), for consecutive windows. The first window
// has its top left corner at (image, y, x).
inline void copy_im2col(unsigned dst, const TensorMap& src, int image, int y, int x, int channel,
                        unsigned short dy, unsigned short dx, Barrier done) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};"
               ::"r"(dst), "l"(&src), "r"(done.address), "r"(channel), "r"(x), "r"(y), "r"(image),
                 "h"(dx), "h"(dy) : "memory");
}

// Does the same in three dimensions.
inline void copy_im2col(unsigned dst, const TensorMap& src, int image, int z, int y, int x, int channel,
                        unsigned short dz, unsigned short dy, unsigned short dx, Barrier done) {
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], {%8, %9, %10};"
               ::"r"(dst), "l"(&src), "r"(done.address), "r"(channel), "r"(x), "r"(y), "r"(z), "r"(image),
                 "h"(dx), "h"(dy), "h"(dz) : "memory");
}
