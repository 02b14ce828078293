"""The CPU: Numba compiles a kernel to native code, and a pool of threads runs its tasks."""
