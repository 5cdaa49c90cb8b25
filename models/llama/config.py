"""The shape of our LLaMA, and which Hugging Face configs it implements."""

import math
from dataclasses import dataclass, field
from typing import Any

from yafsdp.models.errors import ModelError

# These are far above any real model. They catch a mistyped size before anything is built.
_LIMITS = {
    "vocab_size": 2**24,
    "hidden_size": 2**18,
    "intermediate_size": 2**20,
    "num_hidden_layers": 4096,
    "num_attention_heads": 4096,
    "num_key_value_heads": 4096,
    "head_dim": 4096,
}
_ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


@dataclass(frozen=True)
class LlamaConfig:
    """Fields have the names and meanings that they have in config.json."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    rope_type: str = "default"
    rope_scaling: dict[str, float] = field(default_factory=dict, hash=False)
    tie_word_embeddings: bool = False
    pad_token_id: int | None = None
    initializer_range: float = 0.02

    def __post_init__(self) -> None:
        for key in _LIMITS:
            check_size(key, getattr(self, key))
        for key in ("rms_norm_eps", "rope_theta", "initializer_range"):
            _check_positive(key, getattr(self, key))
        for key in _ROPE_KEYS[self.rope_type]:
            _check_positive(f"{key} of the {self.rope_type} rope", self.rope_scaling.get(key))
        if self.num_attention_heads % self.num_key_value_heads:
            raise ModelError(
                f"num_attention_heads ({self.num_attention_heads}) must be a multiple of "
                f"num_key_value_heads ({self.num_key_value_heads})"
            )
        if self.hidden_size % self.num_attention_heads:
            raise ModelError(
                f"hidden_size ({self.hidden_size}) must be a multiple of "
                f"num_attention_heads ({self.num_attention_heads})"
            )
        if self.head_dim % 2:
            raise ModelError(f"head_dim must be even for rotary embeddings, not {self.head_dim}")
        if not isinstance(self.tie_word_embeddings, bool):
            raise ModelError(
                f"tie_word_embeddings must be true or false, not {self.tie_word_embeddings!r}"
            )
        pad = self.pad_token_id
        if pad is not None and not (type(pad) is int and -self.vocab_size <= pad < self.vocab_size):
            raise ModelError(f"pad_token_id {pad!r} is not in the vocabulary of {self.vocab_size}")

    @property
    def block_parameters(self) -> int:
        """Parameters in one transformer block."""
        attention = 2 * (self.num_attention_heads + self.num_key_value_heads) * self.head_dim
        return self.hidden_size * (attention + 3 * self.intermediate_size + 2)

    @property
    def parameters(self) -> int:
        """Parameters in the model, a tied weight counted once."""
        tables = (1 if self.tie_word_embeddings else 2) * self.vocab_size * self.hidden_size
        return tables + self.num_hidden_layers * self.block_parameters + self.hidden_size


def check_size(key: str, value: Any) -> None:
    """Refuses a value that the size `key` cannot have."""
    if type(value) is not int or not 1 <= value <= _LIMITS[key]:
        raise ModelError(f"{key} must be a whole number from 1 to {_LIMITS[key]}, not {value!r}")


def _check_positive(key: str, value: Any) -> None:
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise ModelError(f"{key} must be a positive number, not {value!r}")


def llama_config(hf: dict[str, Any]) -> LlamaConfig | None:
    """Our LLaMA's config if it computes what transformers would for `hf`, else None."""
    # A Mistral with no sliding window is a LLaMA under another name.
    plain_mistral = hf["model_type"] == "mistral" and hf.get("sliding_window", 4096) is None
    if hf["model_type"] != "llama" and not plain_mistral:
        return None
    # transformers 4 wrote rope_scaling beside rope_theta; 5 writes rope_parameters.
    rope = hf.get("rope_scaling") or hf.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise ModelError(f"rope_scaling and rope_parameters must be mappings, not {rope!r}")
    rope_type = str(rope.get("rope_type", rope.get("type", "default")))
    if (
        rope_type not in _ROPE_KEYS
        or rope.get("partial_rotary_factor", hf.get("partial_rotary_factor")) not in (None, 1)
        or hf.get("hidden_act", "silu") != "silu"
        or any(hf.get(key) for key in ("attention_bias", "mlp_bias", "attention_dropout"))
    ):
        return None
    hidden, heads = hf.get("hidden_size", 4096), hf.get("num_attention_heads", 32)
    check_size("hidden_size", hidden)
    check_size("num_attention_heads", heads)
    kv_heads = hf.get("num_key_value_heads", 8 if plain_mistral else None)
    return LlamaConfig(
        vocab_size=hf.get("vocab_size", 32000),
        hidden_size=hidden,
        intermediate_size=hf.get("intermediate_size", 14336 if plain_mistral else 11008),
        num_hidden_layers=hf.get("num_hidden_layers", 32),
        num_attention_heads=heads,
        num_key_value_heads=heads if kv_heads is None else kv_heads,
        head_dim=hidden // heads if hf.get("head_dim") is None else hf["head_dim"],
        rms_norm_eps=hf.get("rms_norm_eps", 1e-6),
        rope_theta=rope.get("rope_theta", hf.get("rope_theta", 10000.0)),
        rope_type=rope_type,
        rope_scaling={key: rope[key] for key in _ROPE_KEYS[rope_type] if key in rope},
        tie_word_embeddings=hf.get("tie_word_embeddings", False),
        pad_token_id=hf.get("pad_token_id"),
        initializer_range=hf.get("initializer_range", 0.02),
    )
