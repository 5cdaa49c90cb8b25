"""A checkpoint's weights with its LoRA adapter applied, read one box at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from yafsdp.checkpoint.errors import CheckpointError
from yafsdp.checkpoint.stored_tensor import Box, StoredTensor

_PEFT_PREFIX = "base_model.model."


@dataclass(frozen=True)
class Weight:
    """A stored weight, to which `scale * up @ down` is added if it has an adapter."""

    stored: StoredTensor
    down: StoredTensor | None = None  # [rank, in]
    up: StoredTensor | None = None  # [out, rank]
    scale: float = 0.0
    transposed: bool = False  # GPT-2's Conv1D holds [in, out].

    def update(self) -> Callable[[Box], torch.Tensor] | None:
        """Reads the adapter, and returns a function that gives what it adds to a box, in fp32."""
        if self.down is None or self.up is None:
            return None
        down, up = self.down.read().float(), self.up.read().float()
        if self.transposed:
            up, down = down.T, up.T

        def added(box: Box) -> torch.Tensor:
            rows, columns = (slice(side.start, side.stop) for side in box)
            return (up[rows] @ down[:, columns]).mul_(self.scale)

        return added


def merged_weights(
    base: Mapping[str, StoredTensor], adapters: Mapping[str, StoredTensor], lora: Mapping[str, Any]
) -> dict[str, Weight]:
    """The weights by transformers' names. A whole weight in the adapter replaces the base's."""
    weights = {name: Weight(adapters.get(_PEFT_PREFIX + name, base[name])) for name in base}
    for module in {name.rpartition(".lora_")[0] for name in adapters if ".lora_" in name}:
        name = module.removeprefix(_PEFT_PREFIX) + ".weight"
        if name not in weights:
            raise CheckpointError(
                f"cannot merge the adapter {module}: {name} is tied to another weight. "
                "Export the adapter without --merge."
            )
        weights[name] = replace(
            weights[name],
            down=adapters[f"{module}.lora_A.weight"],
            up=adapters[f"{module}.lora_B.weight"],
            scale=lora["lora_alpha"] / lora["r"],
            transposed=bool(lora.get("fan_in_fan_out")),
        )
    return weights
