"""A unit: the modules of one `fully_shard` call, and the flats that they compute with."""

import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NoReturn, Protocol

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from yafsdp.engine import compat
from yafsdp.engine.flat import REPLACED, FlatParamGroup, Site, flat_of
from yafsdp.engine.kept_weight import KeptView
from yafsdp.engine.settings import EngineOptions, UnitSettings, stays_gathered
from yafsdp.engine.subclasses.flat import SubclassFlat
from yafsdp.engine.subclasses.values import check_subclass, has_hooks
from yafsdp.engine.tensor import ShardedTensor
from yafsdp.engine.tensor_parallel.flat import ParallelFlat
from yafsdp.engine.tensor_parallel.weight import ParallelWeight, parallel_weight

_UNIT = "_yafsdp_unit"
# Left on a parameter that a flat has replaced, since another unit's module may hold it too.
_TAKEN = "_yafsdp_taken"
# Left on a module: the names of its parameters that were in `ignored_params`.
_IGNORED = "_yafsdp_ignored"
# Gives the settings for a parameter and its name.
Place = Callable[[nn.Parameter, str], UnitSettings]


class Resettable(Protocol):
    """All that a unit needs to know of its `Engine`."""

    def reset(self) -> None: ...


def unit_of(module: nn.Module) -> "Unit | None":
    return vars(module).get(_UNIT)


