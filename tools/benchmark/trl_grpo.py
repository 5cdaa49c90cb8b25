"""TRL's GRPOTrainer on FSDP2, set up to do the work of a grpo recipe."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from yafsdp.data.samples import Prompt
from yafsdp.launch.recipe.schema import Recipe
from yafsdp.plugins import Reward


@contextlib.contextmanager
def accelerate_on_cpu() -> Iterator[None]:
    """Accelerate takes up its FSDP settings only on ranks that it believes to have GPUs."""
    import accelerate
    from accelerate.state import AcceleratorState, PartialState

    original = AcceleratorState.__init__

    def start(self: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("fsdp_plugin") is not None and not self._shared_state.get("fsdp_plugin"):
            state = PartialState(cpu=True)
            state.distributed_type = accelerate.DistributedType.MULTI_GPU
            state.device = torch.device("cpu")
        original(self, *args, **kwargs)

    with mock.patch.object(AcceleratorState, "__init__", start):
        yield


def train_with_trl(
    recipe: Recipe,
    prompts: Sequence[Prompt],
    reward: Reward,
    *,
    device: torch.device,
    reshard: bool,
    after_step: Callable[[], None],
) -> Any:
    """Takes the prompts in their order. Returns the trainer."""
    import datasets
    import transformers
    import trl

    class AfterStep(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            after_step()

    def rewards(completions: list[Any], **_: Any) -> list[float]:
        return [reward("", turns[0]["content"], {}) for turns in completions]

    keys, train, on_cpu = recipe.grpo, recipe.train, device.type == "cpu"
    system = [{"role": "system", "content": keys.system_prompt}] * bool(keys.system_prompt)
    rows = [{"prompt": [*system, {"role": "user", "content": each.text}]} for each in prompts]
    answers = train.global_batch_size * keys.group_size // dist.get_world_size()
    with accelerate_on_cpu() if on_cpu else contextlib.nullcontext():
        arguments = trl.GRPOConfig(
            output_dir=f"{recipe.output_dir}/trl",
            fsdp=True,
            fsdp_config={"version": 2, "reshard_after_forward": reshard},
            use_cpu=on_cpu,
            bf16=not on_cpu,
            gradient_checkpointing=False,
            max_steps=train.steps,
            per_device_train_batch_size=train.micro_batch_size,
            gradient_accumulation_steps=answers // train.micro_batch_size,
            num_generations=keys.group_size,
            max_completion_length=keys.max_new_tokens,
            temperature=keys.temperature,
            beta=keys.beta,
            learning_rate=recipe.optim.lr,
            shuffle_dataset=False,
            model_init_kwargs={"dtype": torch.float32},
            logging_strategy="no",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        dataset = datasets.Dataset.from_list(rows)
        trainer = trl.GRPOTrainer(
            recipe.model.path, rewards, arguments, dataset, callbacks=[AfterStep()]
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return trainer
