"""The recipe's keys and types. Imports no torch, so a mistake is reported at once."""

import math
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    ValidationInfo,
    WrapValidator,
    model_validator,
)

from yafsdp import plugins
from yafsdp.errors import UsageError
from yafsdp.launch.recipe.grpo import Grpo
from yafsdp.launch.recipe.section import (
    ANY_CASE,
    MAX_BATCH,
    NULL_IS_EMPTY,
    Bytes,
    Count,
    Folder,
    Fraction,
    Scale,
    Section,
    Size,
    Text,
    folder_or_bucket,
    listed,
    or_auto,
)
from yafsdp.launch.recipe.text import dump
from yafsdp.training.credentials import without_password
from yafsdp.training.objectives import builtin_name, objective_class, objective_names

if TYPE_CHECKING:
    from yafsdp.training.objective import Objective
    from yafsdp.training.online.rewards import Rewards

    ObjectiveName = str
else:
    ObjectiveName = Literal[objective_names()]

STDLIB_CORPUS = "builtin:python-stdlib"
BUILT_IN = "built in"
STORED = "stored"  # The context in which a checkpoint's recipe is validated.
# Each entry is a section and two of its keys, of which a recipe gives only one.
ALTERNATIVES = (("train", "steps", "epochs"), ("optim", "warmup_steps", "warmup_ratio"))


class Model(Section):
    name: Text | None = Field(
        default=None, description="A preset with fresh weights, such as `llama3-8b`."
    )
    path: Text | None = Field(
        default=None,
        description="A Hugging Face folder or hub id, with its weights and tokenizer, or the "
        "`output_dir` of an earlier run. Give it instead of `name`.",
    )
    config: Annotated[dict[str, Any], NULL_IS_EMPTY] = Field(
        default={},
        description="Entries of a Hugging Face `config.json` that replace the model's own, such "
        "as `{num_hidden_layers: 4}`. Alone, with a `model_type`, they describe any causal "
        "language model of transformers, with fresh weights.",
    )
    add_special_tokens: Annotated[list[Text], BeforeValidator(listed)] = Field(
        default=[],
        description="New special tokens for the tokenizer. The embedding grows to fit them.",
    )
    attention: Text = Field(
        default="auto",
        description="The attention back end. `auto` takes the fastest one installed.",
    )
    fused: bool = Field(
        default=True,
        description="Use the fused model kernels. `false` runs plain PyTorch operations.",
    )

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if self.name and self.path:
            raise ValueError("give model.name or model.path, not both")
        if not (self.name or self.path or "model_type" in self.config):
            raise ValueError("give model.name (a preset) or model.path (a Hugging Face model)")
        return self


class Source(Section):
    path: Text
    weight: Annotated[float, Field(gt=0)] | None = None
    columns: dict[str, str] | None = None
    split: Text | None = None
    subset: Text | None = None

    @model_validator(mode="before")
    @classmethod
    def _bare_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value


Sources = Annotated[list[Source], BeforeValidator(listed)]


class Data(Section):
    path: Sources = Field(
        default=[],
        description="The training data: a file, folder, glob or hub data set, or a list of them. "
        "Entries written as `{path: ..., weight: ...}` are mixed by weight, and may have their own "
        "`columns`, `split` and `subset`. "
        f"`{STDLIB_CORPUS}` is the source text of Python's standard library.",
    )
    eval_path: Sources = Field(
        default=[], description="Held-out data, in the same forms as `path`."
    )
    eval_fraction: Fraction = Field(
        default=0, description="The share of the rows of `path` that is held out, by `train.seed`."
    )
    phase: Size = Field(
        default=1,
        description="Raise it to go on with another `path` or `seq_len`. The optimizer's state "
        "and the position in each source are kept.",
    )
    columns: Annotated[dict[str, str], NULL_IS_EMPTY] = Field(
        default={},
        description="The files' column names where they differ from ours, such as "
        "`{prompt: question, completion: answer}`.",
    )
    seq_len: Annotated[Size, Field(ge=2)] = Field(
        default=2048,
        description="Tokens in a pre-training sequence; the longest sft or dpo example; the "
        "longest grpo prompt with its answer.",
    )
    tokenizer: Text | None = Field(
        default=None,
        description="A Hugging Face folder or hub id, or `bytes`. The default is the tokenizer "
        "of `model.path`, else `bytes`.",
    )
    chat_template: Text | None = Field(
        default=None, description="A Jinja file that replaces the tokenizer's chat template."
    )
    cache_dir: Folder | None = Field(
        default=None,
        description="Where tokenized data is kept. Runs may share it, and all nodes must see "
        "it unless the data is token files. The default is `<output_dir>/data`.",
    )


