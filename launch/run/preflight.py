"""Checks the cluster against a recipe. As a program, it is one rank of `yafsdp doctor`."""

import json
import sys

import torch

from yafsdp import models, plugins
from yafsdp.launch.doctor.checks import Needs, check_job
from yafsdp.launch.doctor.saves import Saves
from yafsdp.launch.process.ranks import run_rank
from yafsdp.launch.recipe import specs
from yafsdp.launch.recipe.schema import Recipe
from yafsdp.launch.run import build, plans, resume
from yafsdp.optim.muon_matrices import matrices_of
from yafsdp.parallel.dims import ParallelDims
from yafsdp.parallel.parallelize import require_fp8


def saves_of(recipe: Recipe, spec: models.ModelSpec, dtype: torch.dtype) -> Saves:
    """A trained weight is stored with AdamW's two moments or Muon's one, all in fp32."""
    trained = spec.parameters
    frozen_bytes = dtype.itemsize * spec.parameters * build.needs_reference(recipe)
    muon, with_one_moment = recipe.optim.name == "muon", 0
    if recipe.lora or muon:
        model = build.meta_model(recipe, spec, dtype)
        trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        frozen_bytes += sum(w.nbytes for w in model.parameters() if not w.requires_grad)
        if muon:
            with_one_moment = sum(w.numel() for w in matrices_of(model) if w.requires_grad)
    sizes = 4 * (3 * trained - with_one_moment), frozen_bytes
    return Saves(recipe.checkpoint, recipe.train.steps, *sizes)


def check_recipe(
    recipe: Recipe, spec: models.ModelSpec, dims: ParallelDims, *, brief: bool = True
) -> None:
    """Every rank calls this. It raises on all of them if the job cannot run."""
    needs = Needs(
        specs.run_dir(recipe).absolute(),
        saves_of(recipe, spec, build.compute_dtype(recipe, dims.device)),
        plans.timed_plan(recipe, spec, dims.device, dims.world_size, dims.node_size),
    )
    check_job(dims, resume.checkpoint_dir(recipe), brief=brief, needs=needs)


def describe_task(folder: str, recipe: Recipe | None) -> str:
    """What `doctor` takes. Each node reads the model's shape once, before it starts its ranks."""
    if recipe is None:
        return json.dumps({"folder": folder})
    spec = plans.known_shape(recipe) or specs.model_spec(recipe)
    specs.check_torchao(recipe)
    specs.check_model(recipe, spec)
    task = {"recipe": recipe.model_dump(mode="json"), "config": spec.hf_config}
    return json.dumps(task | {"plugins": plugins.loaded_files()})


def doctor(task: str, device: torch.device) -> None:
    asked, dims = json.loads(task), ParallelDims.current(device)
    if "folder" in asked:
        return check_job(dims, asked["folder"], brief=False)
    plugins.load_plugins(asked["plugins"])
    recipe = Recipe.model_validate(asked["recipe"])
    recipe.check_ranks(dims.world_size)
    if recipe.train.precision == "fp8":
        require_fp8(device)
    return check_recipe(recipe, models.from_hf_config(asked["config"]), dims, brief=False)


if __name__ == "__main__":
    run_rank(lambda device: doctor(sys.stdin.read(), device))
