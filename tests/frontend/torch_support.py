"""Compares the PyTorch front end with eager PyTorch."""

import torch
from torch.utils._pytree import tree_leaves

from doccc.frontend.torch.call import array_of
from doccc.ir.interpreter import run
from tests.frontend.support import assert_same, imported


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def assert_gives(program, inputs, expected):
    results = run(program, [array_of(x) for x in tree_leaves(inputs)])
    assert_same(results, [array_of(torch.as_tensor(y)) for y in tree_leaves(expected)])


def assert_matches_eager(function, *inputs):
    assert_gives(imported(Function(function), inputs), inputs, function(*inputs))