class Train(Section):
    steps: Size = Field(
        default=1000, description="Optimizer steps. Raising it continues a finished run."
    )
    epochs: Annotated[float, Field(gt=0, le=1e6)] | None = Field(
        default=None, description="Passes over the data. Give it instead of `steps`."
    )
    global_batch_size: Annotated[Size, Field(le=MAX_BATCH)] = Field(
        default=256,
        description="Sequences (sft, dpo: examples; grpo: prompts) per step, whatever the number "
        "of ranks.",
    )
    micro_batch_size: Size = Field(
        default=1,
        description="The most sequences, examples or answers that a rank trains on at once.",
    )
    precision: Annotated[Literal["auto", "bf16", "fp32", "fp8"], ANY_CASE] = Field(
        default="auto",
        description="The compute dtype; master weights and gradient sums are always fp32. "
        "`auto` is bf16 on a GPU that has it, else fp32. `fp8` is bf16 with the blocks' matmuls "
        "in fp8.",
    )
    recompute_layers: Annotated[int | Literal["auto"], or_auto(Count)] = Field(
        default=0,
        description="The number of blocks whose activations are recomputed in backward. `auto` "
        "lets the planner choose it for the GPU that the run finds.",
    )
    recompute_mode: Annotated[Literal["full", "selective"], ANY_CASE] = Field(
        default="full",
        description="How much of a recomputed block is repeated. `selective` keeps attention's "
        "inputs and output, and never runs attention twice.",
    )
    compile: bool = Field(default=False, description="Run each block through `torch.compile`.")
    seed: Count = Field(
        default=0, description="Fixes the initial weights and the order of samples."
    )
    log_every: Size = Field(
        default=10,
        description="Steps between logged metrics. The first and last step are logged too.",
    )
    eval_every: Count = Field(
        default=0,
        description="Steps between evaluations on held-out data. 0 is at the end only, or under "
        "`checkpoint.keep_best` every `checkpoint.every` steps.",
    )
    max_skipped_steps: Size = Field(
        default=10, description="The run stops after this many non-finite gradients in a row."
    )
    timeout_s: Annotated[float, Field(gt=0, le=1e6)] = Field(
        default=600,
        description="Seconds that a rank waits for the others before the job counts as hung. "
        "Unless it is set, it shrinks to three steps' time after the first steps.",
    )
    join_timeout_s: Annotated[float, Field(gt=0, le=1e6)] = Field(
        default=1800,
        description="Seconds that a node waits for the other nodes to start or come back.",
    )
    profile: bool = Field(
        default=False,
        description="Write a torch profiler trace of a few early steps to `<output_dir>/profile`.",
    )

    @property
    def group_timeout_s(self) -> float:
        """The process groups wait longer than the watchdog, which thus has time to name a rank."""
        return self.timeout_s + 30


