"""A table that is both gathered from and multiplied by is stored once."""

import pytest
import torch
from torch.nn import functional

import doccc
from tests.support.accuracy import error_between

ROWS, WIDTH = 4100, 136


class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = torch.nn.Parameter(torch.randn(ROWS, WIDTH), requires_grad=False)

    def forward(self, tokens):
        rows = functional.embedding(tokens, self.table)
        return rows, functional.linear(functional.layer_norm(rows, [WIDTH]), self.table)


@pytest.mark.parametrize(("dtype", "count"), [(torch.float32, 1), (torch.float16, 21)])
def test_a_tied_table_is_stored_once(target, dtype, count):
    module, tokens = Tied().to(dtype), torch.linspace(ROWS - 1, 0, count).long()
    library = doccc.compile(module, (tokens,), target=target)
    rows, logits = library(tokens)

    assert torch.equal(rows, module.table[tokens])
    assert error_between(logits.double(), module.double()(tokens)[1]) < 20 * torch.finfo(dtype).eps
    assert library.path.stat().st_size < 1.5 * ROWS * WIDTH * dtype.itemsize
    with pytest.raises(doccc.InputError, match=r"out of range.*'embedding'"):
        library(tokens + 1)
