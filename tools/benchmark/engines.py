"""How each engine runs the trainer's step, our engine, and the floor with no communication."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from tools.benchmark.case import Case
from tools.benchmark.weights import Filler, starting_values
from yafsdp import data, models
from yafsdp.launch.run import build
from yafsdp.models.base import fill
from yafsdp.optim.muon_matrices import matrices_of
from yafsdp.parallel.parallelize import parallelize, prepare_blocks, reshard_after_forward
from yafsdp.training.passes import accumulate_gradients


class Unsupported(Exception):
    """This engine cannot run this case; the message becomes its row."""


class _Wrapped:
    """An engine's wrapper around a model, as the trainer's `AccumulatingModel`."""

    def __init__(self, engine: "Engine", wrapper: Any, model: models.CausalLM) -> None:
        self._engine, self._wrapper = engine, wrapper
        self.adapters_disabled = model.adapters_disabled
        self.pop_auxiliary_loss = model.pop_auxiliary_loss
        self.pop_routing = model.pop_routing
        self.micro_batch, self._last = contextlib.ExitStack(), True

    def __call__(self, *args: Any, **options: Any) -> Tensor:
        return self._wrapper(*args, **options)

    def set_is_last_backward(self, last: bool) -> None:
        self._last = last
        self.micro_batch.close()
        self.micro_batch.enter_context(self._engine.micro_batch(last))

    def set_requires_all_reduce(self, last: bool) -> None:
        """Each engine's `micro_batch` sees to this."""

    def backward(self, loss: Tensor) -> None:
        self._engine.backward(loss, self._last)


class _Optimizers:
    """Several optimizers as one."""

    def __init__(self, *optimizers: torch.optim.Optimizer) -> None:
        self._optimizers = optimizers
        self.param_groups = [group for each in optimizers for group in each.param_groups]

    def step(self) -> None:
        for each in self._optimizers:
            each.step()

    def zero_grad(self) -> None:
        for each in self._optimizers:
            each.zero_grad()


class Engine:
    """A model, wrapped by one engine, and its optimizer. Subclasses say what differs."""

    keeps_matrices = True  # whether its optimizer sees parameters in their shapes, as Muon must

    def __init__(self, case: Case, device: torch.device) -> None:
        if case.recipe.optim.name == "muon" and not self.keeps_matrices:
            raise Unsupported("its optimizer sees flattened parameters, so it has no Muon")
        self.case, self.recipe, self.device = case, case.recipe, device
        self.dtype = build.compute_dtype(case.recipe, device)
        self.dims = build.parallel_dims(case.recipe, device)
        sharding = case.recipe.sharding
        self.reshard = reshard_after_forward(sharding.mode, sharding.group_size, self.dims)
        self.settings: dict[str, Any] = {}
        self._schedule = build.lr_schedule(case.recipe)
        self.optimizer: Any = None
        reference = None
        if build.needs_reference(case.recipe):
            reference = _Wrapped(self, *self.build(reference=True))
        self.wrapper, model = self.build(reference=False)
        self._model = _Wrapped(self, self.wrapper, model)
        self._objective = build.objective(case.recipe, reference)

    def build(self, reference: bool) -> tuple[Any, models.CausalLM]:
        """The wrapper to call and the model inside it. Sets `optimizer` unless `reference`."""
        raise NotImplementedError

    def meta_model(self, reference: bool) -> models.CausalLM:
        model = build.meta_model(self.recipe, self.case.spec, self.dtype, reference=reference)
        prepare_blocks(model, build.parallel_config(self.recipe, self.dtype, reference))
        return model

    def values(self, reference: bool) -> Iterator[tuple[str, Tensor]]:
        return starting_values(self.case, self.meta_model(reference), self.device)

    def model_and_filler(self, reference: bool) -> tuple[models.CausalLM, Filler]:
        model = self.meta_model(reference)
        return model, Filler(model, self.values(reference), self.device)

    def torch_optimizer(self, model: Any) -> Any:
        """The recipe's optimizer, made of torch's. The model's parameters have their shapes."""
        optim = self.recipe.optim
        if optim.name == "adamw":
            return self.torch_adamw(model)
        hidden = {p: fusion for p, fusion in matrices_of(model).items() if p.requires_grad}
        if any(fusion or p.ndim > 2 for p, fusion in hidden.items()):
            raise Unsupported("torch.optim.Muon takes no fused or stacked matrices")
        muon = torch.optim.Muon(
            list(hidden), optim.lr, optim.weight_decay, adjust_lr_fn="match_rms_adamw"
        )
        rest = [p for p in model.parameters() if p.requires_grad and p not in hidden]
        holder = SimpleNamespace(parameters=lambda: rest)
        optimizer = _Optimizers(muon, *([self.torch_adamw(holder)] if rest else []))
        self.settings["optimizer"] = "torch.optim.Muon"
        return optimizer

    def torch_adamw(self, model: Any, matrices: set[int] | None = None) -> torch.optim.AdamW:
        """The trainer's parameter groups under torch's AdamW, fused unless stock was asked for."""
        optim = self.recipe.optim
        groups: dict[bool, list[Tensor]] = {}
        for parameter in model.parameters():
            if parameter.requires_grad:
                decays = parameter.ndim >= 2 if matrices is None else id(parameter) in matrices
                groups.setdefault(decays, []).append(parameter)
        fused = None if self.case.stock_optimizer else True
        self.settings["optimizer"] = f"torch.optim.AdamW({'fused=True' if fused else ''})"
        return torch.optim.AdamW(
            [{"params": p, "weight_decay": optim.weight_decay * on} for on, p in groups.items()],
            lr=optim.lr,
            betas=optim.betas,
            eps=optim.eps,
            fused=fused,
        )

    def micro_batch(self, last: bool) -> contextlib.AbstractContextManager[Any]:
        """What surrounds one micro-batch's forward and backward."""
        return contextlib.nullcontext()

    def backward(self, loss: Tensor, last: bool) -> None:
        loss.backward()

    def clip(self, max_norm: float) -> Any:
        trained = [p for group in self.optimizer.param_groups for p in group["params"]]
        return torch.nn.utils.clip_grad_norm_(trained, max_norm)

    def update(self) -> Any:
        """Clips and steps; returns the gradient's norm, where it was computed."""
        max_norm = self.recipe.optim.max_grad_norm
        norm = self.clip(max_norm) if max_norm else None
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    def step(self, number: int, step: data.Step) -> tuple[Tensor, Any]:
        """Step `number`, from 1: this rank's share of the mean loss, and the gradient's norm."""
        for group in self.optimizer.param_groups:
            group["lr"] = self._schedule(number)
        model, objective = self._model, self._objective
        with model.micro_batch:
            sums = accumulate_gradients(model, objective, step, self.dims, model.backward)
        return sums["loss"].float() / max(1, objective.count(step)), self.update()

    def counters(self) -> dict[str, Any]:
        """What the engine itself can tell of its work."""
        return {}


