"""Any causal language model of transformers, unpatched, behind our interface."""

import contextlib
import functools
import inspect
import logging
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from yafsdp.kernels.cross_entropy import IGNORE_INDEX
from yafsdp.models.attention import Packing, attend
from yafsdp.models.base import CausalLM
from yafsdp.models.errors import ModelError
from yafsdp.models.hf import config as hf_config
from yafsdp.models.hf import lazy_logits, weights
from yafsdp.models.hf.lazy_logits import Projection
from yafsdp.models.hf.rope import RopePerDocument
from yafsdp.models.kv_cache import KVCache
from yafsdp.models.llama.ops import select_ops
from yafsdp.models.shared_prefixes import SharedPrefixes
from yafsdp.models.softmax import PLAIN, Softmax

logger = logging.getLogger(__name__)

# These families mix tokens only through transformers' attention interface, and pass it all their
# attention options. The tests compare each with its own eager code, document by document.
PACKED_MODEL_TYPES = frozenset(
    {
        "cohere",
        "gemma",
        "gemma2",
        "gemma3_text",
        "gpt2",
        "gpt_neox",
        "granite",
        "llama",
        "mistral",
        "mixtral",
        "olmo2",
        "olmoe",
        "phi",
        "phi3",
        "qwen2",
        "qwen3",
        "qwen3_moe",
        "smollm3",
        "starcoder2",
    }
)
_PACKED_ATTENTION = "yafsdp_packed"


@torch.compiler.disable
def _packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    packing: Packing | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface: [1, heads, T, D] in, [1, T, heads, D] out."""
    if packing is None:  # GPT-2 in transformers 5.0 drops the keywords of its call.
        raise ModelError(
            f"transformers {transformers.__version__} does not pass the documents' bounds on to "
            f"{type(module).__name__}; upgrade it, or set model.fused to false"
        )
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    out = attend(
        q, k, v, packing, scale=scaling, window=sliding_window, softcap=softcap, dropout=dropout
    )
    # Compiled code guards on a view's base, which would differ with the number of documents.
    return torch.ops.aten._unsafe_view(out.contiguous(), (1, *out.shape)), None


def _padded(
    tokens: Tensor, cu_seqlens: Tensor, longest: int
) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor]]:
    """A row [D, longest] for each document, their mask, and each token's row and column."""
    index = torch.arange(len(tokens), dtype=cu_seqlens.dtype, device=tokens.device)
    documents = torch.searchsorted(cu_seqlens, index, right=True) - 1
    real = documents, (index - cu_seqlens[documents]).long()
    rows = tokens.new_zeros(len(cu_seqlens) - 1, longest).index_put_(real, tokens)
    mask = torch.arange(longest, device=tokens.device) < cu_seqlens.diff()[:, None]
    return rows, mask.long(), real


def _names_loss_function(model: nn.Module) -> bool:
    """False for a family with a cross-entropy of its own, which labels would run on all logits."""
    classes = type(model).__mro__
    return any(
        "loss_function" in inspect.unwrap(method).__code__.co_names
        for own in classes[: classes.index(transformers.PreTrainedModel)]
        for method in vars(own).values()
        if inspect.isfunction(method)
    )


