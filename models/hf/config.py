"""Parses and checks, through transformers, the configs that our decoder does not implement."""

import copy
import json
import re
import sys
from typing import Any

import torch
import transformers

from yafsdp.models.errors import ModelError
from yafsdp.models.llama.config import check_size

# transformers lists these as causal models, but a plain call lets tokens see later ones.
_NOT_CAUSAL = ("cpmant", "xlnet")
_DROPOUT_KEY = re.compile(r"dropout|pdrop|jitter_noise")
_EXPERT_COUNT_KEY = re.compile(r"(num|num_local|n_routed)_experts$")


def _untagged(entries: dict[str, Any]) -> Any:
    """transformers saves an infinite number as `{"__float__": "Infinity"}`."""
    tagged = entries.get("__float__") in ("Infinity", "-Infinity", "NaN")
    return float(entries["__float__"]) if tagged else entries


def as_read(value: Any) -> Any:
    """A copy of a config or an entry, as transformers would read it from a file."""
    text = json.dumps(value, default=lambda other: str(other).removeprefix("torch."))
    return json.loads(text, object_hook=_untagged)


def parse(config: dict[str, Any]) -> Any:
    """Returns transformers' config object, or raises if the model is no trainable causal LM."""
    settings = as_read(config)
    model_type = settings.pop("model_type")
    if model_type not in transformers.CONFIG_MAPPING:
        raise ModelError(
            f"transformers {transformers.__version__} has no model type {model_type!r}, and code "
            "that comes with a model is never run; a newer transformers may have it"
        )
    # These keys can name kernels on the hub, which transformers would download and run.
    for key in ("attn_implementation", "experts_implementation"):
        settings.pop(key, None)
    try:
        parsed = transformers.CONFIG_MAPPING[model_type].from_dict(_without_private(settings))
    except Exception as error:  # Each config class validates in its own way.
        raise ModelError(f"transformers refuses the config: {_one_line(error)}") from None
    if type(parsed) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or model_type in _NOT_CAUSAL:
        raise ModelError(f"{model_type!r} is not a causal language model")
    if getattr(parsed, "is_encoder_decoder", False):
        raise ModelError(
            f"{model_type!r} is an encoder-decoder; to train its decoder alone, "
            "set is_encoder_decoder to false"
        )
    text = parsed.get_text_config()
    if "is_decoder" in getattr(text, "__dataclass_fields__", ()) and _is_bidirectional(text):
        raise ModelError(f"this {model_type!r} model sees later tokens; it needs is_decoder: true")
    if getattr(text, "causal", True) is False:
        raise ModelError(f"this {model_type!r} model sees later tokens; it needs causal: true")
    if getattr(text, "use_bidirectional_attention", None) in (True, "all"):
        raise ModelError("this model sees later tokens: its use_bidirectional_attention is on")
    for key in ("layerdrop", "decoder_layerdrop"):
        if getattr(text, key, 0):
            raise ModelError(f"{key} makes ranks skip different layers; set it to 0")
    check_size("vocab_size", getattr(text, "vocab_size", None))
    check_size("num_hidden_layers", getattr(text, "num_hidden_layers", 1))
    return parsed


def _without_private(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_private(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not str(key).startswith("_")
    }


def _is_bidirectional(text: Any) -> bool:
    # Encoders that double as decoders also have a masked-LM head, all but one.
    masked = type(text) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    return not text.is_decoder and (masked or text.model_type == "bert-generation")


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:400] or type(error).__name__


def max_positions(parsed: Any) -> int | None:
    """The length of the model's table of positions; None for rotary models and those with none."""
    text = parsed.get_text_config()
    limit = getattr(text, "max_position_embeddings", None)
    rotary = getattr(text, "rope_parameters", None)
    return limit if isinstance(limit, int) and limit > 0 and not rotary else None


