"""The interface that our decoder and the wrapper of transformers' models share."""

import abc
import contextlib
import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from yafsdp.kernels import nf4
from yafsdp.models.attention import resolve_backend
from yafsdp.models.errors import ModelError
from yafsdp.models.kv_cache import KVCache
from yafsdp.models.lora import PEFT_PREFIX, Adapter, LoraConfig
from yafsdp.models.moe.routing import Routing
from yafsdp.models.nf4 import NF4Linear
from yafsdp.models.shared_prefixes import SharedPrefixes
from yafsdp.models.softmax import PLAIN, Softmax
from yafsdp.models.token_split import WHOLE_ROW, TokenSplit


def seed_for(seed: int, name: str) -> int:
    """Derives a seed for one named tensor, so that its values do not depend on other draws."""
    return int.from_bytes(hashlib.sha256(f"{seed} {name}".encode()).digest()[:7])


class CausalLM(nn.Module, abc.ABC):
    """A causal language model over one packed row of documents."""

    lora: LoraConfig | None = None
    _split: TokenSplit = WHOLE_ROW

    def __init__(self, attention: str, head_dim: int) -> None:
        super().__init__()
        self._attention = attention
        self._head_dim = head_dim

    @abc.abstractmethod
    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        cu_seqlens: Tensor,
        max_seqlen: int,
        targets: Tensor | None = None,
        *,
        last_only: bool = False,
        cache: KVCache | None = None,
        softmax: Softmax = PLAIN,
        prefixes: SharedPrefixes | None = None,
    ) -> Tensor:
        """Returns logits [T, V] for `tokens` [T], D documents bounded by `cu_seqlens` [D + 1].

        With `targets` [T] (already shifted; -100 for none), returns each token's fp32 negative
        log-likelihood under `softmax`. With `last_only`, returns the logits [D, V] of each
        document's last token. The documents fill or continue the rows of a `cache`. `prefixes`
        says which tokens repeat others, and saves work without changing the result.
        """

    def cached_per_token(self, longest: int) -> int:
        """The numbers in a `KVCache` for each token; 0 if texts this long cannot have one."""
        return 0

    @abc.abstractmethod
    def units(self) -> list[nn.Module]:
        """The modules to shard before the root, in the order that they are called."""

    @abc.abstractmethod
    def blocks(self) -> list[nn.Module]:
        """The transformer blocks."""

    def recompute_blocks(self, count: int, mode: str = "full") -> None:
        """Makes the first `count` blocks recompute their activations in backward.

        With "full" such a block keeps only its input. With "selective" it also keeps attention's
        inputs and output, and repeats only what comes after attention.
        """
        raise NotImplementedError

    def divisible_heads(self) -> int:
        """The number of attention heads, which the ranks that split a row must divide."""
        raise NotImplementedError

    def split_rows(self, split: TokenSplit) -> None:
        """Has each forward compute only this rank's share of the row. See Note [Split rows]."""
        if (heads := self.divisible_heads()) % split.size:
            raise ModelError(f"{split.size} ranks cannot share {heads} attention heads")
        self._split = split

    @contextlib.contextmanager
    def whole_rows(self) -> Iterator[None]:
        """Suspends `split_rows`, so that each rank may run a row of its own."""
        split, self._split = self._split, WHOLE_ROW
        try:
            yield
        finally:
            self._split = split

    def _split_for(
        self, last_only: bool, prefixes: SharedPrefixes | None, longest: int
    ) -> TokenSplit:
        """How one forward divides its row."""
        if last_only and self._split.size > 1:
            raise ModelError("last_only needs whole rows, and this model splits them over ranks")
        # Where a cache would be right, no token's values depend on what follows it.
        if prefixes and not last_only and self._split.size == 1 and self.cached_per_token(longest):
            return prefixes
        return self._split

    def use_fp8(self) -> list[list[nn.Parameter]]:
        """Has the blocks' linear layers multiply in fp8. Returns the weights that share a scale."""
        raise ModelError(
            "fp8 needs our own LLaMA, and this model runs on transformers' code; "
            "set train.precision to bf16"
        )

    @abc.abstractmethod
    def compile_blocks(self, **options: Any) -> None:
        """Compiles each block for any number of tokens; `options` go to `torch.compile`."""

    @abc.abstractmethod
    def initial_weights(self, seed: int, device: torch.device) -> Iterator[tuple[str, Tensor]]:
        """Yields unsharded initial values, a few at a time, under the names of `hf_weights`."""

    @abc.abstractmethod
    def _hf_name(self, name: str) -> str:
        """Translates our name for a tensor or module to transformers' name."""

    def _token_modules(self) -> list[nn.Module]:
        """The embedding and the output head."""
        raise NotImplementedError

    def token_tables(self) -> dict[str, nn.Parameter]:
        """The embedding's, then the head's parameters, by transformers' names, tied or not."""
        names = {module: name for name, module in self.named_modules()}
        return {
            self._hf_name(f"{names[module]}.{name}"): parameter
            for module in self._token_modules()
            for name, parameter in module.named_parameters(recurse=False)
        }

    def units_unread_in_backward(self) -> list[nn.Module]:
        """The units whose backward does not read their weights."""
        return []

    def init_buffers(self) -> None:
        """Fills the buffers that `to_empty` left as garbage. Call it before importing weights."""

    def convert_stored(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a checkpoint's tensors under the names and shapes of `hf_weights`.

        Values have `dtype`, `shape` and `read(rows=None)`. Some families store one of the model's
        tensors as many, such as one per expert.
        """
        return dict(stored)

    def pop_auxiliary_loss(self) -> Tensor | None:
        """Returns and clears the last forward's extra loss term, such as an MoE's router loss.

        It is a 0-d mean over that row, already weighted by its coefficient, or None in most models.
        """
        return None

    def pop_routing(self) -> Routing | None:
        """Returns and clears what the routers did in the last forward, if that one trained.

        It is None in a model without experts. Whoever takes it also takes the balancing loss from
        it, which `pop_auxiliary_loss` then no longer gives.
        """
        return None

    def attention_backend(self, device: torch.device, dtype: torch.dtype) -> str:
        """The back end that runs on `device` in `dtype`; raises if the one asked for cannot."""
        return resolve_backend(self._attention, device, dtype, self._head_dim)

    def to_empty(self, *, device: Any, recurse: bool = True) -> Self:
        """Calls `nn.Module.to_empty`, and restores the weight ties that it breaks."""
        first: dict[Tensor, str] = {}
        owners = {
            name: first.setdefault(parameter, name)
            for name, parameter in self.named_parameters(remove_duplicate=False)
        }
        super().to_empty(device=device, recurse=recurse)
        for name, owner in owners.items():
            if self.get_parameter(name) is not self.get_parameter(owner):
                module, _, attribute = name.rpartition(".")
                setattr(self.get_submodule(module), attribute, self.get_parameter(owner))
        return self

    def hf_parameters(self) -> dict[str, Tensor]:
        """Base weights (a tied one once) and stored buffers, under transformers' names."""
        adapters = set(self._lora_matrices().values())
        named: dict[str, Tensor] = {n: p for n, p in self.named_parameters() if p not in adapters}
        if buffers := dict(self.named_buffers()):
            stored = self.state_dict(keep_vars=True)
            named |= {name: buffer for name, buffer in buffers.items() if name in stored}
        return {self._hf_name(n.replace(".base_layer.", ".")): t for n, t in named.items()}

    def hf_weights(self) -> dict[str, Tensor]:
        """`hf_parameters`, with a meta matrix under transformers' name in place of NF4 records."""
        layers = {id(m.nf4_weight): m for m in self.modules() if isinstance(m, NF4Linear)}
        weights = {}
        for name, tensor in self.hf_parameters().items():
            if layer := layers.get(id(tensor)):
                tensor = torch.empty(layer.shape, dtype=layer.dtype, device="meta")
            weights[nf4.matrix_name(name) or name] = tensor
        return weights

    def adapter_parameters(self) -> dict[str, nn.Parameter]:
        """LoRA weights under their names in PEFT's adapter_model.safetensors.

        With `train_embeddings` they include `token_tables`, which stay in `hf_parameters` too.
        """
        tables = self.token_tables() if self.lora and self.lora.train_embeddings else {}
        return self._lora_matrices() | {PEFT_PREFIX + name: p for name, p in tables.items()}

    def _lora_matrices(self) -> dict[str, nn.Parameter]:
        return {
            f"{PEFT_PREFIX}{name}.{matrix}.weight": getattr(layer, matrix)
            for name, layer in self._adapters()
            for matrix in ("lora_A", "lora_B")
        }

    def _adapters(self) -> list[tuple[str, Adapter]]:
        return [
            (module.peft_name(self._hf_name(name)), module)
            for name, module in self.named_modules()
            if isinstance(module, Adapter)
        ]

    @contextlib.contextmanager
    def adapters_disabled(self) -> Iterator[None]:
        """Turns LoRA off. With activation checkpointing, backward must run in this context too."""
        if self.lora and self.lora.train_embeddings:
            raise ModelError("the base model is not kept when LoRA has train_embeddings")
        before = {layer: layer.enabled for _, layer in self._adapters()}
        for layer in before:
            layer.enabled = False
        try:
            yield
        finally:
            for layer, enabled in before.items():
                layer.enabled = enabled

    def initial_adapters(self, seed: int) -> Iterator[tuple[str, Tensor]]:
        """Yields values for the LoRA matrices. A is drawn as in nn.Linear, and B is zero."""
        for name, parameter in self._lora_matrices().items():
            value = torch.zeros(parameter.shape, device="cpu")
            if name.endswith("lora_A.weight"):
                bound = parameter.shape[1] ** -0.5
                generator = torch.Generator().manual_seed(seed_for(seed, name))
                value.uniform_(-bound, bound, generator=generator)
            yield name, value

    def init_adapters(self, seed: int) -> None:
        """Fills the LoRA matrices only, after `to_empty`."""
        fill(self.adapter_parameters(), self.initial_adapters(seed))

    def init_weights(self, seed: int) -> None:
        """Fills all parameters and buffers after `to_empty`, identically on any number of ranks."""
        self.init_buffers()
        fill(self.hf_parameters(), self.initial_weights(seed, next(self.parameters()).device))
        self.init_adapters(seed)


@torch.no_grad()
def fill(tensors: Mapping[str, Any], values: Iterable[tuple[str, Tensor]]) -> None:
    """Copies in whole values, and quantises those that `tensors` hold in NF4."""
    for name, value in values:
        if name in tensors:
            tensors[name].copy_(value)
        else:
            tensors[nf4.packed_name(name)].copy_(nf4.quantize(value, value.shape))
