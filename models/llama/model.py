"""Our decoder over a packed row. A weight is read only inside the call of the unit that owns it."""

import itertools
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn

from yafsdp.kernels import fp8
from yafsdp.kernels.cross_entropy import IGNORE_INDEX
from yafsdp.models.attention import Packing
from yafsdp.models.base import CausalLM, seed_for
from yafsdp.models.errors import ModelError
from yafsdp.models.kv_cache import KVCache
from yafsdp.models.llama.block import RECOMPUTE_MODES, Block, RMSNorm
from yafsdp.models.llama.config import LlamaConfig
from yafsdp.models.llama.ops import Ops
from yafsdp.models.llama.rope import attention_factor, rotary_frequencies
from yafsdp.models.shared_prefixes import SharedPrefixes
from yafsdp.models.softmax import PLAIN, Softmax

_WRAPPED_NAMES = {"hf.lm_head.": "head.", "hf.model.norm.": "head.norm.", "hf.model.": ""}


class Embedding(nn.Module):
    def __init__(self, config: LlamaConfig, ops: Ops) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(config.vocab_size, config.hidden_size))
        self.pad = None if config.pad_token_id is None else config.pad_token_id % config.vocab_size
        self.ops = ops

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.ops.embedding(tokens, self.weight)
        if self.pad is not None and x.requires_grad:
            # As in transformers, looking up the pad token gives its row no gradient.
            x = torch.where((tokens == self.pad)[:, None], x.detach(), x)
        return x


class Head(nn.Module):
    """The final norm, the output weight and the loss, as one unit."""

    def __init__(self, config: LlamaConfig, ops: Ops) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(config.vocab_size, config.hidden_size))
        self.norm = RMSNorm(config, ops)
        self.ops = ops

    def forward(self, x: Tensor, targets: Tensor | None, softmax: Softmax = PLAIN) -> Tensor:
        if targets is None:
            return self.ops.linear(self.norm(x), self.weight)
        options = softmax.loss_options(self.weight)
        return self.ops.linear_cross_entropy(self.norm(x), self.weight, targets, **options)


def _rename_wrapped(_: nn.Module, state: dict[str, Any], prefix: str, *__: Any) -> None:
    """Lets a state dict load that was saved while its family ran on transformers' code."""
    for key in list(state):
        for old, new in _WRAPPED_NAMES.items():
            if key.startswith(prefix + old):
                state[prefix + new + key.removeprefix(prefix + old)] = state.pop(key)
                break


class Llama(CausalLM):
    """LLaMA, Mistral or Qwen, as `config` says. The root holds no parameter and no buffer."""

    def __init__(self, config: LlamaConfig, ops: Ops, attention: str) -> None:
        super().__init__(attention, config.head_dim)
        self.config = config
        self.embed_tokens = Embedding(config, ops)
        self.layers = nn.ModuleList(
            Block(config, ops, config.window(layer)) for layer in range(config.num_hidden_layers)
        )
        self.head = Head(config, ops)
        if config.tie_word_embeddings:
            self.head.weight = self.embed_tokens.weight
        # This is not a buffer, because `to_empty` would wipe it and `.to(bfloat16)` would round it.
        self._frequencies: dict[torch.device, Tensor] = {}
        self.register_load_state_dict_pre_hook(_rename_wrapped)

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
        split = self._split_for(last_only and targets is None, prefixes, max_seqlen)
        device = positions.device
        if device not in self._frequencies:
            self._frequencies[device] = rotary_frequencies(self.config).to(device)
        angles = split.share(positions)[:, None].float() * self._frequencies[device]
        packing = Packing(len(tokens), cu_seqlens, max_seqlen, self._attention, split, cache)
        packing.cos, packing.sin = angles.cos(), angles.sin()
        if (factor := attention_factor(self.config)) != 1:
            packing.cos, packing.sin = packing.cos * factor, packing.sin * factor

        x = self.embed_tokens(split.share(tokens))
        for block in self.layers:
            x = block(x, packing)
        if last_only and targets is None:
            x = x[cu_seqlens[1:] - 1]
        own_targets = None if targets is None else split.share(targets, IGNORE_INDEX)
        return split.join(self.head(x, own_targets, softmax), len(tokens))

    def cached_per_token(self, longest: int) -> int:
        return 2 * len(self.layers) * self.config.num_key_value_heads * self.config.head_dim

    def units(self) -> list[nn.Module]:
        return [self.embed_tokens, *self.layers, self.head]

    def blocks(self) -> list[nn.Module]:
        return list(self.layers)

    def units_unread_in_backward(self) -> list[nn.Module]:
        # A lookup's backward reads only the tokens. A tied head does its own all-gather.
        return [self.embed_tokens]

    def recompute_blocks(self, count: int, mode: str = "full") -> None:
        if mode not in RECOMPUTE_MODES:
            raise ModelError(
                f"unknown recompute mode {mode!r}; choose from {', '.join(RECOMPUTE_MODES)}"
            )
        for index, block in enumerate(self.layers):
            vars(block)["recompute"] = mode if index < count else None

    def divisible_heads(self) -> int:
        return self.config.num_attention_heads

    def use_fp8(self) -> list[list[nn.Parameter]]:
        if self.lora and self.lora.base_precision == "nf4":
            raise ModelError(
                "fp8 cannot multiply by a base in NF4; set train.precision to bf16, or "
                "lora.base_precision to auto"
            )
        if not self.head.ops.fused:
            raise ModelError("fp8 needs our kernels; set model.fused to true, or use bf16")
        config = self.config
        widths = {
            "hidden_size": config.hidden_size,
            "intermediate_size": config.intermediate_size,
            "num_key_value_heads * head_dim": config.num_key_value_heads * config.head_dim,
        }
        for name, width in widths.items():
            if width % fp8.MULTIPLE:
                raise ModelError(
                    f"fp8 needs {name} to be a multiple of {fp8.MULTIPLE}, and it is {width}; "
                    "set train.precision to bf16"
                )
        groups: list[list[Any]] = [
            [getattr(layer, "base_layer", layer) for layer in layers]
            for block in cast(list[Block], self.blocks())
            for layers in block.projections()
        ]
        for layer in itertools.chain(*groups):
            vars(layer)["fp8"] = True
        return [[layer.weight for layer in layers] for layers in groups]

    def compile_blocks(self, **options: Any) -> None:
        for block in self.layers:
            block.compile(**options)

    def initial_weights(self, seed: int, device: torch.device) -> Iterator[tuple[str, Tensor]]:
        shapes = {name: parameter.shape for name, parameter in self.hf_weights().items()}
        for name, shape in shapes.items():
            if name.endswith("norm.weight"):
                yield name, torch.ones(shape, device=device)
            elif name.endswith("bias"):
                yield name, torch.zeros(shape, device=device)
            else:
                generator = torch.Generator(device).manual_seed(seed_for(seed, name))
                std = self.config.initializer_range
                yield name, torch.empty(shape, device=device).normal_(0, std, generator=generator)

    def _token_modules(self) -> list[nn.Module]:
        return [self.embed_tokens, self.head]

    def _hf_name(self, name: str) -> str:
        return "lm_head.weight" if name == "head.weight" else f"model.{name.removeprefix('head.')}"
