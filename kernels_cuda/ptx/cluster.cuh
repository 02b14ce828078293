// This header wraps named barriers, which synchronise some of a block's warps, and the barriers and
// distributed shared memory of a cluster.

inline void named_barrier_sync(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
inline void named_barrier_arrive(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Threads that have exited count as arrived.
inline void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }

// Arrives at the cluster's barrier, and releases this thread's writes to shared memory. Compilers
// before CUDA 12.8 cannot restrict the fence to shared memory.
inline void cluster_publish() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  cluster_arrive();
#else
  asm volatile("barrier.cluster.arrive.release.aligned;" ::: "memory");
#endif
}

inline void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// Loads 16 bytes from the shared memory of the block that has this rank in the cluster.
inline void load_remote(void* to, unsigned address, int rank) {
  unsigned* words = static_cast<unsigned*>(to);
  asm volatile(
      "{.reg .b32 a; mapa.shared::cluster.u32 a, %4, %5; ld.shared::cluster.v4.b32 {%0, %1, %2, "
      "%3}, [a];}"
      : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
      : "r"(address), "r"(rank)
      : "memory");
}
