"""The contenders, and the size of a node."""

OURS = "yafsdp"
FSDP2_FP32 = "fsdp2-fp32"
FSDP2_BF16 = "fsdp2-bf16"
PEERS = (FSDP2_FP32, FSDP2_BF16)
NAMES = (OURS, *PEERS)
GPUS_PER_NODE = 8
