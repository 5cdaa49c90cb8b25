"""The forms that an objective's data can take, from a file's columns to a sample's documents."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DataLayout:
    # The name of the first objective to use this layout. Caches and checkpoints store it.
    name: str
    # The sets of columns that a row may have, in the order in which they are tried.
    columns: tuple[tuple[str, ...], ...]
    optional_columns: tuple[str, ...]
    # An example of `data.columns`, for error messages.
    rename_example: str
    # Whether documents are joined and cut into sequences, with every token a target. Otherwise a
    # row is one sample, written with the chat template, and only its answers are targets.
    packed: bool = False
    # The name of each document in a sample, if it has more than one.
    sides: tuple[str, ...] = ()
    # Whether a sample is only a prompt, which the model answers. Its row is kept for the rewards.
    online: bool = False

    @property
    def documents_per_sample(self) -> int:
        return len(self.sides) or 1

    @property
    def column_names(self) -> list[str]:
        required = [name for names in self.columns for name in names]
        return list(dict.fromkeys([*required, *self.optional_columns]))


TEXT = DataLayout("pretrain", (("text",),), (), "{text: body}", packed=True)
CONVERSATIONS = DataLayout(
    "sft",
    (("messages",), ("conversations",), ("prompt", "completion"), ("instruction", "output")),
    ("input", "history", "system", "tools"),
    "{prompt: question, completion: answer}",
)
PREFERENCES = DataLayout(
    "dpo",
    (("prompt", "chosen", "rejected"), ("chosen", "rejected")),
    ("system", "tools"),
    "{prompt: question}",
    sides=("chosen", "rejected"),
)
PROMPTS = DataLayout(
    "grpo",
    (("prompt",), ("messages",), ("conversations",)),
    ("answer", "system", "tools"),
    "{prompt: question}",
    online=True,
)
LAYOUTS = {layout.name: layout for layout in (TEXT, CONVERSATIONS, PREFERENCES, PROMPTS)}
