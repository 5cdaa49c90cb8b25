"""Sampling text from a model, sharded or not."""
