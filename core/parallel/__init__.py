"""How a job spreads a model over its ranks."""
