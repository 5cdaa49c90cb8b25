"""The parts of `tools/compare.py`. See docs/benchmark.md."""
