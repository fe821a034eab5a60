"""A few seeded graphs of each kind, through compiled libraries. `make test-random` runs thousands."""

import pytest

from tests.fuzz.generator import GRAPHS_IN_A_LIBRARY, KINDS, Kind
from tests.fuzz.trial import verdicts

_GRAPHS = 2


def assert_right(kind, target):
    first = KINDS.index(kind) * GRAPHS_IN_A_LIBRARY
    found = verdicts(range(first, first + _GRAPHS), target)
    assert [str(verdict) for verdict in found if verdict.outcome != "right"] == []


@pytest.mark.parametrize("kind", dict.fromkeys(KINDS), ids=str)
def test_graphs_keep_the_promise_of_accuracy_on_the_cpu(kind):
    assert_right(kind, "cpu")


def test_graphs_keep_the_promise_of_accuracy_on_cuda(cuda_device):
    assert_right(Kind("torch"), "cuda")
