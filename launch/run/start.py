"""What a new run takes from `model.path`: its weights, and the files that an export needs."""

from yafsdp import checkpoint, data, models
from yafsdp.launch.recipe import specs
from yafsdp.launch.recipe.schema import Recipe
from yafsdp.launch.run.corpora import data_spec


def fill_fresh(recipe: Recipe, spec: models.ModelSpec, model: models.CausalLM) -> None:
    """The weights that a run starts from."""
    seed = recipe.train.seed
    if spec.source:
        folder = spec.weights_folder()
        checkpoint.import_weights(model.hf_parameters(), folder, convert=model.convert_stored)
        model.init_adapters(seed)
    else:
        model.init_weights(seed)


def write_model_files(recipe: Recipe, spec: models.ModelSpec, corpus: data.Corpus) -> None:
    tokenizer = data_spec(recipe).load_tokenizer()
    adapter_config = None
    if lora := specs.lora_config(recipe):
        spelled_out = models.build(spec, lora=lora).lora or lora
        base = recipe.model.path and specs.model_spec(recipe).source
        adapter_config = spelled_out.peft_config(base)
    chat = not corpus.layout.packed
    checkpoint.write_model_files(
        specs.run_dir(recipe),
        config=spec.hf_config,
        save_tokenizer=lambda folder: tokenizer.save(folder, chat=chat),
        eos_ids=tokenizer.stop_ids if chat else [tokenizer.eos_id],
        source=spec.weights_folder() if spec.source else None,
        adapter_config=adapter_config,
    )
