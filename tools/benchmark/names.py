"""The rows of the comparison."""

OURS = "yafsdp"
KERNELS = "yafsdp+kernels"
FLOOR = "floor"
SHARDED_PEERS = ("fsdp1", "fsdp2", "zero3")
ENGINES = (OURS, *SHARDED_PEERS, "ddp")
REFERENCES = (KERNELS, FLOOR)
"""Rows that do not run the peers' model code under an engine, and are reported apart."""
