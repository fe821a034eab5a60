"""The checks that a PyTorch model makes on its data fail the call, as they do in eager."""

import pytest
import torch
from torch.nn import functional

import doccc
from tests.frontend.support import imported
from tests.frontend.torch_support import Function, assert_gives, assert_matches_eager, normal


def checking(x, labels, unused, count, offsets, hidden):
    torch._assert_async((x > 0).all(), "x must be positive")
    functional.one_hot(unused, 2)
    torch._check(count.item() % 2 == 0)
    with torch.enable_grad():
        torch._assert_async(hidden.sum())
    bags = functional.embedding_bag(labels.clamp(0, 2), x[:, None], offsets, mode="sum")
    return functional.one_hot(labels, 3)[0] * x, bags


VALID = {
    "x": [1.0, 2.0, 3.0],
    "labels": [2, 0, 1],
    "unused": [0, 1],
    "count": 4,
    "offsets": [0, 1, 3],
    "hidden": [1, 2],
}


def arguments(**changes):
    return [torch.tensor(values) for values in (VALID | changes).values()]


def call(library, tensors):
    """On a GPU, only a call with arrays in host memory waits for its fault."""
    return library(*(x.numpy() for x in tensors))


@pytest.fixture(scope="module")
def library(target):
    return doccc.compile(Function(checking), arguments(), target=target)


@pytest.mark.parametrize(
    "change",
    [
        {"x": [1.0, -2.0, 3.0]},
        {"labels": [2, 0, 3]},
        {"labels": [2, -1, 1]},
        {"unused": [0, 2]},
        {"count": 3},
        {"offsets": [1, 1, 3]},
        {"offsets": [0, 1, 4]},
        {"hidden": [1, -1]},
    ],
    ids=str,
)
def test_a_failed_check_fails_the_call_and_spares_the_next(library, change):
    with pytest.raises(RuntimeError):
        checking(*arguments(**change))
    with pytest.raises(doccc.InputError, match="check"):
        call(library, arguments(**change))
    for result, expected in zip(call(library, arguments()), checking(*arguments()), strict=True):
        assert result.tolist() == expected.tolist()


def test_a_check_in_a_branch_is_made_only_where_that_runs():
    def root(x):
        torch._assert_async((x >= 0).all(), "x must not be negative")
        return x.sqrt()

    def forward(x, flag):
        return torch.cond(flag, root, torch.neg, (x,))

    library = doccc.compile(Function(forward), (torch.ones(2), torch.tensor(True)))
    x = torch.tensor([4.0, -1.0])
    assert library(x, torch.tensor(False)).tolist() == [-4, 1]
    with pytest.raises(doccc.InputError, match="check"):
        library(x, torch.tensor(True))


def test_a_check_on_constants_is_made_at_build_time():
    def forward(x, limit):
        torch._assert_async((torch.arange(4) < limit).all(), "too many positions")
        return x + 1

    assert len(imported(Function(forward), (normal(2), 4)).regions) == 2
    with pytest.raises(doccc.InputError, match="too many positions"):
        imported(Function(forward), (normal(2), 3))


def test_the_last_offset_ends_the_last_bag():
    def bags(table, indices, offsets, mode):
        return functional.embedding_bag(indices, table, offsets, mode=mode, include_last_offset=True)

    table, indices, offsets = normal(6, 3), torch.tensor([5, 1, 2, 4, 0, 3]), torch.tensor([0, 1, 1, 4])
    assert_matches_eager(lambda *inputs: bags(*inputs, "sum"), table, indices, offsets)

    # PyTorch's own kernels for the other modes depart from its manual here, and from each other.
    def forward(table, indices):
        return [bags(table, indices, offsets, mode) for mode in ("mean", "max")]

    assert_gives(imported(Function(forward), (table, indices)), (table, indices), forward(table, indices[:4]))
