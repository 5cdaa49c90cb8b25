"""The keys of `objective: grpo`."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from yafsdp.launch.recipe.section import (
    NULL_IS_EMPTY,
    Fraction,
    Scale,
    Section,
    Size,
    Text,
    listed,
    or_auto,
)


def _expression(text: str) -> str:
    if "\b" in text:
        raise ValueError(r"in double quotes YAML reads \b as a backspace; use single quotes")
    try:
        re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"not a regular expression: {error}") from None
    return text


class Grpo(Section):
    rewards: Annotated[list[Text], BeforeValidator(listed)] = Field(
        default=[],
        description="The rewards that are added up: `exact_match`, `final_number`, `pattern`, or "
        "the names of functions in a `--plugin` file.",
    )
    reward_weights: Annotated[
        dict[str, Annotated[float, Field(ge=-1e9, le=1e9)]], NULL_IS_EMPTY
    ] = Field(default={}, description="Factors other than 1, such as `{pattern: 0.2}`.")
    pattern: Annotated[Text, AfterValidator(_expression)] | None = Field(
        default=None, description="The regular expression that the reward `pattern` looks for."
    )
    system_prompt: Text | None = Field(
        default=None, description="A system turn for each prompt that has none of its own."
    )
    group_size: Annotated[Size, Field(ge=2, le=2**16)] = Field(
        default=8, description="Answers to each prompt."
    )
    max_new_tokens: Size = Field(
        default=256,
        description="The longest answer. With its prompt it must fit in `data.seq_len`.",
    )
    temperature: Annotated[float, Field(ge=0.001, le=1000)] = Field(
        default=1.0, description="The temperature of both the sampler and the loss."
    )
    mask_truncated: bool = Field(
        default=False,
        description="Leave answers that reach `max_new_tokens` out of the loss. Their rewards "
        "still count in their groups.",
    )
    beta: Scale = Field(
        default=0,
        description="The weight of the KL divergence from the starting model. Above 0 it needs a "
        "frozen copy, unless LoRA is used.",
    )
    updates: Annotated[Size, Field(le=1000)] = Field(
        default=1, description="Optimizer updates in a step, each on the step's whole rollout."
    )
    clip_low: Fraction = Field(
        default=0.2, description="Later updates clip a token's ratio at 1 less this."
    )
    clip_high: Annotated[Scale, Field(le=1e9)] = Field(
        default=0.2, description="Later updates clip a token's ratio at 1 plus this."
    )
    sampling_batch_size: Size = Field(
        default=64, description="The most answers that a rank samples at once."
    )
    keep_gathered: Annotated[bool | Literal["auto"], or_auto(bool)] = Field(
        default="auto",
        description="Gather the weights once for a rollout, and not for each token. `auto` does "
        "so if they fit beside the cache on every rank.",
    )

    @model_validator(mode="after")
    def _named_once(self) -> Self:
        if len(set(self.rewards)) < len(self.rewards):
            raise ValueError("grpo.rewards has a name twice; use grpo.reward_weights instead")
        if unnamed := [name for name in self.reward_weights if name not in self.rewards]:
            raise ValueError(
                f"grpo.reward_weights has {unnamed[0]!r:.80}, and grpo.rewards has not"
            )
        return self
