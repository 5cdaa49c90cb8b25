"""A model's units, flats and slots as the trainer shards it, from the engine's own layout code."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch

from yafsdp import models
from yafsdp.engine.layout import Layout, Shape, plan_layout
from yafsdp.engine.schedule import Slots, UnitShape, plan_slots
from yafsdp.engine.topology import Reduction, Topology, choose_reduction, topology_of, wire_dtype
from yafsdp.planning.machine import Group, Machine
from yafsdp.planning.setting import Setting


class Flat(NamedTuple):
    layout: Layout
    trainable: bool
    in_root: bool


@dataclass(frozen=True)
class Sharded:
    """One sharded model. Unit 0 is the root, and the others follow in the order of their calls."""

    units: tuple[UnitShape, ...]
    flats: tuple[Flat, ...]
    slots: Slots
    forward_only: frozenset[int]  # units whose backward reads no weights
    dtype: torch.dtype
    shards: Group
    replicas: Group | None
    neighbours: Group | None  # who keep hpz's second shards
    topology: Topology  # of `shards`
    reduction: Reduction
    wire: torch.dtype
    sinks: bool  # whether kernels write weight gradients into the buffer that is sent
    quantized: bool
    cuda: bool
    offloaded: bool

    @property
    def hops(self) -> tuple[Group, ...]:
        """The groups that a gradient passes through. See Note [Two hops]."""
        if self.reduction != "two_hop":
            return (self.shards,)
        nodes = self.topology.nodes
        return Group(self.shards.size // nodes), Group(nodes, stride=self.shards.size // nodes)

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


class _Parameters(NamedTuple):
    """A flat before it has a layout."""

    shapes: tuple[Shape, ...]
    trainable: bool


@functools.lru_cache(maxsize=16)
def _group_parameters(
    spec: models.ModelSpec, lora: models.LoraConfig | None, frozen: bool
) -> tuple[list[tuple[int, ...]], list[_Parameters]]:
    """Each unit's flats, and each flat's parameters, as `fully_shard` would take them."""
    model = models.build(spec, lora=lora, frozen=frozen)
    flats: list[_Parameters] = []
    flat_of: dict[torch.Tensor, int] = {}
    taken: set[torch.nn.Module] = set()
    units = []
    for unit in (*model.units(), model):
        members = [module for module in unit.modules() if module not in taken]
        taken.update(members)
        held = dict.fromkeys(p for module in members for p in module.parameters(recurse=False))
        kinds: dict[bool, list[torch.Tensor]] = {}
        for parameter in held:
            if parameter not in flat_of:
                kinds.setdefault(parameter.requires_grad, []).append(parameter)
        for trainable, kind in kinds.items():
            flat_of.update(dict.fromkeys(kind, len(flats)))
            flats.append(_Parameters(tuple(tuple(p.shape) for p in kind), trainable))
        units.append(tuple(dict.fromkeys(flat_of[parameter] for parameter in held)))
    return [units[-1], *units[:-1]], flats


def count_blocks(spec: models.ModelSpec) -> int:
    if spec.llama is not None:
        return spec.llama.num_hidden_layers
    return len(_group_parameters(spec, None, False)[0]) - 1


def _shard_ranks(setting: Setting, machine: Machine) -> int:
    group = setting.group_size or machine.node_size
    return min(group, machine.gpus) if setting.mode == "hybrid" else machine.gpus


@functools.lru_cache(maxsize=64)
def _topology(gpus: int, ranks: int, per_node: int) -> Topology:
    return topology_of([range(first, first + ranks) for first in range(0, gpus, ranks)], per_node)


def reduction_of(setting: Setting, machine: Machine) -> tuple[Topology, Reduction]:
    """What the engine finds and chooses. Raises its ValueError for two hops on uneven nodes."""
    topology = _topology(machine.gpus, _shard_ranks(setting, machine), machine.node_size)
    dtypes = setting.dtype, torch.float32
    return topology, choose_reduction(setting.reduce, topology, *dtypes, gloo=not machine.gpu.cuda)


def shard(setting: Setting, machine: Machine, reference: bool = False) -> Sharded:
    """The model to train, or DPO's frozen reference."""
    mode, dtype = setting.mode, setting.dtype
    group = setting.group_size or machine.node_size
    shards, replicas, neighbours = Group(_shard_ranks(setting, machine)), None, None
    if shards.size < machine.gpus:
        replicas = Group(machine.gpus // group, stride=group)
    elif mode == "hpz" and 1 < group < machine.gpus:
        neighbours = Group(group)
    stays = mode == "zero2" or (mode == "hpz" and group == 1)

    lora = None if reference else setting.lora
    (root, *inner), grouped = _group_parameters(setting.model, lora, reference)
    units = (UnitShape(root, 0, True), *(UnitShape(flats, 1, stays) for flats in inner))
    flats = tuple(
        Flat(plan_layout(shapes, shards.size), trainable, index in root)
        for index, (shapes, trainable) in enumerate(grouped)
    )
    sizes = [flat.layout.numel * dtype.itemsize for flat in flats]

    topology, reduction = reduction_of(setting, machine)
    wire = wire_dtype(dtype, torch.float32, reduction)
    has_kernels = setting.fused and not setting.compile and setting.model.llama is not None
    return Sharded(
        units=units,
        flats=flats,
        slots=plan_slots(units, sizes, 0 if reference else setting.memory_budget),
        forward_only=frozenset([1] if setting.model.llama else []),  # the embedding
        dtype=dtype,
        shards=shards,
        replicas=replicas,
        neighbours=neighbours,
        topology=topology,
        reduction=reduction,
        wire=wire,
        sinks=has_kernels and wire == dtype,
        quantized=setting.quantize_gathers,
        cuda=machine.gpu.cuda,
        offloaded=setting.offload and machine.gpu.cuda,
    )
