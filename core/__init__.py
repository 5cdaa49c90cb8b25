"""YaFSDP: a sharded data-parallel engine with FSDP2's interface."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from yafsdp.engine import (
        CPUOffloadPolicy,
        FSDPModule,
        MixedPrecisionPolicy,
        OffloadPolicy,
        UnshardHandle,
        full_state_dict,
        fully_shard,
        register_fsdp_forward_method,
        replace_fsdp2,
    )
    from yafsdp.optim.adamw import AdamW
    from yafsdp.optim.muon import Muon
    from yafsdp.plugins import objective, reward

__all__ = [
    "AdamW",
    "CPUOffloadPolicy",
    "FSDPModule",
    "MixedPrecisionPolicy",
    "Muon",
    "OffloadPolicy",
    "UnshardHandle",
    "full_state_dict",
    "fully_shard",
    "objective",
    "register_fsdp_forward_method",
    "replace_fsdp2",
    "reward",
]
_MODULES = {"Muon": "optim.muon", "objective": "plugins", "reward": "plugins"}


def __getattr__(name: str) -> Any:
    # Resolved on first use, so that the command line answers without loading torch.
    if name in __all__:
        module = f"yafsdp.{_MODULES.get(name, 'engine')}"
        return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'yafsdp' has no attribute {name!r}")
