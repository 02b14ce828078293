// Meetings of some of a block's warps, and of the blocks of a cluster.

inline void meet(int barrier, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory"); }
inline void signal(int barrier, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory"); }

// Threads that have ended count as arrived. Only the first publishes what this thread wrote.
inline void cluster_publish() { asm volatile("barrier.cluster.arrive.release.aligned;" ::: "memory"); }
inline void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
inline void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// 16 bytes of the shared memory of the block with this rank.
inline void load_remote(void* to, unsigned address, int rank) {
  unsigned* words = static_cast<unsigned*>(to);
  asm volatile("{.reg .b32 a; mapa.shared::cluster.u32 a, %4, %5; ld.shared::cluster.v4.b32 {%0, %1, %2, %3}, [a];}"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(address), "r"(rank) : "memory");
}
