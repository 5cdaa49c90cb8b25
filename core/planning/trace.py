"""What each stage of a pass costs, from the model's own code run on fake tensors.

The stages are the embedding, each block, and the head with the loss. Of the blocks that are alike
only one runs, and stands for the others. The first block stands for itself alone.
"""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from yafsdp import models
from yafsdp.engine.gather_schedule import Phase
from yafsdp.models.attention import Packing
from yafsdp.planning import stand_ins
from yafsdp.planning.blocks import kind_of
from yafsdp.planning.lent_weights import LentWeights
from yafsdp.planning.setting import Setting
from yafsdp.planning.sharding import count_blocks
from yafsdp.planning.tally import Cost, FakeTensorMode, RealIndices, Tally
from yafsdp.training.objectives import objective_class

logger = logging.getLogger(__name__)

_HEAD_DIM = 64
# A block that launches more loops over its tokens in Python, and would take minutes to trace.
_MOST_BLOCK_KERNELS = 500
_NO_CONTEXT = contextlib.nullcontext()


class StageCost(NamedTuple):
    forward: Cost
    backward: Cost
    inference: Cost

    def of(self, phase: Phase) -> Cost:
        if phase is Phase.INFERENCE:
            return self.inference
        return self.forward if phase is Phase.FORWARD else self.backward


class Costs(NamedTuple):
    stages: list[StageCost]
    estimated: bool  # whether a LLaMA of the same size was traced in the model's place


class _Case(NamedTuple):
    spec: models.ModelSpec
    lora: models.LoraConfig | None
    dropout: bool
    dtype: torch.dtype
    documents: int
    seq_len: int
    context_size: int
    fused: bool
    attention: str
    cuda: bool
    sinks: bool
    fp8: bool
    adapters_off: bool = False


class _UntraceableError(Exception):
    """The model's code cannot run on fake tensors."""


def stage_costs(setting: Setting, samples: int, cuda: bool, sinks: bool) -> Costs:
    """The costs of a micro-batch of full-length samples, on one of the ranks that share it."""
    case = _Case(
        setting.model,
        setting.lora,
        objective_class(setting.objective).allows_dropout(),
        setting.dtype,
        samples * setting.documents_per_sample,
        setting.seq_len,
        setting.context_size,
        setting.fused,
        setting.attention,
        cuda,
        sinks,
        setting.fp8,
    )
    with contextlib.suppress(_UntraceableError):
        return Costs(_stages(setting, case), estimated=False)
    lora = case.lora and dataclasses.replace(case.lora, targets=())
    similar = case._replace(spec=_similar_llama(case.spec, case.context_size), lora=lora)
    return Costs(_stages(setting, similar._replace(fused=False)), estimated=True)


def _stages(setting: Setting, case: _Case) -> list[StageCost]:
    layers, blocks = setting.recompute_layers, count_blocks(setting.model)

    def trace(recompute: bool, case: _Case = case) -> list[tuple[Cost, Cost]]:
        if (traced := _trace(case, setting.recompute_mode if recompute else None)) is None:
            raise _UntraceableError
        return traced

    # Recomputation has a transformers model's embedding require a gradient, so the ends follow it.
    first, rest = trace(layers > 0), trace(layers >= blocks)
    passes = [*first[: layers + 1], *rest[layers + 1 :]]
    reference = passes
    if setting.has_reference:
        off = case._replace(adapters_off=True) if _is_qlora(case) else case._replace(lora=None)
        reference = trace(False, off)
    return [StageCost(*both, each) for both, (each, _) in zip(passes, reference, strict=True)]


def _is_qlora(case: _Case) -> bool:
    return case.lora is not None and case.lora.base_precision == "nf4"


