"""`compare.py --scale`: yafsdp and FSDP2 as one rank of a cluster. See docs/scale.md."""
