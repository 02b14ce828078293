// From Hopper on, programmatic dependent launch lets a kernel start while the previous one runs.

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
