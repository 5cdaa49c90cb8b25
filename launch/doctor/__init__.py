"""Checks of a job's nodes and of the links between them."""
