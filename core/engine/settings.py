"""What the user has chosen for a unit, and for a whole model."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy

from yafsdp.engine.agreement import agreement_of
from yafsdp.engine.groups import Groups
from yafsdp.engine.topology import Reduction
from yafsdp.engine.wire import Wire


@dataclass
class UnitSettings:
    mesh: DeviceMesh
    groups: Groups
    device: torch.device
    precision: MixedPrecisionPolicy
    offload: OffloadPolicy
    reshard_after_forward: bool | None
    # With an integer reshard_after_forward: the ranks that share the second shards.
    neighbours: dist.ProcessGroup | None = None
    reshard_after_backward: bool = True
    unshard_in_backward: bool = True
    sync_gradients: bool = True
    all_reduce: bool = True
    zero_unused: bool = False
    divide_factor: float | None = None
    reduces_in_flight: int = 1

    @property
    def offloads(self) -> bool:
        return isinstance(self.offload, CPUOffloadPolicy)

    def pins(self, device: torch.device) -> bool:
        """Whether a shard on `device` belongs in pinned memory."""
        wanted = isinstance(self.offload, CPUOffloadPolicy) and self.offload.pin_memory
        return wanted and device.type == "cpu" and self.device.type != "cpu"

    def wire(self, group: dist.ProcessGroup, dim: int = -1) -> Wire:
        """For a group that is derived from the mesh's along `dim`."""
        parent = self.mesh.get_group(dim % self.mesh.ndim)
        return Wire(group, self.device, agreement_of(parent, self.device))

    def replica_wire(self) -> Wire | None:
        return None if self.groups.replicas is None else self.wire(self.groups.replicas, dim=0)


@dataclass(frozen=True)
class EngineOptions:
    memory_budget: int = 0
    reduce: Literal["auto"] | Reduction = "auto"
    quantize_gathers: bool = False
    time_waits: bool = False
