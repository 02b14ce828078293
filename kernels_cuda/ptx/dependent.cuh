// Programmatic dependent launch, from Hopper on: a kernel starts while the one before it still runs.

// Until this returns, a kernel may touch nothing in global memory but constants.
inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