@functools.lru_cache(maxsize=16)
def _similar_llama(spec: models.ModelSpec, context_size: int) -> models.ModelSpec:
    """A LLaMA with the depth, width and FLOPs of another family's model."""
    model: Any = models.build(spec).hf
    text, layers = model.config.get_text_config(), count_blocks(spec)
    width = model.get_input_embeddings().weight.shape[1]
    heads = -(-width // (_HEAD_DIM * context_size)) * context_size
    hidden, entries = heads * _HEAD_DIM, vars(text)
    counts = [entries.get(key) for key in ("num_attention_heads", "num_key_value_heads")]
    group = counts[0] // counts[1] if all(type(count) is int and count for count in counts) else 1
    kv_heads = heads // group if group and heads % group == 0 else heads
    per_block = (spec.flops_per_token(0) // 6 - spec.vocab_size * hidden) // layers
    mlp = (per_block // hidden - 2 * (heads + kv_heads) * _HEAD_DIM) // 3
    llama = models.LlamaConfig(
        spec.vocab_size, hidden, max(mlp, hidden), layers, heads, kv_heads, _HEAD_DIM
    )
    return models.ModelSpec({}, llama, spec.vocab_size)


@functools.lru_cache(maxsize=256)
def _trace(case: _Case, recompute: str | None) -> list[tuple[Cost, Cost]] | None:
    """The forward and backward of each stage; None if the model cannot run on fake tensors."""
    model = models.build(
        case.spec,
        attention="sdpa",
        fused=case.fused,
        lora=case.lora,
        frozen_dtype=case.dtype if _is_qlora(case) else None,
        dropout=case.dropout,
    )
    tracer = _Tracer(model, case)
    if recompute:
        model.recompute_blocks(len(model.blocks()), recompute)
    try:
        with _quietly(), model.adapters_disabled() if case.adapters_off else _NO_CONTEXT:
            return tracer.run()
    except Exception:  # Code that reads a tensor's values fails in many ways.
        if case.spec.llama is not None:
            raise
        logger.debug("the model cannot be traced", exc_info=True)
        return None


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Torch logs a traceback for each operator that fails on fake tensors."""
    fake = logging.getLogger(FakeTensorMode.__module__)
    before, fake.disabled = fake.disabled, True
    try:
        yield
    finally:
        fake.disabled = before


class _Tracer:
    """Wraps a model's units as the engine does, and charges all work to the stage that does it."""

    def __init__(self, model: models.CausalLM, case: _Case) -> None:
        self._model, self._case = model, case
        triton = case.cuda and case.fused
        self._tally = tally = Tally(references=not triton)
        self._weights = LentWeights(case.dtype, case.sinks, model.use_fp8() if case.fp8 else [])
        self._attention = stand_ins.GpuAttention(tally, case.attention) if case.cuda else None
        if triton:
            stand_ins.replace_kernels(model)
        if case.context_size > 1:
            model.split_rows(stand_ins.CountedGroup(case.context_size, tally))

        blocks = model.blocks()
        self._embedding, self._head = (Cost(), Cost()), (Cost(), Cost())
        # A block that is never called, such as one for images, costs nothing.
        self._blocks = {block: (Cost(), Cost()) for block in blocks}
        self._kind_of = {block: kind_of(block) for block in blocks}
        self._kinds: dict[Hashable, tuple[Cost, Cost]] = {}
        self._last_output: Any = None
        in_blocks = {module for block in blocks for module in block.modules()}
        tables = set(model.token_tables().values())
        for module in set(model.modules()) - in_blocks:
            # A hook on the head itself would make it hold all its logits.
            if tables.isdisjoint(module.parameters(recurse=False)):
                module.register_forward_pre_hook(lambda *_: self._leave_blocks())
        for unit in model.units():
            _wrap(unit, self._call_block if unit in self._blocks else self._call_end)

    def run(self) -> list[tuple[Cost, Cost]]:
        model, case, tally = self._model, self._case, self._tally
        positions = torch.arange(case.seq_len).repeat(case.documents)
        tokens = torch.zeros_like(positions)
        bounds = torch.arange(case.documents + 1, dtype=torch.int32) * case.seq_len
        in_units = {module for unit in model.units() for module in unit.modules()}
        with FakeTensorMode(allow_non_fake_inputs=True), torch.enable_grad():
            for module in model.modules():
                for name, buffer in module.named_buffers(recurse=False):
                    setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))
            self._lend(module for module in model.modules() if module not in in_units)
            tally.cost = self._embedding[0]
            with RealIndices(), tally, self._attention or contextlib.nullcontext():
                loss = model(tokens, positions, bounds, case.seq_len, tokens).sum()
                self._leave_blocks()
                loss = sum(self._auxiliary_losses(bounds), loss)
                tally.cost = self._head[1]
                if not case.adapters_off:
                    # `Tensor.backward` would leave the attention's mode, which recomputation needs.
                    edge = torch.autograd.graph.get_gradient_edge(loss)
                    torch.autograd.backward([edge], [torch.ones_like(loss)])
        tally.cost = Cost()  # Tensors that are freed later count for no stage.
        return [self._embedding, *self._blocks.values(), self._head]

    def _auxiliary_losses(self, bounds: Tensor) -> list[Tensor]:
        """Those that an objective adds to its own."""
        losses = []
        if (routing := self._model.pop_routing()) is not None:
            if logits := routing.logits:
                # The routers of the blocks that did not run have their part in the loss too.
                with self._uncounted():
                    for _ in range(len(routing.load) - len(logits)):
                        logits.append(torch.empty_like(logits[-1], requires_grad=True))
            losses.append(routing.balancing_loss(bounds, bounds.diff()))
        losses.append(self._model.pop_auxiliary_loss())
        return [loss for loss in losses if loss is not None]

    @contextlib.contextmanager
    def _uncounted(self) -> Iterator[None]:
        cost, self._tally.cost = self._tally.cost, Cost()
        yield
        self._tally.cost = cost

    def _lend(self, modules: Iterable[nn.Module]) -> None:
        with self._uncounted():  # The weights lie in the engine's buffers.
            self._weights.lend(modules, on_sink=lambda: setattr(self._tally.cost, "sinks", True))

    def _call_end(self, unit: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._leave_blocks()
        self._lend(unit.modules())
        return call(*args, **kwargs)

    def _call_block(
        self, block: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        x, tally, first = args[0] if args else kwargs["hidden_states"], self._tally, not self._kinds
        kind = self._kind_of[block], x.requires_grad, first
        if kind in self._kinds and self._last_output is not None:
            self._blocks[block] = self._kinds[kind]
            return self._last_output
        self._kinds[kind] = forward, backward = self._blocks[block]
        self._last_output, tally.cost = None, forward
        if first:
            self._charge_gradient(x, self._embedding[1])
        self._lend(block.modules())
        for packing in (*args, *kwargs.values()):
            if isinstance(packing, Packing) and self._attention:
                packing.kernel = self._attention.packed
        tally.most_kernels = _MOST_BLOCK_KERNELS
        self._last_output = output = call(*args, **kwargs)
        tally.most_kernels = None
        self._charge_gradient(output if isinstance(output, Tensor) else output[0], backward)
        return output

    def _leave_blocks(self) -> None:
        if self._last_output is not None:
            self._last_output, self._tally.cost = None, self._head[0]

    def _charge_gradient(self, output: Tensor, cost: Cost) -> None:
        """A stage's backward begins when the gradient of its output is there."""
        if output.requires_grad:
            output.register_hook(lambda _: setattr(self._tally, "cost", cost))


def _wrap(unit: nn.Module, around: Callable[..., Any]) -> None:
    """Hooks would not do: a recomputation may run them again, and they cannot skip a call."""
    kind = type(unit)

    def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return around(self, functools.partial(kind.__call__, self), args, kwargs)

    unit.__class__ = type(kind.__name__, (kind,), {"__call__": call})
