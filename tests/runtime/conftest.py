import pytest

import doccc
from tests.toy import build_toy


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    return build_toy(tmp_path_factory.mktemp("cpu") / "toy.so")


@pytest.fixture
def model(library):
    with doccc.load(library) as model:
        yield model