class Yafsdp(Engine):
    """Sharded by the trainer's own code."""

    def build(self, reference: bool) -> tuple[Any, models.CausalLM]:
        config = build.parallel_config(self.recipe, self.dtype, reference)
        model = parallelize(self.meta_model(reference), self.dims, config)
        options = {
            key: vars(config)[key] for key in ("memory_budget", "reduce", "quantize_gathers")
        }
        tensors = {**model.hf_parameters(), **model.adapter_parameters()}
        fill(tensors, self.values(reference))
        if not reference:
            self.settings |= options
            if self.case.stock_optimizer:
                self.optimizer = self.torch_optimizer(model)
            else:
                self.optimizer = build.optimizer(self.recipe, model)
                self.settings["optimizer"] = f"yafsdp.{type(self.optimizer).__name__}"
        return model, model

    def micro_batch(self, last: bool) -> contextlib.AbstractContextManager[Any]:
        self.wrapper.set_is_last_backward(last)
        self.wrapper.set_requires_all_reduce(last)
        return contextlib.nullcontext()

    def update(self) -> Any:
        if self.case.stock_optimizer:
            return super().update()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return self.optimizer.grad_norm.clone()

    def counters(self) -> dict[str, Any]:
        return {"buffer_bytes": self.wrapper.engine_stats().buffer_bytes}


class Floor(Engine):
    """One rank's arithmetic alone: the whole model's passes, and AdamW on a shard's worth.

    It learns nothing, so it has no losses, and it holds the whole model, so no peak either.
    """

    keeps_matrices = False

    def build(self, reference: bool) -> tuple[Any, models.CausalLM]:
        model, filler = self.model_and_filler(reference)
        filler.fill(model, self.dtype)
        if not reference:
            trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
            # In pieces, as a shard is: the stock optimizer's temporaries have a piece's size.
            sizes = [p.numel() for p in model.parameters() if p.requires_grad]
            shard = torch.nn.ParameterList(
                torch.zeros(-(-size // self.dims.world_size), device=self.device) for size in sizes
            )
            for piece in shard:
                piece.grad = torch.full_like(piece, trained**-0.5)
            self.optimizer = self.torch_adamw(shard)
        return model, model

    def update(self) -> Any:
        if max_norm := self.recipe.optim.max_grad_norm:
            self.clip(max_norm)
        self.optimizer.step()
        self.wrapper.zero_grad()
