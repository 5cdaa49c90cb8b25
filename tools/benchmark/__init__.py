"""The parts of `tools/compare.py` and `tools/grpo_bench.py`. See docs/benchmark.md."""
