"""Each package imports only the packages beneath it, and no modules import each other."""

import ast
import functools
import graphlib
import importlib.metadata
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
MAY_IMPORT = {
    "kernels": set(),
    "models": {"kernels"},
    "engine": {"kernels"},
    "optim": {"engine", "kernels"},
    "parallel": {"engine", "models"},
    "checkpoint": {"engine", "kernels"},
    "data": set(),
    "generation": {"engine", "models"},
    "training": {"engine", "parallel", "data", "generation", "models"},
    "planning": {"engine", "generation", "kernels", "models", "optim", "parallel", "training"},
}
MAY_IMPORT["launch"] = set(MAY_IMPORT)
# A folder of `launch` imports only those before it.
LAUNCH = ["recipe", "process", "doctor", "k8s", "run", "cli", "__main__"]


def module_of(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(["yafsdp", *parts[parts[0] == "core" :]]).removesuffix(".__init__")


MODULES = {
    module_of(path): path
    for folder in ("core", "kernels", "models", "launch")
    for path in (ROOT / folder).rglob("*.py")
}
# The modules directly in core/, which any package may use.
SHARED = {path.stem for path in ROOT.glob("core/*.py")}


@functools.cache
def imports_of(module):
    """The dotted name of every import, also of those inside functions or for type checking."""
    path, names = MODULES[module], []
    package = module.split(".")[: None if path.stem == "__init__" else -1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, source = getattr(node, "level", 0), getattr(node, "module", None)
            base = package[: len(package) + 1 - level] if level else []
            names += [".".join(filter(None, [*base, source, each.name])) for each in node.names]
    return names


def imports_under(package):
    modules = [each for each in MODULES if f"{each}.".startswith(f"{package}.")]
    assert modules
    return [(module, name) for module in modules for name in imports_of(module)]


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_point_one_way(package):
    allowed = {package, *SHARED, *MAY_IMPORT[package]}
    for module, name in imports_under(f"yafsdp.{package}"):
        top, second = [*name.split("."), ""][:2]
        assert top not in ("deepspeed", "tools", "tests"), f"{module} imports {name}"
        assert top != "yafsdp" or second in allowed, f"{module} imports {name}"


@pytest.mark.parametrize("folder", LAUNCH)
def test_they_do_within_launch_too(folder):
    for module, name in imports_under(f"yafsdp.launch.{folder}"):
        if name.startswith("yafsdp.launch."):
            assert LAUNCH.index(name.split(".")[2]) <= LAUNCH.index(folder), f"{module}: {name}"


def test_there_is_no_import_cycle():
    def source(name):
        return name if name in MODULES else name.rpartition(".")[0]

    graph = {module: set(map(source, imports_of(module))) - {module} for module in MODULES}
    graphlib.TopologicalSorter(graph).prepare()


def test_every_package_is_installed():
    packages = {module for module, path in MODULES.items() if path.stem == "__init__"}
    assert set(PROJECT["tool"]["setuptools"]["packages"]) == packages


def test_every_library_that_is_imported_is_declared_and_the_reverse():
    def names(requirements):
        return {re.match(r"[\w-]+", each)[0].lower().replace("_", "-") for each in requirements}

    tops = {name.partition(".")[0] for _, name in imports_under("yafsdp")}
    providers = importlib.metadata.packages_distributions()
    libraries = tops - sys.stdlib_module_names - {"yafsdp"}
    used = [names([top, *providers.get(top, [])]) for top in libraries]
    required, extras = (
        PROJECT["project"]["dependencies"],
        PROJECT["project"]["optional-dependencies"],
    )
    declared = names([*required, *extras["flash"], *extras["qlora"], *extras["compare"]])
    assert [each for each in used if not each & declared] == []
    # transformers runs users' chat templates in jinja2, whose sandbox has to be a recent one.
    assert names(required) - set().union(*used) == {"jinja2"}


def test_the_engine_kernels_and_models_load_none_of_the_trainers_dependencies():
    code = "import sys, yafsdp.models; yafsdp.fully_shard, yafsdp.Muon; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-Pc", code], capture_output=True, text=True, check=True)
    heavy = {"transformers", "mlflow", "datasets", "pydantic", "typer", "pyarrow", "safetensors"}
    assert "yafsdp.engine" in done.stdout.split()
    assert not heavy & set(done.stdout.split())
