"""The backend, for torch.compile."""

import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch


@pytest.fixture
def backend():
    """What the package's entry point names, whether or not the package is installed."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    yield EntryPoint("doccc", project["entry-points"]["torch_dynamo_backends"]["doccc"], "").load()
    torch.compiler.reset()
