"""What runs on the ranks of `test_libraries.py`. Importing this file replaces FSDP2."""

import contextlib
import gc
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import _fully_shard as fsdp2
from torch.distributed.tensor import DTensor

import yafsdp
from yafsdp.engine import ShardedTensor

yafsdp.replace_fsdp2()
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", OMP_NUM_THREADS="1")

import accelerate  # noqa: E402
import datasets  # noqa: E402
import lightning_fabric  # noqa: E402
import peft  # noqa: E402
import safetensors.torch  # noqa: E402
import tokenizers  # noqa: E402
import transformers  # noqa: E402
import trl  # noqa: E402
from accelerate.state import AcceleratorState, GradientState  # noqa: E402

from tools.benchmark.trl_grpo import accelerate_on_cpu  # noqa: E402

WORDS = ["<pad>", "<eos>", *(f"w{number}" for number in range(35))]
STEPS, SAVED_STEP = 4, 2
transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()
datasets.disable_progress_bars()
gc.freeze()  # Trainer collects garbage often, and would walk through all these libraries.


@contextlib.contextmanager
def as_a_new_job(engine):
    """Gives the ranks torchrun's variables, and gives FSDP2 its names back if it is to run."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, variables, ACCELERATE_USE_CPU="true"))
        stack.enter_context(accelerate_on_cpu())
        if engine == "fsdp2":
            names = {"fully_shard": fsdp2_on_cpu, "FSDPModule": fsdp2.FSDPModule}
            for place in ("torch.distributed.fsdp", "torch.distributed._composable.fsdp"):
                stack.enter_context(mock.patch.multiple(place, **names))
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        transformers.set_seed(0)
        yield
    dist.barrier()


def fsdp2_on_cpu(module, mesh=None, **settings):
    mesh = mesh or dist.init_device_mesh("cpu", (dist.get_world_size(),))
    return fsdp2.fully_shard(module, mesh=mesh, **settings)


def engine_of(model):
    """Which engine holds every parameter, and has run."""
    for module in model.modules():
        if isinstance(module, fsdp2.FSDPModule):
            module.reshard()
    kinds = {type(parameter) for parameter in model.parameters()}
    if kinds == {ShardedTensor} and model.engine_stats().gathered_bytes:
        return "yafsdp"
    return "fsdp2" if kinds == {DTensor} else str(kinds)


def write_model(folder, family="Llama", dtype=torch.float32, **changes):
    """A small model, none of whose widths is a multiple of the others."""
    if dist.get_rank() == 0:
        torch.manual_seed(0)
        shape = {"hidden_size": 16, "intermediate_size": 27, "num_hidden_layers": 2}
        config = getattr(transformers, f"{family}Config")(
            vocab_size=len(WORDS),
            num_attention_heads=2,
            num_key_value_heads=1,
            initializer_range=0.2,
            pad_token_id=0,
            bos_token_id=None,
            eos_token_id=1,
            **shape | changes,
        )
        transformers.AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder)
        words = tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<pad>")
        tokenizer = tokenizers.Tokenizer(words)
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<eos>"
        ).save_pretrained(folder)


def token_rows():
    return torch.randint(2, len(WORDS), (32, 12), generator=torch.Generator().manual_seed(1))


def text_rows(**columns):
    """Each column is a range of the words of a row. Their lengths differ between rows."""
    rows = [[WORDS[token] for token in row[: 10 + at % 3]] for at, row in enumerate(token_rows())]
    return datasets.Dataset.from_list(
        [
            {name: " " + " ".join(row[slice(*part)]) for name, part in columns.items()}
            for row in rows
        ]
    )


def high_words(completion_ids, **_):
    return [sum(tokens) / 100 for tokens in completion_ids]


def build_trainer(name, source, lora, **settings):
    if name == "Trainer":
        arguments = transformers.TrainingArguments(**settings)
        model = transformers.AutoModelForCausalLM.from_pretrained(source)
        rows = [{"input_ids": row, "labels": row} for row in token_rows()]
        model = peft.get_peft_model(model, lora) if lora else model
        return transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:4])
    parts = {}
    if name == "SFT":
        rows = text_rows(text=(0, None))
    elif name == "DPO":
        rows = text_rows(prompt=(0, 4), chosen=(4, 7), rejected=(7, None))
    else:
        rows, parts = text_rows(prompt=(0, 4)), {"reward_funcs": high_words}
        settings |= {"num_generations": 2, "max_completion_length": 5, "beta": 0.1}
    arguments = getattr(trl, f"{name}Config")(**settings)
    return getattr(trl, f"{name}Trainer")(
        str(source),
        args=arguments,
        train_dataset=rows,
        eval_dataset=rows.select(range(4)),
        peft_config=lora,
        **parts,
    )


def trainer_run(
    engine, source, output, resume, name, lora=None, policy=None, evaluates_first=False, **settings
):
    """Trains, evaluates and saves. Returns the engine that ran and the figures of each step."""
    if lora is not None:
        lora = peft.LoraConfig(r=3, init_lora_weights=False, task_type="CAUSAL_LM", **lora)
    with as_a_new_job(engine):
        trainer = build_trainer(
            name,
            source,
            lora,
            output_dir=str(output),
            fsdp=True,
            max_steps=STEPS,
            save_steps=SAVED_STEP,
            eval_strategy="steps",
            eval_steps=SAVED_STEP,
            logging_steps=1,
            per_device_train_batch_size=2,
            per_device_eval_batch_size=2,
            gradient_accumulation_steps=2,
            learning_rate=1e-2,
            max_grad_norm=0.1,
            use_cpu=True,
            disable_tqdm=True,
            report_to="none",
            **{"bf16": False} | settings,
        )
        trainer.remove_callback(transformers.PrinterCallback)
        if lora and not resume and dist.get_rank() == 0:
            trainer.model.save_pretrained(output / "start")
        if policy:
            trainer.accelerator.state.fsdp_plugin.mixed_precision_policy = policy
        if evaluates_first:
            trainer.evaluate()
        trainer.train(resume_from_checkpoint=resume and str(resume))
        trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
        trainer.save_model(str(output / "final"))
        models = {trainer.model, getattr(trainer, "ref_model", None)} - {None}
        figures = {
            (row["step"], key): row[key]
            for row in trainer.state.log_history
            for key in ("loss", "grad_norm", "eval_loss", "reward", "kl")
            if key in row
        }
        return set(map(engine_of, models)), figures


def accelerate_run(engine, source, output, resume, bf16=False, model_first=False, **settings):
    with as_a_new_job(engine):
        plugin = accelerate.FullyShardedDataParallelPlugin(
            fsdp_version=2, auto_wrap_policy="transformer_based_wrap", **settings
        )
        accelerator = accelerate.Accelerator(
            fsdp_plugin=plugin,
            mixed_precision="bf16" if bf16 else "no",
            gradient_accumulation_steps=2,
        )
        model = transformers.AutoModelForCausalLM.from_pretrained(source).train()
        model = accelerator.prepare(model) if model_first else model
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
        loader = torch.utils.data.DataLoader(token_rows(), batch_size=2)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        step, figures = 0, {}
        if resume:
            accelerator.load_state(resume)
            step, loader = SAVED_STEP, accelerator.skip_first_batches(loader, 2 * SAVED_STEP)
        for tokens in loader:
            with accelerator.accumulate(model):
                loss = model(tokens, labels=tokens).loss
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    step += 1
                    norm = accelerator.clip_grad_norm_(model.parameters(), 0.1)
                    figures |= {(step, "loss"): loss.item(), (step, "grad_norm"): norm.item()}
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients and step == SAVED_STEP:
                accelerator.save_state(output / f"checkpoint-{step}")
        accelerator.save_model(model, output / "final")
        return {engine_of(model)}, figures


def fabric_run(engine, source, output, resume, **settings):
    def parallelize(model, mesh):
        for module in (*model.model.layers, model):
            torch.distributed.fsdp.fully_shard(module, mesh=mesh["data_parallel"])
        return model

    output.mkdir(exist_ok=True)
    with as_a_new_job(engine):
        strategy = lightning_fabric.strategies.ModelParallelStrategy(
            parallelize, data_parallel_size=2, tensor_parallel_size=1, **settings
        )
        fabric = lightning_fabric.Fabric(accelerator="cpu", devices=2, strategy=strategy)
        fabric.launch()
        model = fabric.setup(transformers.AutoModelForCausalLM.from_pretrained(source).train())
        optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), lr=1e-2))
        state, figures = {"model": model, "optimizer": optimizer, "step": 0}, {}
        if resume:
            fabric.load(resume, state)
        for batches in token_rows().view(STEPS, 2, 2, 2, -1)[state["step"] :, fabric.global_rank]:
            for tokens, more_follow in zip(batches, (True, False), strict=True):
                with fabric.no_backward_sync(model, enabled=more_follow):
                    loss = model(tokens, labels=tokens).loss
                    fabric.backward(loss / 2)
                assert (model.module.model.layers[0].mlp.up_proj.weight.grad is None) == more_follow
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1).full_tensor()
            optimizer.step()
            optimizer.zero_grad()
            step = state["step"] = state["step"] + 1
            figures |= {(step, "loss"): loss.item(), (step, "grad_norm"): norm.item()}
            if step == SAVED_STEP:
                fabric.save(output / f"checkpoint-{step}", state)
        weights = {name: value.full_tensor() for name, value in model.state_dict().items()}
        if fabric.is_global_zero:
            (output / "final").mkdir()
            safetensors.torch.save_file(weights, output / "final/model.safetensors")
        return {engine_of(model.module)}, figures


def run_listing(code, source, folder, rows):
    """Runs a listing of the docs. Returns the engine of the model that it has trained."""
    code = code.replace("fsdp=True", "fsdp=True, use_cpu=True, max_steps=2").replace("=8", "=2")
    code = code.replace("Fabric(", 'Fabric(accelerator="cpu", ')
    with as_a_new_job("yafsdp"), contextlib.chdir(folder):
        names = {
            "name": str(source),
            "model": transformers.AutoModelForCausalLM.from_pretrained(source),
            "loader": torch.utils.data.DataLoader(token_rows(), batch_size=8),
            "rows": [{"input_ids": row, "labels": row} for row in token_rows()],
        }
        if rows == "text":
            names["rows"] = text_rows(text=(0, None))
        exec(code, names)
        return engine_of(names["trainer"].model if "trainer" in names else names["model"])


def smoothed_loss(source):
    """The unsharded model's, on the rows that `Trainer` evaluates."""
    rows = token_rows()[:4]
    logits = transformers.AutoModelForCausalLM.from_pretrained(source)(rows).logits[:, :-1]
    return torch.nn.functional.cross_entropy(logits.mT, rows[:, 1:], label_smoothing=0.1).item()


def load_sharded(source):
    with as_a_new_job("yafsdp"), pytest.raises(NotImplementedError) as refusal:
        config = transformers.distributed.DistributedConfig(fsdp_size=2)
        transformers.AutoModelForCausalLM.from_pretrained(source, distributed_config=config)
    return str(refusal.value)