def names_experts(parsed: Any) -> bool:
    """Whether the family has settings for experts. A model of it may still have none."""
    return any("expert" in key for key in vars(parsed.get_text_config()) if key[0] != "_")


def has_balancing_loss(parsed: Any) -> bool:
    """Whether transformers can add a load-balancing loss for this family."""
    model = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(parsed)]
    return hasattr(sys.modules[model.__module__], "load_balancing_loss_func")


def notes(parsed: Any) -> tuple[str, ...]:
    """Warnings about what the config leaves out of training."""
    if getattr(parsed.get_text_config(), "is_causal", None) is not False:
        return _balancing_notes(parsed)
    return (
        "this model trains with causal attention, although is_causal is false in its config; "
        "delete that entry from an export's config.json, or its tokens will see later ones",
        *_balancing_notes(parsed),
    )


def _balancing_notes(parsed: Any) -> tuple[str, ...]:
    text = parsed.get_text_config()
    counts = [count for key, count in vars(text).items() if _EXPERT_COUNT_KEY.search(key)]
    # A family with settings for experts may have dense models too, such as Gemma 4 and Jamba.
    routes = any(count not in (None, 0, 1) for count in counts)
    if not (routes if counts else hasattr(text, "output_router_logits")):
        return ()
    if not has_balancing_loss(parsed):
        return (
            "this mixture of experts trains without a load-balancing loss, because transformers "
            f"has none for {parsed.model_type!r} models, whatever output_router_logits says",
        )
    if getattr(text, "output_router_logits", False):
        return ()
    return (
        "this mixture of experts trains without its load-balancing loss, as in transformers, "
        "because output_router_logits is false in its config; set it to true to add that loss",
    )


def remove_dropout(parsed: Any) -> None:
    """Sets each of the config's dropout rates to 0."""
    text = parsed.get_text_config()
    for key, value in list(vars(text).items()):
        if isinstance(value, float) and _DROPOUT_KEY.search(key):
            setattr(text, key, 0.0)


def skeleton(parsed: Any, attention: str | None = None, device: str = "meta") -> Any:
    """Builds transformers' model in fp32, by default on the meta device."""
    try:
        with torch.device(device):
            model = transformers.AutoModelForCausalLM.from_config(
                copy.deepcopy(parsed),
                dtype=torch.float32,
                attn_implementation=attention,
                trust_remote_code=False,
            )
        if getattr(model, "all_tied_weights_keys", None):  # transformers 5.0 ties nothing on meta.
            model.tie_weights(recompute_mapping=False)
        return model
    except Exception as error:  # A bad value can make a model's constructor raise anything.
        raise ModelError(f"transformers cannot build the model: {_one_line(error)}") from None


def count_sizes(config: dict[str, Any]) -> tuple[int, int, int]:
    """Counts all parameters, the weights that multiply one token, and layers * attention width."""
    parsed = parse(config)
    model, text = skeleton(parsed), parsed.get_text_config()
    active = getattr(text, "num_experts_per_tok", None)
    multiplied = 0
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Embedding):
            continue
        for weight in module.parameters(recurse=False):
            if weight.ndim == 3 and isinstance(active, int) and "experts" in name:
                multiplied += weight[0].numel() * active  # [experts, out, in]
            elif weight.ndim >= 2:
                multiplied += weight.numel()
    heads, size = attention_shape(text)
    width = heads * size * getattr(text, "num_hidden_layers", 0)
    return sum(parameter.numel() for parameter in model.parameters()), multiplied, width


def attention_shape(text: Any) -> tuple[int, int]:
    """The number and size of a layer's attention heads; zeros for a model without attention."""
    # If the layers differ, transformers gives no value for the whole model, so use the first.
    layer = text.per_layer_config[0] if getattr(text, "is_heterogeneous", False) else text
    heads = getattr(layer, "num_attention_heads", None)
    if not isinstance(heads, int):
        return 0, 0
    return heads, getattr(layer, "head_dim", None) or layer.hidden_size // heads
