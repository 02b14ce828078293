// This header accesses shared memory by 32-bit addresses, as the matrix and copy instructions do.

inline unsigned shared_start() {
  extern __shared__ __align__(1024) char dynamic[];
  return __cvta_generic_to_shared(dynamic);
}

template <typename T>
inline T& shared(unsigned address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// Loads four matrices of 8 rows by 16 bytes. Each lane gives the address of one row, and receives 4
// bytes of every matrix.
inline void load_matrices(unsigned (&to)[4], unsigned row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(row) : "memory");
}

// Loads the same matrices transposed, as 8 by 8 elements of 16 bits.
inline void load_matrices_transposed(unsigned (&to)[4], unsigned row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(row) : "memory");
}

// Returns the swizzled address of a byte in a tile. The swizzle permutes the 16-byte pieces of each
// row, to avoid bank conflicts.
inline unsigned swizzled(unsigned address, int row_bytes) {
  return address ^ (address >> 3 & (row_bytes - 16));
}

// Copies 16 bytes from global to shared memory, or writes zeros if not `present`. From Ampere on,
// the copy is asynchronous.
inline void cp_async_16(unsigned dst, const void* src, bool present = true) {
#if __CUDA_ARCH__ >= 800
  asm volatile("{.reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p;}"
               ::"r"(dst), "l"(src), "r"(int(present)) : "memory");
#else
  shared<uint4>(dst) = present ? *static_cast<const uint4*>(src) : uint4();
#endif
}

#if __CUDA_ARCH__ >= 900
// Copies 4 bytes, and leaves their 32-byte sector in L1.
inline void cp_async_through_l1(unsigned dst, const void* src) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(dst), "l"(src) : "memory");
}
#endif

inline void cp_async_commit() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int PENDING>
inline void cp_async_wait() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}
