"""One module for each value of a recipe's `objective`, which names its class as `OBJECTIVE`.

Listing them loads no torch.
"""

import importlib
import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from yafsdp.training.objective import Objective


def objective_names() -> tuple[str, ...]:
    return tuple(module.name for module in pkgutil.iter_modules(__path__))


def objective_class(name: str) -> "type[Objective]":
    if name not in objective_names():
        raise ValueError(f"there is no objective {name!r}, only {', '.join(objective_names())}")
    return importlib.import_module(f"{__name__}.{name}").OBJECTIVE
