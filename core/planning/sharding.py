"""A model's units, flats and slots as the trainer shards it, from the engine's own layout code."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch

from yafsdp import models
from yafsdp.engine.gather_schedule import SlotPlan, UnitShape, plan_slots
from yafsdp.engine.layout import Layout, Shape, plan_layout
from yafsdp.engine.settings import resolve_resharding, stays_gathered
from yafsdp.engine.topology import Route, Topology, choose_route, topology_of
from yafsdp.engine.unit import group_parameters
from yafsdp.parallel.dims import ParallelDims
from yafsdp.parallel.parallelize import reshard_after_forward
from yafsdp.planning.machine import Group, Machine
from yafsdp.planning.setting import Setting


class FlatShape(NamedTuple):
    layout: Layout
    trainable: bool
    in_root: bool


@dataclass(frozen=True)
class Sharded:
    """One sharded model. Unit 0 is the root, and the others follow in the order of their calls."""

    units: tuple[UnitShape, ...]
    flats: tuple[FlatShape, ...]
    slots: SlotPlan
    forward_only: frozenset[int]  # units whose backward reads no weights
    dtype: torch.dtype
    shards: Group
    replicas: Group | None
    secondary_group: Group | None  # of hpZ
    topology: Topology  # of `shards`
    route: Route
    sinks: bool  # whether kernels write weight gradients into the buffer that is sent
    quantized: bool
    cuda: bool
    offloaded: bool

    @property
    def hops(self) -> tuple[Group, ...]:
        """The groups that a gradient passes through. See Note [Two hops]."""
        first, *second = self.route.hop_sizes
        return Group(first), *(Group(nodes, stride=first) for nodes in second)

    def shard_numel(self, trainable: bool) -> int:
        return sum(flat.layout.shard_numel for flat in self.flats if flat.trainable == trainable)

    @property
    def shard_bytes(self) -> int:
        """Frozen weights, and for the rest the master, its gradient and its narrower copy."""
        size = self.dtype.itemsize
        per_trained = 4 + 4 + (size if size < 4 else 0)
        return per_trained * self.shard_numel(True) + size * self.shard_numel(False)

    @property
    def gradient_bytes(self) -> int:
        return 4 * self.shard_numel(True)

    @property
    def optimizer_bytes(self) -> int:
        return 2 * 4 * self.shard_numel(True)


class _Structure(NamedTuple):
    """A model as `parallelize` divides it, whatever the number of ranks."""

    units: list[tuple[int, ...]]  # each unit's flats, with the root first
    flats: list[tuple[tuple[Shape, ...], bool]]  # their shapes, and whether they are trainable
    forward_only: frozenset[int]


@functools.lru_cache(maxsize=16)
def _structure(spec: models.ModelSpec, lora: models.LoraConfig | None, frozen: bool) -> _Structure:
    model = models.build(spec, lora=lora, frozen=frozen)
    flats: list[tuple[tuple[Shape, ...], bool]] = []
    flat_of: dict[torch.Tensor, int] = {}
    taken: set[torch.nn.Module] = set()
    units, modules = [], model.units()
    for unit in (*modules, model):
        members = [module for module in unit.modules() if module not in taken]
        taken.update(members)
        held = [p for module in members for p in module.parameters(recurse=False)]
        for group in group_parameters(p for p in held if p not in flat_of):
            flat_of.update(dict.fromkeys(group, len(flats)))
            flats.append((tuple(tuple(p.shape) for p in group), group[0].requires_grad))
        units.append(tuple(dict.fromkeys(flat_of[parameter] for parameter in held)))
    unread = frozenset(1 + modules.index(unit) for unit in model.units_unread_in_backward())
    return _Structure([units[-1], *units[:-1]], flats, unread)


def count_blocks(spec: models.ModelSpec) -> int:
    if spec.llama is not None:
        return spec.llama.num_hidden_layers
    return len(_structure(spec, None, False).units) - 1


def _dims(setting: Setting, machine: Machine) -> ParallelDims:
    return ParallelDims(machine.gpus, machine.node_size).for_mode(setting.mode, setting.group_size)


@functools.lru_cache(maxsize=64)
def _topology(gpus: int, ranks: int, per_node: int) -> Topology:
    return topology_of([range(first, first + ranks) for first in range(0, gpus, ranks)], per_node)


def route_of(setting: Setting, machine: Machine) -> tuple[Topology, Route]:
    """What the engine finds and chooses. It raises a ValueError for two hops on uneven nodes."""
    topology = _topology(machine.gpus, _dims(setting, machine).shards, machine.node_size)
    gloo = not machine.gpu.cuda
    return topology, choose_route(
        setting.reduce, topology, setting.dtype, torch.float32, gloo, gloo
    )


def shard(setting: Setting, machine: Machine, reference: bool = False) -> Sharded:
    """The model to train, or the objective's frozen reference."""
    dims, dtype = _dims(setting, machine), setting.dtype
    choice = reshard_after_forward(setting.mode, setting.group_size, dims)
    reshard, nearby = resolve_resharding(choice, dims.shards)
    stays = stays_gathered(reshard, is_root=False)

    lora = None if reference else setting.lora
    (root, *inner), grouped, forward_only = _structure(setting.model, lora, reference)
    units = (UnitShape(root, 0, True), *(UnitShape(flats, 1, stays) for flats in inner))
    flats = tuple(
        FlatShape(plan_layout(shapes, dims.shards), trainable, index in root)
        for index, (shapes, trainable) in enumerate(grouped)
    )
    sizes = [flat.layout.numel * dtype.itemsize for flat in flats]

    topology, route = route_of(setting, machine)
    has_kernels = setting.fused and not setting.compile and setting.model.llama is not None
    return Sharded(
        units=units,
        flats=flats,
        slots=plan_slots(units, sizes, 0 if reference else setting.memory_budget),
        forward_only=forward_only,
        dtype=dtype,
        shards=Group(dims.shards),
        replicas=Group(dims.replicas, stride=dims.shards) if dims.replicas > 1 else None,
        secondary_group=Group(nearby) if nearby else None,
        topology=topology,
        route=route,
        sinks=has_kernels and route.dtype == dtype,
        quantized=setting.quantize_gathers,
        cuda=machine.gpu.cuda,
        offloaded=setting.offload and machine.gpu.cuda,
    )
