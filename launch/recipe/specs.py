"""From a recipe to a plain description of its model."""

from pathlib import Path

from yafsdp import models
from yafsdp.errors import UsageError
from yafsdp.launch.recipe.schema import Recipe


def model_spec(recipe: Recipe) -> models.ModelSpec:
    model = recipe.model
    try:
        if model.path:
            return models.from_pretrained(model.path, **model.config)
        if model.name:
            return models.preset(model.name, **model.config)
        return models.from_hf_config(model.config)
    except models.ModelError as error:
        keys = [key for key in ("name", "path", "config") if getattr(model, key)]
        raise UsageError(f"{', '.join(f'model.{key}' for key in keys)}: {error}") from None


def lora_config(recipe: Recipe) -> models.LoraConfig | None:
    if (lora := recipe.lora) is None:
        return None
    return models.LoraConfig(lora.rank, lora.alpha, lora.dropout, tuple(lora.targets))


def check_model(recipe: Recipe, spec: models.ModelSpec) -> None:
    """Raises UsageError where the recipe asks for what this model does not have."""
    if spec.max_positions and recipe.data.seq_len > spec.max_positions:
        raise UsageError(
            f"data.seq_len: the model has {spec.max_positions} positions, not {recipe.data.seq_len}"
        )
    if recipe.model.attention not in models.ATTENTION_BACKENDS:
        raise UsageError(
            f"model.attention: should be one of {', '.join(models.ATTENTION_BACKENDS)}, "
            f"not {recipe.model.attention!r}"
        )
    if recipe.lora and recipe.lora.targets:
        try:
            models.build(spec, lora=lora_config(recipe))
        except models.ModelError as error:
            raise UsageError(f"lora.targets: {error}") from None


def run_dir(recipe: Recipe) -> Path:
    return Path(recipe.output_dir).expanduser()
