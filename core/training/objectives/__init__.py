"""One module for each built-in value of a recipe's `objective`. It names its class as `OBJECTIVE`.

Listing them loads no torch. A plugin's objective is a variant of one of them.
"""

import functools
import importlib
import pkgutil
from typing import TYPE_CHECKING

from yafsdp import plugins
from yafsdp.errors import UsageError

if TYPE_CHECKING:
    from yafsdp.training.objective import Objective


def objective_names() -> tuple[str, ...]:
    return tuple(module.name for module in pkgutil.iter_modules(__path__))


def builtin_name(name: str) -> str:
    """The objective whose data and recipe keys this one has."""
    if (variant := plugins.OBJECTIVES.get(name)) is None:
        return name
    if variant.like not in objective_names():
        raise UsageError(
            f"the objective {name}: `like` should be one of {', '.join(objective_names())}, "
            f"not {variant.like!r:.80}"
        )
    return variant.like


def objective_class(name: str) -> "type[Objective]":
    if (builtin := builtin_name(name)) not in objective_names():
        raise ValueError(f"there is no objective {name!r}, only {', '.join(objective_names())}")
    base = importlib.import_module(f"{__name__}.{builtin}").OBJECTIVE
    return _mixed(plugins.OBJECTIVES[name].methods, base) if name in plugins.OBJECTIVES else base


@functools.cache
def _mixed(methods: type, base: type) -> "type[Objective]":
    return type(methods.__name__, (methods, base), {})
