"""Benchmarks beside the peers. See docs/performance.md."""
