"""What the deployment tests share."""

import os
import shutil
from pathlib import Path

import pytest
import typer
import yaml
from typer.testing import CliRunner

from yafsdp.launch.cli import k8s

ROOT = Path(__file__).parents[2]


def run_k8s(*arguments):
    """`yafsdp k8s`, in this process. A user's mistake is raised."""
    app = typer.Typer()
    app.command()(k8s.command)
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def objects(text):
    """The objects of a manifest, by kind."""
    return {document["kind"]: document for document in yaml.safe_load_all(text)}


def program(name):
    """A program that `.ci/install-kubernetes` installs."""
    path = shutil.which(name, path=ROOT / "build/kubernetes/bin")
    if path is None:
        missing = pytest.fail if os.environ.get("CI") else pytest.skip
        missing(f"needs {name}: run .ci/install-kubernetes")
    return path
