"""On the CPU, Numba compiles a kernel to native code, and a thread pool runs its tasks."""
