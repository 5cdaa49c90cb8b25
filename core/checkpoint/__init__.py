"""Sharded checkpoints, and Hugging Face weights in and out. See docs/checkpoints.md.

A training run uses the package like this:

    with lock_run(run_dir):  # Only one process does this.
        checkpointer = Checkpointer(run_dir / "checkpoints", keep=2)
        state = training_state(weights, optimizer, adapters=adapters, reference=reference)
        if checkpoint := checkpointer.newest():
            checkpoint.load(state)  # It holds the frozen weights and the reference too.
            checkpoint.restore_random_state()
        else:
            import_weights(weights, source)
            write_model_files(run_dir, ...)  # Only one process does this.
        ...
        checkpointer.save(step, state, meta)
        ...
        checkpointer.close()

The errors, `peek` and `lock_run` load no torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from yafsdp.checkpoint.errors import CheckpointError, SaveError
from yafsdp.checkpoint.lock import lock_run
from yafsdp.checkpoint.manifest import Manifest, peek

if TYPE_CHECKING:
    from yafsdp.checkpoint.checkpointer import Checkpointer
    from yafsdp.checkpoint.hf.exporter import export
    from yafsdp.checkpoint.hf.importer import import_weights
    from yafsdp.checkpoint.hf.model_files import write_model_files
    from yafsdp.checkpoint.reader import Checkpoint, open_checkpoint
    from yafsdp.checkpoint.state import training_state

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "Checkpointer",
    "Manifest",
    "SaveError",
    "export",
    "import_weights",
    "lock_run",
    "open_checkpoint",
    "peek",
    "training_state",
    "write_model_files",
]

_MODULE_OF = {
    "Checkpoint": "reader",
    "Checkpointer": "checkpointer",
    "export": "hf.exporter",
    "import_weights": "hf.importer",
    "open_checkpoint": "reader",
    "training_state": "state",
    "write_model_files": "hf.model_files",
}


def __getattr__(name: str) -> Any:
    if name in _MODULE_OF:
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
