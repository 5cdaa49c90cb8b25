"""The training step that all engines share, our engine, and the floor with no communication."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tools.benchmark.case import Case
from tools.benchmark.weights import Filler, starting_values
from yafsdp import data, models
from yafsdp.launch.run import build


class Unsupported(Exception):
    """This engine cannot run this case; the message becomes its row."""


class _Wrapped:
    """Calls an engine's wrapper, and gives the objective the model's own methods."""

    def __init__(self, wrapper: Any, model: models.CausalLM) -> None:
        self._wrapper = wrapper
        self.adapters_disabled = model.adapters_disabled
        self.pop_auxiliary_loss = model.pop_auxiliary_loss

    def __call__(self, *args: Any) -> Tensor:
        return self._wrapper(*args)


class Engine:
    """A model, wrapped by one engine, and its optimizer. Subclasses say what differs."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case, self.recipe, self.device = case, case.recipe, device
        self.dtype = build.compute_dtype(case.recipe, device)
        self.settings: dict[str, Any] = {}
        self._schedule = build.build_schedule(case.recipe)
        self.optimizer: Any = None
        reference = None
        if build.needs_reference(case.recipe):
            reference = _Wrapped(*self.build(reference=True))
        self.wrapper, model = self.build(reference=False)
        self._model = _Wrapped(self.wrapper, model)
        self._objective = build.build_objective(case.recipe, reference)

    def build(self, reference: bool) -> tuple[Any, models.CausalLM]:
        """The wrapper to call and the model inside it. Sets `optimizer` unless `reference`."""
        raise NotImplementedError

    def meta_model(self, reference: bool) -> models.CausalLM:
        model = build.build_model(self.recipe, self.case.spec, self.dtype, reference=reference)
        return model.train(not reference)

    def values(self, reference: bool) -> Iterator[tuple[str, Tensor]]:
        return starting_values(self.case, self.meta_model(reference), self.device)

    def model_and_filler(self, reference: bool) -> tuple[models.CausalLM, Filler]:
        model = self.meta_model(reference)
        return model, Filler(model, self.values(reference), self.device)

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
        count = max(1, self._objective.count(step))
        total = torch.zeros((), device=self.device)
        for index, batch in enumerate(step.batches, 1):
            last = index == len(step.batches)
            with self.micro_batch(last):
                sums = self._objective(self._model, batch.to(self.device))
                # Every engine averages over ranks, and the objective wants their sum.
                scale = dist.get_world_size() / count
                self.backward((sums["loss"] + sums.get("aux_loss", 0)) * scale, last)
            total += sums["loss"].detach()
        return total / count, self.update()

    def counters(self) -> dict[str, Any]:
        """What the engine itself can tell of its work."""
        return {}


class Yafsdp(Engine):
    """Sharded by the trainer's own code."""

    def build(self, reference: bool) -> tuple[Any, models.CausalLM]:
        model: Any = self.meta_model(reference)
        build.shard(
            model, build.sharding_arguments(self.recipe, self.device, self.dtype), self.device
        )
        sharding = self.recipe.sharding
        options = {
            "memory_budget": 0 if reference else int(sharding.memory_budget),
            "reduce": sharding.reduce,
            "quantize_gathers": sharding.quantize_gathers,
        }
        model.set_engine_options(**options)
        tensors = {**model.hf_parameters(), **model.adapter_parameters()}
        with torch.no_grad():
            for name, value in self.values(reference):
                tensors[name].copy_(value)
        if not reference:
            self.settings |= options
            if self.case.stock_optimizer:
                self.optimizer = self.torch_adamw(model)
            else:
                self.optimizer = build.build_optimizer(self.recipe, model)
                self.settings["optimizer"] = "yafsdp.AdamW"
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

    def build(self, reference: bool) -> tuple[Any, models.CausalLM]:
        model, filler = self.model_and_filler(reference)
        filler.fill(model, self.dtype)
        if not reference:
            trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
            # In pieces, as a shard is: the stock optimizer's temporaries have a piece's size.
            sizes = [p.numel() for p in model.parameters() if p.requires_grad]
            shard = torch.nn.ParameterList(
                torch.zeros(-(-size // dist.get_world_size()), device=self.device) for size in sizes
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
