"""A transformers model with experts, whose routing we record and whose balancing loss we take."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from yafsdp.models.hf.config import has_balancing_loss
from yafsdp.models.hf.wrapper import TransformersLM
from yafsdp.models.kv_cache import KVCache
from yafsdp.models.moe.experts import find_experts, use_grouped_matmuls
from yafsdp.models.moe.routing import Balancing, Routing
from yafsdp.models.shared_prefixes import SharedPrefixes
from yafsdp.models.softmax import PLAIN, Softmax


class _Recorder:
    """Fills `routing` while a forward runs. A recomputation comes later, and records nothing."""

    routing: Routing | None = None

    def note_choice(self, layer: int, chosen: Tensor) -> None:
        if self.routing is not None:
            self.routing.count(layer, chosen)

    @torch.compiler.disable
    def note_logits(self, index: int, _router: nn.Module, _inputs: Any, output: Any) -> None:
        if self.routing is not None:
            logits = output[index] if isinstance(output, tuple) else output
            self.routing.logits.append(logits.flatten(0, -2))


class MixtureLM(TransformersLM):
    """A family whose experts or balancing loss are of another form keeps its own code for them."""

    def __init__(self, config: dict[str, Any], attention: str, dropout: bool, pack: bool) -> None:
        super().__init__(config, attention, dropout, pack)
        self._recorder = _Recorder()
        self._routing: Routing | None = None
        layers = find_experts(self.hf)
        for layer, experts in enumerate(layers):
            use_grouped_matmuls(experts, pack, functools.partial(self._recorder.note_choice, layer))
        self._load_shape = len(layers), max((len(m.down_proj) for m in layers), default=0)
        self._balancing = self._take_over_balancing() if layers else None

    def _take_over_balancing(self) -> Balancing | None:
        """Records the routers' logits in transformers' place, if it would add its usual loss."""
        hf, text = self.hf, self.hf.config.get_text_config()
        usual = has_balancing_loss(self._parsed)
        settings = [
            getattr(hf, key, None) for key in ("router_aux_loss_coef", "num_experts_per_tok")
        ]
        if not (usual and getattr(text, "output_router_logits", False)) or None in settings:
            return None
        recorded = hf.base_model.can_record_outputs.get("router_logits")
        if not isinstance(getattr(recorded, "target_class", None), type):
            return None
        place = (recorded.layer_name or "").strip(".")
        for name, module in hf.named_modules():
            if isinstance(module, recorded.target_class) and place in name:
                hook = functools.partial(self._recorder.note_logits, recorded.index)
                module.register_forward_hook(hook)
        hf.config.output_router_logits = text.output_router_logits = False
        return Balancing(hf.router_aux_loss_coef, hf.num_experts_per_tok)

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
        self._routing = None
        if targets is not None and torch.is_grad_enabled() and self._load_shape[0]:
            places = self._places(len(tokens), cu_seqlens, max_seqlen)
            load = tokens.new_zeros(self._load_shape, dtype=torch.int64)
            self._routing = Routing(places, len(tokens), self._split, load, self._balancing)
        self._recorder.routing = self._routing
        try:
            inputs = tokens, positions, cu_seqlens, max_seqlen, targets
            # No prefix is shared: each sample's balancing loss needs all of its tokens.
            return super().forward(*inputs, last_only=last_only, cache=cache, softmax=softmax)
        finally:
            self._recorder.routing = None

    def _places(self, tokens: int, cu_seqlens: Tensor, longest: int) -> Tensor:
        """Where in the row each token lies that the layers see, with `tokens` for padding."""
        like: dict[str, Any] = {"dtype": cu_seqlens.dtype, "device": cu_seqlens.device}
        if self.packed:
            return self._split.share(torch.arange(tokens, **like), tokens)
        places = cu_seqlens[:-1, None] + torch.arange(longest, **like)  # [D, longest]
        return places.masked_fill_(places >= cu_seqlens[1:, None], tokens).flatten()

    def pop_routing(self) -> Routing | None:
        routing, self._routing = self._routing, None
        return routing

    def pop_auxiliary_loss(self) -> Tensor | None:
        if self._balancing is None or (routing := self.pop_routing()) is None:
            return super().pop_auxiliary_loss()
        bounds = torch.arange(2, device=routing.places.device) * routing.tokens
        loss = routing.balancing_loss(bounds, bounds.new_ones(1))
        return loss if loss is not None and loss.requires_grad else None
