"""These benchmarks compare opkernels with other libraries, its peers. See docs/performance.md."""