@functools.cache
def _warn_of_held_logits(family: str, reason: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        logger.warning(
            "this %r model holds all the logits of a micro-batch, because %s; "
            "if memory is short, lower train.micro_batch_size or data.seq_len",
            family,
            reason,
        )


class TransformersLM(CausalLM):
    """Calls the model once per row, so that ranks call the same units whatever their documents.

    A family in `PACKED_MODEL_TYPES` gets the packed row and our attention. Any other may mix
    tokens in ways that know nothing of documents (convolutions, recurrent state, ALiBi), so it
    gets one right-padded row per document. Either kind gets the loss that works on slices of the
    vocabulary. With `pack=False` no family is packed, and all the logits are held.
    """

    def __init__(self, config: dict[str, Any], attention: str, dropout: bool, pack: bool) -> None:
        parsed = hf_config.parse(config)
        text = parsed.get_text_config()
        super().__init__(attention, hf_config.attention_shape(text)[1])
        if not dropout:
            hf_config.remove_dropout(parsed)
        if getattr(text, "is_causal", None) is False:  # Tokens would see their own targets.
            text.is_causal = parsed.is_causal = True
        # Against overflow in fp16, RWKV would divide its weights in place for each evaluation.
        if getattr(text, "rescale_every", 0):
            text.rescale_every = 0
        self._parsed = parsed
        self._max_positions = hf_config.max_positions(parsed)
        self.packed = pack and parsed.model_type in PACKED_MODEL_TYPES
        self.hf = hf_config.skeleton(parsed, self._choose_attention(text))
        self.hf.loss_function = self._zero_loss
        self.ops, self._chunks = select_ops(fused=pack), pack
        self._uses_loss_function = _names_loss_function(self.hf)
        self._auxiliary_loss: Tensor | None = None
        self._block_names = weights.block_names(self.hf)
        self._rope = RopePerDocument(self.hf, self.packed)

    def _choose_attention(self, text: Any) -> str | None:
        if self.packed:
            transformers.AttentionInterface.register(_PACKED_ATTENTION, _packed_attention)
            return _PACKED_ATTENTION
        if self._attention not in ("auto", "sdpa"):
            raise ModelError(
                f"this {self._parsed.model_type!r} model uses transformers' own attention; "
                f"set attention to 'auto', not {self._attention!r}"
            )
        # transformers' SDPA path silently drops the cap on attention logits.
        return "eager" if getattr(text, "attn_logit_softcapping", None) else None

    def recompute_blocks(self, count: int, mode: str = "full") -> None:
        if mode != "full":
            raise ModelError(
                f"this {self._parsed.model_type!r} model runs on transformers' code, whose blocks "
                f"can only be recomputed whole; set train.recompute_mode to 'full', not {mode!r}"
            )
        if not self.hf.supports_gradient_checkpointing:
            raise ModelError(
                f"{self._parsed.model_type!r} models cannot recompute activations; "
                "set recompute_layers to 0"
            )
        # Early releases of transformers 5 have only the name that later ones deprecate.
        enable = getattr(self.hf, "activation_checkpointing_enable", None)
        (enable or self.hf.gradient_checkpointing_enable)({"use_reentrant": False})
        for block in self.blocks()[count:]:
            if isinstance(block, transformers.GradientCheckpointingLayer):
                block.gradient_checkpointing = False

    def divisible_heads(self) -> int:
        family = self._parsed.model_type
        if family not in PACKED_MODEL_TYPES:
            raise ModelError(
                f"a {family!r} model cannot split a row over ranks, because its tokens mix outside "
                f"our attention. These families can: {', '.join(sorted(PACKED_MODEL_TYPES))}"
            )
        if not self.packed:
            raise ModelError(f"a {family!r} model splits a row only if model.fused is true")
        return hf_config.attention_shape(self._parsed.get_text_config())[0]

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
        if self._max_positions is not None and max_seqlen > self._max_positions:
            raise ModelError(
                f"a document has {max_seqlen} tokens, and the model has only "
                f"{self._max_positions} positions; lower the sequence length"
            )
        split = self._split_for(last_only and targets is None, prefixes, max_seqlen)
        # Texts that may have a cache all get the same frequencies, so one call makes their tables.
        bounds = cu_seqlens if cache is None else cu_seqlens[:: len(cu_seqlens) - 1]
        self._rope.row = positions, bounds, split
        training, real = targets is not None, None
        if self.packed:
            packing = Packing(len(tokens), cu_seqlens, max_seqlen, self._attention, split, cache)
            inputs = {"position_ids": split.share(positions)[None], "packing": packing}
            rows = split.share(tokens)[None]
        else:
            rows, mask, real = _padded(tokens, cu_seqlens, max_seqlen)
            inputs = {"attention_mask": mask}
        head = self.hf.get_output_embeddings()
        obstacle = lazy_logits.obstacle(head)
        lazy = self._chunks and (training or last_only) and not obstacle
        with lazy_logits.lazy_head(head) if lazy else contextlib.nullcontext():
            logits, reason = lazy_logits.resolve(self._logits(rows, inputs, training))

        def by_token(padded: Tensor) -> Tensor:
            return padded.squeeze(0) if real is None else padded[real]

        if targets is None:
            last = cu_seqlens[1:] - 1
            if isinstance(logits, Projection):
                return logits.logits(by_token(logits.hidden)[last])
            return (
                by_token(logits)[last] if last_only else split.join(by_token(logits), len(tokens))
            )
        own_targets = split.share(targets, IGNORE_INDEX)
        if isinstance(logits, Projection) and logits.softcap and softmax.excluded is not None:
            logits, reason = logits.logits(logits.hidden), "it caps those of ids with no token"
        if isinstance(logits, Projection):
            hidden = by_token(logits.hidden)
            options = softmax.loss_options(logits.weight, logits.bias, logits.scale, logits.softcap)
            losses = self.ops.linear_cross_entropy(hidden, logits.weight, own_targets, **options)
        else:
            if self._chunks:
                _warn_of_held_logits(self._parsed.model_type, obstacle or reason)
            losses = F.cross_entropy(
                softmax.logits(by_token(logits)), own_targets, reduction="none"
            )
        return split.join(losses, len(tokens))

    def cached_per_token(self, longest: int) -> int:
        if not self.packed or longest > self._rope.fixed_up_to:
            return 0
        text = self._parsed.get_text_config()
        heads, head_dim = hf_config.attention_shape(text)
        kv_heads = getattr(text, "num_key_value_heads", None) or heads
        return 2 * len(self._block_names) * kv_heads * head_dim

    def _logits(self, rows: Tensor, inputs: dict[str, Any], training: bool) -> Tensor:
        """Returns the model's logits and stores its auxiliary loss. See Note [Lazy logits].

        Given labels, a model returns `loss_function(...)` plus its own terms. Our loss function
        returns 0, so what comes back is exactly those terms, whatever the family calls them.
        """
        pass_labels = training and self._uses_loss_function
        if pass_labels:
            inputs["labels"] = rows
            self._uses_loss_function = False  # `_zero_loss` sets it again if the model calls it.
        output = self.hf(input_ids=rows, use_cache=False, return_dict=True, **inputs)
        self._auxiliary_loss = None
        if pass_labels and self._uses_loss_function:
            self._auxiliary_loss = output.loss if output.loss.requires_grad else None
        elif training and isinstance(getattr(output, "aux_loss", None), Tensor):
            raise ModelError(
                f"{self._parsed.model_type!r} models mix their auxiliary loss into the main one, "
                "where it cannot be weighted; set output_router_logits to false"
            )
        return output.logits

    def _zero_loss(self, logits: Tensor, *_: Any, **__: Any) -> Tensor:
        # A family that never calls this has its cross-entropy built in, and gets no more labels.
        self._uses_loss_function = True
        return torch.zeros((), dtype=torch.float32, device=logits.device)

    def pop_auxiliary_loss(self) -> Tensor | None:
        loss, self._auxiliary_loss = self._auxiliary_loss, None
        return loss

    def attention_backend(self, device: torch.device, dtype: torch.dtype) -> str:
        return super().attention_backend(device, dtype) if self.packed else "transformers"

    def units(self) -> list[nn.Module]:
        # Some families read embeddings outside their call, so those stay with the root.
        return self.blocks()

    def blocks(self) -> list[nn.Module]:
        return [self.hf.get_submodule(name) for name in self._block_names]

    def compile_blocks(self, **options: Any) -> None:
        for block in self.blocks():
            block.compile(**{"dynamic": True, **options})

    def initial_weights(self, seed: int, device: torch.device) -> Iterator[tuple[str, Tensor]]:
        wanted = self.hf_weights().keys()
        values = weights.initial_values(self._parsed, seed, device)
        return ((name, value) for name, value in values if name in wanted)

    @torch.no_grad()
    def init_buffers(self) -> None:
        if buffers := dict(self.hf.named_buffers()):
            for name, value in weights.light_twin(self._parsed, 0).named_buffers():
                buffers[name].copy_(value)

    def convert_stored(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        return weights.convert_stored(hf_config.skeleton(self._parsed), stored)

    def _token_modules(self) -> list[nn.Module]:
        modules = self.hf.get_input_embeddings(), self.hf.get_output_embeddings()
        return [module for module in modules if module is not None]

    def _hf_name(self, name: str) -> str:
        return name.removeprefix("hf.")