class Optim(Section):
    name: Annotated[Literal["adamw", "muon"], ANY_CASE] = Field(
        default="adamw",
        description="`muon` orthogonalises the updates of the blocks' matrices, scaled so that "
        "AdamW's `lr` carries over. Embeddings, the head and vectors keep AdamW.",
    )
    lr: Scale = Field(default=3e-4, description="The peak learning rate.")
    warmup_steps: Count = Field(
        default=0, description="Steps over which the rate rises linearly to `lr`."
    )
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] | None = Field(
        default=None,
        description="The warm-up as a share of `decay_steps`. Give it instead of `warmup_steps`.",
    )
    schedule: Annotated[Literal["cosine", "linear", "constant", "wsd"], ANY_CASE] = Field(
        default="cosine",
        description="How the rate decays after the warm-up. `wsd` holds it, and lowers it "
        "linearly at the end.",
    )
    decay_ratio: Annotated[float, Field(ge=0, le=1)] = Field(
        default=0.1, description="The last share of `decay_steps`, in which `wsd` lowers the rate."
    )
    decay_steps: Size | None = Field(
        default=None, description="The step at which the decay ends. The default is `train.steps`."
    )
    min_lr_ratio: Annotated[float, Field(ge=0, le=1)] = Field(
        default=0.1, description="The rate at the end of the decay, as a share of `lr`."
    )
    betas: tuple[Fraction, Fraction] = Field(default=(0.9, 0.95), description="AdamW's betas.")
    eps: Annotated[Scale, Field(gt=0)] = Field(default=1e-8, description="AdamW's epsilon.")
    weight_decay: Scale = Field(
        default=0.1, description="Decoupled weight decay on matrices. Norms and biases have none."
    )
    max_grad_norm: Annotated[float, Field(gt=0)] | None = Field(
        default=1.0,
        description="The global gradient norm is clipped to this; `null` does not clip.",
    )


class Sharding(Section):
    mode: Annotated[Literal["full", "zero2", "hybrid", "hpz"], ANY_CASE] = Field(
        default="full",
        description="`full` shards over all ranks. `zero2` keeps weights gathered from forward "
        "to backward. `hybrid` shards within each group and replicates across groups. `hpz` "
        "keeps a second shard within each group for the backward gathers.",
    )
    group_size: Size | None = Field(
        default=None,
        description="Ranks in a `hybrid` or `hpz` group. The default is one node's ranks.",
    )
    context_size: Size = Field(
        default=1,
        description="Ranks that share each micro-batch's tokens, for rows that are too long for "
        "one. It must divide the ranks and the attention heads.",
    )
    offload: bool = Field(
        default=False, description="Keep shards and optimizer state in host memory."
    )
    memory_budget: Annotated[ByteSize | Literal["auto"], or_auto(Bytes)] = Field(
        default=ByteSize(0),
        description="Extra memory per rank, such as `8GiB`, for prefetching deeper and keeping "
        "blocks gathered. `auto` lets the planner spend what is spare, where that saves time.",
    )
    reduce: Annotated[Literal["auto", "all_to_all", "reduce_scatter", "two_hop"], ANY_CASE] = Field(
        default="auto",
        description="How gradients are summed. In bf16, `auto` is `all_to_all` on one node and "
        "`two_hop` across nodes, which rounds each node's sum to bf16 once. `reduce_scatter` "
        "keeps fp32 on the wire.",
    )
    quantize_gathers: bool = Field(
        default=False,
        description="Gather weights in 8 bits with block scales. This changes the loss.",
    )


class Lora(Section):
    rank: Annotated[Size, Field(le=2**16)] = Field(
        default=16, description="The rank of each adapter."
    )
    alpha: Annotated[Scale, Field(gt=0)] = Field(
        default=32, description="An adapter's output is scaled by `alpha / rank`."
    )
    dropout: Fraction = Field(default=0, description="Dropout on an adapter's input.")
    targets: Annotated[list[Text], BeforeValidator(listed)] = Field(
        default=[],
        description="The layers that get adapters, such as `[q_proj, v_proj]`. The default is all "
        "linear layers in the blocks; `[all-linear, experts]` adds a mixture's experts.",
    )
    train_embeddings: bool = Field(
        default=False,
        description="Also train the embedding and the output head in full, so that the model can "
        "learn tokens that its base never saw.",
    )
    base_precision: Annotated[Literal["auto", "nf4"], ANY_CASE] = Field(
        default="auto",
        description="How the frozen weights are held. `auto` is the compute dtype. `nf4` is QLoRA: "
        "the blocks' linear layers are stored and gathered in 4 bits. It needs `yafsdp[qlora]`.",
    )


