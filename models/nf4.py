"""QLoRA's base: the blocks' frozen linear layers, held in 4 bits. See Note [NF4 records]."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from yafsdp.kernels import nf4
from yafsdp.models.errors import ModelError

# The layers that only multiply and add a bias, each with whether its weight is [in, out]. Other
# subclasses of `nn.Linear`, such as routers, have a forward of their own.
_TRANSPOSED = {"Linear": False, "FalconLinear": False, "Conv1D": True}


class NF4Linear(nn.Module):
    """Its records are an ordinary frozen parameter, which is sharded and saved as any other."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        weight = layer.weight
        self.shape, self.dtype = tuple(weight.shape), weight.dtype
        self.transposed = _TRANSPOSED[type(layer).__name__]
        self.out_features, self.in_features = self.shape[:: -1 if self.transposed else 1]
        records = nf4.count_records(weight.numel()), nf4.RECORD_BYTES
        self.nf4_weight = nn.Parameter(weight.new_empty(records, dtype=torch.uint8), False)
        self.register_parameter("bias", layer.bias)

    @property
    def weight(self) -> Tensor:
        """A decoded copy, for those of transformers' models that read a layer's weight."""
        like = self.nf4_weight.new_empty(0, dtype=self.dtype)
        return torch.ops.yafsdp.nf4_dequantize(self.nf4_weight, like, *self.shape)

    def forward(self, x: Tensor) -> Tensor:
        bias: Any = self.bias
        return nf4.linear(x, self.nf4_weight, self.shape, bias, self.transposed)


def quantize_layers(model: nn.Module, blocks: Sequence[nn.Module]) -> None:
    """Replaces the linear layers in a meta model's `blocks`, but not those that share a weight."""
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    layers: list[tuple[nn.Module, str, Any]] = [
        (block, name, layer)
        for block in blocks
        for name, layer in block.named_modules()
        if type(layer).__name__ in _TRANSPOSED and uses[cast(Any, layer).weight] == 1
    ]
    frozen = {p for block in blocks for p in block.parameters() if not p.requires_grad}
    share = sum(layer.weight.numel() for *_, layer in layers) / sum(p.numel() for p in frozen)
    # `models/moe/` gives a `grouping` to the modules of experts that it runs.
    if any(hasattr(module, "grouping") for module in model.modules()):
        raise ModelError("nf4 quantises linear layers, and this model's weights are in experts")
    if share < 0.5:
        raise ModelError(
            f"nf4 quantises linear layers, which hold only {share:.0%} of this model's blocks"
        )
    for block, name, layer in layers:
        block.set_submodule(name, NF4Linear(layer))
