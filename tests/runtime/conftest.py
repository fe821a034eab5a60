import pytest

import doccc
from tests.support.layers import compile_layers
from tests.support.toy import build_toy


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    return build_toy(tmp_path_factory.mktemp("cpu") / "toy.so")


@pytest.fixture
def model(library):
    with doccc.load(library) as model:
        yield model


@pytest.fixture(scope="module")
def layers(target, tmp_path_factory):
    """The path of a compiled library, for each target."""
    return compile_layers(tmp_path_factory.mktemp(target) / "layers.so", target=target)