class Dpo(Section):
    beta: Annotated[Scale, Field(gt=0)] = Field(
        default=0.1, description="How strongly the policy is held to the reference."
    )


class Checkpoint(Section):
    every: Count = Field(
        default=100,
        description="Steps between checkpoints; the last step is always saved. 0 is only it.",
    )
    every_minutes: Annotated[float, Field(gt=0, le=1e6)] | None = Field(
        default=None, description="Also save once this many minutes have passed since a save."
    )
    keep: Size = Field(default=3, description="The number of newest checkpoints that are kept.")
    keep_every: Count = Field(
        default=0, description="Also save and keep for good each step that this number divides."
    )
    keep_best: bool = Field(
        default=False, description="Also save and keep the step with the lowest held-out loss."
    )
    retry_s: Annotated[float, Field(ge=0, le=1e6)] = Field(
        default=900,
        description="Seconds that training waits for storage that fails, at the second failed save "
        "in a row, at the last step and at a stop. Then the job exits 1.",
    )
    dir: Annotated[Text, AfterValidator(folder_or_bucket)] | None = Field(
        default=None,
        description="The folder for checkpoints, or `s3://bucket/prefix`, which also gets all else "
        "that a resume needs. The default is `<output_dir>/checkpoints`.",
    )
    resume_from: Size | None = Field(
        default=None,
        description="Go back to the checkpoint of this step, as `--resume-from` does. Later ones "
        "are set aside.",
    )


class Tracking(Section):
    enabled: bool = Field(
        default=True, description="Log to MLflow. `metrics.jsonl` is written either way."
    )
    uri: Text | None = Field(
        default=None,
        description="MLflow's tracking URI. The default is `MLFLOW_TRACKING_URI`, else the "
        "SQLite file `<output_dir>/mlflow.db`.",
    )
    experiment: Text | None = Field(
        default=None,
        description="The MLflow experiment. The default is `MLFLOW_EXPERIMENT_NAME`, else "
        "`yafsdp`.",
    )


def _or_plugin(value: Any, check: Any, info: ValidationInfo) -> Any:
    """A stored recipe stays readable without the plugin that its run had."""
    if isinstance(value, str) and (value in plugins.OBJECTIVES or info.context == STORED):
        return value
    return check(value)


