"""The parts of `tools/plan_check.py` and `tools/published.py`. See docs/planning.md."""