def stale_among(parameters: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """The first that looks like a sharded model's parameter, but gets no gradient from it."""
    flats = list(map(flat_of, parameters))
    held = {id(each) for flat in set(flats) if flat is not None for each in flat.parameters}
    for parameter, flat in zip(parameters, flats, strict=True):
        if id(parameter) not in held and (
            flat is not None or REPLACED in vars(parameter) or isinstance(parameter, KeptView)
        ):
            return parameter
    return None


class Unit:
    def __init__(
        self,
        modules: Sequence[nn.Module],
        settings: UnitSettings,
        ignored: Collection[int],
        place: Place,
    ) -> None:
        self.modules, self.settings = list(modules), settings
        self.name = ""
        self.parent: Unit | None = None
        self.children: list[Unit] = []
        self.forward_prefetch: list[Unit] = []
        self.backward_prefetch: list[Unit] = []
        # Set by an explicit unshard(), until the unit's next call or reshard().
        self.requested = False
        # It takes the engine's place around each call. See Note [Whole model].
        self.bypass: Any = None
        # Only the root's values of these three are used.
        self.options = EngineOptions()
        self.is_last_backward = True
        self.engine: Resettable | None = None

        members, children = _members(modules)
        self.flats = _take_parameters(members, ignored, place)
        self.is_parallel = any(flat.is_parallel for flat in self.flats)
        for member in members:
            parameters = compat.parameters_of(member).items()
            if names := {name for name, parameter in parameters if id(parameter) in ignored}:
                vars(member)[_IGNORED] = names
            for buffer in member.buffers(recurse=False):
                if not buffer.is_meta and buffer.device != settings.device:
                    buffer.data = buffer.to(settings.device)
        for child in children:
            if child.parent is None:
                if child.engine is not None:
                    child.engine.reset()
                child.parent, child.engine = self, None
                self.children.append(child)
        for module in modules:
            vars(module)[_UNIT] = self

    @property
    def root(self) -> "Unit":
        return self if self.parent is None else self.parent.root

    @property
    def stays(self) -> bool:
        """Whether the weights stay whole after forward."""
        return stays_gathered(self.settings.reshard_after_forward, is_root=self.parent is None)

    def forget_unshard(self) -> None:
        """Gives the modules their sharded parameters back."""
        self.requested = False
        for flat in self.flats:
            flat.set_unsharded(None)

    def adopt_replaced(self) -> None:
        """Takes in the parameters that a conversion or a load has replaced so far."""
        for flat in self.flats:
            flat.adopt_replaced(strict=False)

    def refuse_late_parameters(self) -> None:
        """Has a parameter that came after `fully_shard` raise when it gets a gradient."""
        if self.settings.mesh.size() == 1:
            return
        for path, module in (named for top in self.modules for named in top.named_modules()):
            for name, parameter in module.named_parameters(recurse=False):
                is_plain = parameter.is_leaf and not isinstance(parameter, ShardedTensor | DTensor)
                is_late = is_plain and name not in vars(module).get(_IGNORED, ())
                if is_late and parameter.requires_grad:
                    parameter.register_hook(functools.partial(_refuse_late, f"{path}.{name}"))

    def walk(self, level: int = 0) -> Iterator[tuple["Unit", int]]:
        yield self, level
        for child in self.children:
            yield from child.walk(level + 1)


def _refuse_late(name: str, grad: torch.Tensor) -> NoReturn:
    raise RuntimeError(
        f"{name.lstrip('.')} was added after fully_shard, so each rank would train a copy of its "
        "own; add it before, and name it in ignored_params if that is what you want"
    )


def _members(modules: Sequence[nn.Module]) -> tuple[list[nn.Module], list[Unit]]:
    """The modules that no earlier unit has, and the units found among them."""
    members: dict[nn.Module, None] = {}
    children: dict[Unit, None] = {}

    def visit(module: nn.Module) -> None:
        if (unit := unit_of(module)) is not None:
            children[unit] = None
        elif module not in members:
            members[module] = None
            for child in module.children():
                visit(child)

    for module in modules:
        visit(module)
    return list(members), list(children)


def group_parameters(parameters: Iterable[nn.Parameter]) -> list[list[nn.Parameter]]:
    """The parameters of each flat, which have one dtype and are all trainable or all frozen."""
    kinds: defaultdict[tuple[torch.dtype, bool], dict[int, nn.Parameter]] = defaultdict(dict)
    for parameter in parameters:
        kinds[parameter.dtype, parameter.requires_grad][id(parameter)] = parameter
    return [list(kind.values()) for kind in kinds.values()]


def _make_flats(names: dict[nn.Parameter, str], place: Place) -> None:
    """Shards these parameters, and leaves on each where it has gone."""
    forms: dict[nn.Parameter, ParallelWeight | None] = {}
    kinds: dict[tuple[UnitSettings, bool, tuple[int, ...]], list[nn.Parameter]] = {}
    for parameter, name in names.items():
        settings = place(parameter, name)
        form = forms[parameter] = parallel_weight(parameter, settings, name)
        if form is None:
            check_subclass(parameter, name, settings.groups.shards.size())
        # Beside TP shards of several shapes, a replicated parameter's copies would be cut apart.
        uneven = form.uneven_dims if form else ()
        kinds.setdefault((settings, has_hooks(parameter), uneven), []).append(parameter)
    for (settings, hooked, _), parameters in kinds.items():
        for group in group_parameters(parameters):
            flat: FlatParamGroup
            if hooked:
                flat = SubclassFlat(group, [names[each] for each in group], settings)
            elif any(forms[each] for each in group):
                flat = ParallelFlat(group, [forms[each] for each in group], settings)
            else:
                flat = FlatParamGroup(group, settings)
            for index, parameter in enumerate(group):
                vars(parameter)[_TAKEN] = flat, index


def _take_parameters(
    members: list[nn.Module], ignored: Collection[int], place: Place
) -> list[FlatParamGroup]:
    """Shards the members' parameters. One that another unit has sharded brings its flat along."""
    sites: list[tuple[Site, nn.Parameter]] = [
        ((module, name), parameter)
        for module in members
        for name, parameter in compat.parameters_of(module).items()
        if parameter is not None and id(parameter) not in ignored
    ]
    fresh: dict[nn.Parameter, str] = {}
    for (module, name), parameter in sites:
        if _TAKEN in vars(parameter) or isinstance(parameter, ShardedTensor):
            continue
        name = f"{type(module).__name__}.{name}"
        if nn.parameter.is_lazy(parameter):
            raise NotImplementedError(f"{name} has no shape yet; run a forward before fully_shard")
        if compat.has_gradient_hooks(parameter):
            warnings.warn(
                f"fully_shard replaces {name}, so its gradient hooks will not run; call "
                "register_post_accumulate_grad_hook on the sharded parameter",
                stacklevel=4,
            )
        fresh.setdefault(parameter, name)
    _make_flats(fresh, place)

    flats: dict[FlatParamGroup, None] = {}
    for site, parameter in sites:
        flat, index = vars(parameter).get(_TAKEN) or _find(parameter, site)
        flats[flat] = None
        if site not in flat.sites[index]:
            flat.sites[index].append(site)
    for flat in flats:
        flat.register()
    return list(flats)


def _find(parameter: torch.Tensor, site: Site) -> tuple[FlatParamGroup, int]:
    if (flat := flat_of(parameter)) is None or not flat.holds(parameter):
        raise ValueError(
            f"{type(site[0]).__name__}.{site[1]} is a copy of a sharded parameter; "
            "give fully_shard ordinary parameters"
        )
    return flat, [ours is parameter for ours in flat.parameters].index(True)