class Recipe(Section):
    objective: Annotated[ObjectiveName, WrapValidator(_or_plugin), ANY_CASE] = Field(
        default="pretrain",
        description="Pre-training, supervised fine-tuning, preference alignment, online "
        "reinforcement learning, or an objective from a `--plugin` file.",
    )
    output_dir: Folder = Field(
        default="runs/default",
        description="The folder for metrics and checkpoints, from which the run resumes. The "
        "default is `runs/` and the recipe's name.",
    )
    model: Model = Field(description="What is trained.")
    data: Data = Field(default=Data(), description="What it is trained on.")
    train: Train = Field(default=Train(), description="The loop.")
    optim: Optim = Field(default=Optim(), description="The optimizer and its schedule.")
    sharding: Sharding = Field(default=Sharding(), description="How memory is traded for traffic.")
    lora: Lora | None = Field(
        default=None,
        description="Any key here, or `lora: {}`, freezes the model and trains adapters.",
    )
    dpo: Dpo = Field(default=Dpo(), description="Read by `objective: dpo`.")
    grpo: Grpo = Field(default=Grpo(), description="Read by `objective: grpo`.")
    checkpoint: Checkpoint = Field(default=Checkpoint(), description="Saving.")
    tracking: Tracking = Field(default=Tracking(), description="MLflow.")

    @property
    def objective_class(self) -> "type[Objective]":
        return objective_class(self.objective)

    @property
    def builtin_objective(self) -> str:
        """`objective`, or the one that a plugin's objective is like."""
        return builtin_name(self.objective)

    @property
    def is_online(self) -> bool:
        """Whether the model trains on its own answers."""
        return self.builtin_objective == "grpo"

    @property
    def has_reference(self) -> bool:
        return self.objective_class.has_reference or (self.is_online and self.grpo.beta > 0)

    @property
    def answers_per_prompt(self) -> int:
        return self.grpo.group_size if self.is_online else 1

    def rewards(self) -> "Rewards":
        """Raises UsageError for a name that is neither built in nor in a loaded plugin."""
        from yafsdp.training.online.rewards import Rewards

        return Rewards(self.grpo.rewards, self.grpo.reward_weights, self.grpo.pattern)

    def code_origins(self) -> dict[str, str]:
        """Where the objective and each reward come from, by the words that a message has."""
        used = [("objective", self.objective)]
        used += [("reward", name) for name in self.grpo.rewards if self.is_online]
        return {f"the {kind} {name}": plugins.origin(kind, name) or BUILT_IN for kind, name in used}

    @property
    def evaluates(self) -> bool:
        return bool(self.data.eval_path or self.data.eval_fraction)

    def to_yaml(self, *, defaults: bool = True) -> str:
        """Text that `load_recipe` reads back as this recipe, with or without unset keys."""
        values = self.model_dump(mode="json", exclude_unset=not defaults)
        for section, usual, other in ALTERNATIVES:
            if values.get(section, {}).get(other) is not None:
                values[section].pop(usual, None)
        return dump(values)

    def shareable(self) -> Self:
        """This recipe with no password, for whatever is stored or shown."""
        if not (uri := self.tracking.uri):
            return self
        tracking = self.tracking.model_copy(update={"uri": without_password(uri)})
        return self.model_copy(update={"tracking": tracking})

    def check_ranks(self, world_size: int, heads: int = 0) -> None:
        """Raises UsageError if the recipe cannot run on this many ranks, and `heads` if known."""
        batch, group = self.train.global_batch_size, self.sharding.group_size
        context = self.sharding.context_size
        check_context_size(context, world_size, heads)
        rows, answers = world_size // context, self.answers_per_prompt
        if batch % (unit := rows // math.gcd(rows, answers)):
            over = f"{rows} groups of {context}" if context > 1 else rows
            each = f", with {answers} answers each," * self.is_online
            raise UsageError(
                f"train.global_batch_size: {batch}{each} does not split over {over} ranks; "
                f"use a multiple of {unit}, such as {-(-batch // unit) * unit}"
            )
        if self.sharding.mode in ("hybrid", "hpz") and group and world_size % group:
            raise UsageError(f"sharding.group_size: {group} does not divide {world_size} ranks")


def check_context_size(size: int, ranks: int, heads: int) -> None:
    """Raises UsageError unless `size` divides both counts. One that is not known is 0."""
    counts = {
        f"{ranks} rank{'s' * (ranks > 1)}": ranks,
        f"the model's {heads} attention heads": heads,
    }
    if faults := [name for name, count in counts.items() if count % size]:
        common = math.gcd(ranks, heads)
        *others, last = (str(n) for n in range(1, min(common, 4096) + 1) if common % n == 0)
        more = f", or run on a multiple of {size} ranks" if heads % size == 0 else ""
        raise UsageError(
            f"sharding.context_size: {size} does not divide {' or '.join(faults)}; "
            f"use {', '.join(others)}{' or ' * bool(others)}{last}{more}"
        )
