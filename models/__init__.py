"""Causal language models over packed documents. Nothing here knows of sharding."""

from yafsdp.models.attention import ATTENTION_BACKENDS
from yafsdp.models.base import CausalLM
from yafsdp.models.builder import build
from yafsdp.models.errors import ModelError
from yafsdp.models.llama.config import LlamaConfig
from yafsdp.models.lora import LoraConfig
from yafsdp.models.presets import PRESETS, preset
from yafsdp.models.spec import ModelSpec, from_hf_config, from_pretrained

__all__ = [
    "ATTENTION_BACKENDS",
    "PRESETS",
    "CausalLM",
    "LlamaConfig",
    "LoraConfig",
    "ModelError",
    "ModelSpec",
    "build",
    "from_hf_config",
    "from_pretrained",
    "preset",
]
