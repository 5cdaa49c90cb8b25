"""Causal attention within each document of a packed row, on the best available back end."""

import functools
import importlib
import importlib.util
import inspect
import itertools
import logging
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from yafsdp.models.errors import ModelError
from yafsdp.models.kv_cache import KVCache
from yafsdp.models.token_split import WHOLE_ROW, TokenSplit

ATTENTION_BACKENDS = ("auto", "flash", "torch", "sdpa")

logger = logging.getLogger(__name__)
# Keyed by major compute capability. torch.compile would trace past functools.cache into the import.
_flash_functions: dict[int, Callable[..., Any] | None] = {}


class Packing:
    """The document boundaries of one whole row, and the rotary tables of this rank's share of it.

    This is deliberately not a tuple or a dataclass. Sharding engines cast the floating-point
    tensors that they find in a unit's inputs, and the tables must stay fp32.
    """

    cos: Tensor  # fp32 [T, head_dim / 2]; set by our decoder only
    sin: Tensor
    kernel: Callable[..., Tensor] | None = None  # what the planner runs in place of a GPU's kernel

    def __init__(
        self,
        tokens: int,
        cu_seqlens: Tensor,
        max_seqlen: int,
        backend: str,
        split: TokenSplit = WHOLE_ROW,
        cache: KVCache | None = None,
    ) -> None:
        self.cache = cache
        self.tokens = tokens
        self.split = split
        self.cu_seqlens = cu_seqlens
        self.max_seqlen = max_seqlen
        self.backend = backend
        self.documents = len(cu_seqlens) - 1
        self.equal_lengths = self.documents * max_seqlen == tokens

    @functools.cached_property
    def lengths(self) -> list[int]:
        """Each document's length. This syncs with the GPU, so the flash paths do not use it."""
        return [end - start for start, end in itertools.pairwise(self.cu_seqlens.tolist())]


def check_backend(requested: str) -> None:
    """Refuses a back end that is unknown or not installed."""
    if requested not in ATTENTION_BACKENDS:
        raise ModelError(
            f"unknown attention back end {requested!r}; choose from {', '.join(ATTENTION_BACKENDS)}"
        )
    if requested == "flash" and not any(map(_installed, ("flash_attn", "flash_attn_interface"))):
        raise ModelError("attention 'flash' needs flash-attn: install yafsdp[flash], or use 'auto'")


@functools.cache
def resolve_backend(requested: str, device: torch.device, dtype: torch.dtype, head_dim: int) -> str:
    """Resolves `requested` to flash, torch or sdpa for this device, dtype and head size."""
    if requested == "sdpa":
        return requested
    major = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
    fits = dtype in (torch.bfloat16, torch.float16) and head_dim % 8 == 0 and head_dim <= 256
    if major < 8 or not fits:
        if requested == "auto":
            return "sdpa"
        raise ModelError(
            f"attention {requested!r} needs an Ampere or newer GPU, 16-bit compute and a head size "
            f"that is a multiple of 8 up to 256; this run has {device.type}, {dtype} and "
            f"{head_dim}. Use 'auto'"
        )
    if requested != "torch" and _flash_function(major, required=requested == "flash"):
        return "flash"
    return "torch"


def _installed(package: str) -> bool:
    """Takes only a top-level name, because looking for a submodule would import its package."""
    return importlib.util.find_spec(package) is not None


def _flash_function(major: int, required: bool) -> Callable[..., Any] | None:
    """Returns flash-attn's varlen kernel for this compute capability; warns once of load errors."""
    if major in _flash_functions and (_flash_functions[major] is not None or not required):
        return _flash_functions[major]
    function, load_errors = _import_flash(major)
    broken = f"{'; '.join(load_errors)}. Install a flash-attn built for torch {torch.__version__}"
    if function is None and required:
        if load_errors:
            raise ModelError(f"attention 'flash': {broken}, or use 'auto'")
        raise ModelError("the installed flash-attn does not support this GPU; use 'auto'")
    # A node's ranks share their packages, so one of them warns.
    if load_errors and os.environ.get("LOCAL_RANK", "0") == "0":
        instead = "torch's own kernel" if function is None else function.__module__
        logger.warning("%s. Until then attention uses %s", broken, instead)
    _flash_functions[major] = function
    return function


