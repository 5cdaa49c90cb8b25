"""The parts of `tools/gpu_check.py`. See docs/kernels.md."""