def _import_flash(major: int) -> tuple[Callable[..., Any] | None, list[str]]:
    """Returns the kernel of the best version that loads, and the errors of the better ones."""
    v2, v3, v4 = "flash_attn.flash_attn_interface", "flash_attn_interface", "flash_attn.cute"
    load_errors: dict[str, str] = {}  # Keyed by cause, as versions 2 and 4 share a package.
    for module in {9: (v3, v2, v4), 10: (v2, v4)}.get(major, (v2,)):
        if not _installed(module.partition(".")[0]):
            continue
        try:
            return importlib.import_module(module).flash_attn_varlen_func, [*load_errors.values()]
        except Exception as error:  # a build for another torch can fail in any way
            if not (isinstance(error, ModuleNotFoundError) and error.name == module):
                cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
                load_errors.setdefault(cause, f"{module} does not load ({cause})")
    return None, [*load_errors.values()]


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    packing: Packing,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Computes attention [T, heads, D] from q [T, heads, D] and k, v [T, kv_heads, D].

    A token sees the last `window` tokens of its document, itself included. In a split row, T is
    this rank's share.
    """
    if (cache := packing.cache) is not None:
        if not cache.is_prefilling:
            return cache.attend(q, k, v, scale, window, softcap)
        cache.store(k, v)
    q, k, v = packing.split.to_heads(q, k, v, packing.tokens)
    return packing.split.to_tokens(_attend(q, k, v, packing, scale, window, softcap, dropout))


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    packing: Packing,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    dropout: float,
) -> Tensor:
    if window is not None and window >= packing.max_seqlen:
        window = None
    if packing.kernel is not None:
        return packing.kernel(q, k, v, packing, window, softcap, dropout)
    backend = resolve_backend(packing.backend, q.device, q.dtype, q.shape[-1])
    if backend == "flash" and not dropout:
        return _flash_attn(q, k, v, packing, scale, window, softcap)
    if backend == "torch" and not dropout and not softcap:
        return _torch_varlen(q, k, v, packing, scale, window)
    dense = functools.partial(
        _dense_attention, scale=scale, window=window, softcap=softcap, dropout=dropout
    )
    if packing.equal_lengths:
        return dense(*(x.unflatten(0, (packing.documents, -1)) for x in (q, k, v))).flatten(0, 1)
    # Split once: if each document were sliced out, each slice's backward would fill a whole row.
    documents = zip(*(x.unsqueeze(0).split(packing.lengths, 1) for x in (q, k, v)), strict=True)
    return torch.cat([dense(*document) for document in documents], 1).squeeze(0)


def _dense_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    dropout: float,
) -> Tensor:
    """Computes attention over a batch of equally long documents: [B, L, heads, D] in and out."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    length, group = q.shape[2], q.shape[1] // k.shape[1]
    visible = None
    if softcap or (window is not None and window < length):
        visible = torch.ones(length, length, dtype=torch.bool, device=q.device).tril_()
        if window is not None:
            visible.triu_(1 - window)
    # CUDA's memory-efficient kernel, the one that takes fp32 and masks, has no grouped heads.
    if group > 1 and (softcap or q.is_cuda):
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    if softcap and visible is not None:
        scores = q @ k.mT * ((scale or q.shape[-1] ** -0.5) / softcap)
        scores = (scores.tanh() * softcap).masked_fill(~visible, -torch.inf)
        out = F.dropout(scores.softmax(-1, dtype=torch.float32).to(v.dtype), dropout) @ v
    else:
        grouped = q.shape[1] != k.shape[1]
        out = F.scaled_dot_product_attention(
            q, k, v, visible, dropout, is_causal=visible is None, scale=scale, enable_gqa=grouped
        )
    return out.transpose(1, 2)


def _flash_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    packing: Packing,
    scale: float | None,
    window: int | None,
    softcap: float | None,
) -> Tensor:
    function = _flash_function(torch.cuda.get_device_capability(q.device)[0], required=True)
    assert function is not None
    # Versions 2 to 4 agree on these keywords, but not on their order or on "no window".
    options: dict[str, Any] = {} if window is None else {"window_size": (window - 1, 0)}
    out = function(
        q,
        k,
        v,
        cu_seqlens_q=packing.cu_seqlens,
        cu_seqlens_k=packing.cu_seqlens,
        max_seqlen_q=packing.max_seqlen,
        max_seqlen_k=packing.max_seqlen,
        softmax_scale=scale,
        causal=True,
        softcap=softcap or 0.0,
        **options,
    )
    return out[0] if isinstance(out, tuple) else out


@functools.cache
def _varlen_has_gqa() -> bool:
    from torch.nn.attention.varlen import varlen_attn

    return "enable_gqa" in inspect.signature(varlen_attn).parameters  # From torch 2.12.


def _torch_varlen(
    q: Tensor, k: Tensor, v: Tensor, packing: Packing, scale: float | None, window: int | None
) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    options: dict[str, Any] = {"window_size": (-1 if window is None else window - 1, 0)}
    if _varlen_has_gqa():
        options["enable_gqa"] = True
    elif (group := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    cu, longest = packing.cu_seqlens, packing.max_seqlen
    out = varlen_attn(q, k, v, cu, cu, longest, longest, scale=scale, **options)
    assert isinstance(out, Tensor)
    return out
