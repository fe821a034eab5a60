"""PyTorch's product with 4-bit weights that are packed for a GPU, as in torchao's tile-packed format."""

import pytest
import torch

import doccc
from tests.frontend.torch_support import Function, normal

DEPTH, COLUMNS, BLOCK, INNER_TILES = 1024, 72, 64, 8


def layer(packed, parameters):
    return Function(lambda x: torch.ops.aten._weight_int4pack_mm(x, packed, BLOCK, parameters))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 40])
def test_it_is_right_and_stays_packed(rows):
    codes = torch.randint(16, (COLUMNS, DEPTH), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    packed = torch.ops.aten._convert_weight_to_int4pack(
        (codes[:, ::2] << 4 | codes[:, 1::2]).cuda(), INNER_TILES
    )
    parameters, x = normal(DEPTH // BLOCK, COLUMNS, 2).bfloat16(), normal(rows, DEPTH).bfloat16()
    module = layer(packed, parameters.cuda())
    library = doccc.compile(module, (x.cuda(),), target="cuda")

    scales, shifts = parameters.double().repeat_interleave(BLOCK, 0).unbind(-1)
    exact = x.double() @ ((codes.T.double() - 8) * scales + shifts)
    own, eager = ((each(x.cuda()).cpu() - exact).abs().max() for each in (library, module))
    assert own <= 4 * eager < 0.1 * exact.abs().max()
    assert [region["weights"] for region in library.report["regions"] if region["weights"]] == ["int4"]


def test_it_is_refused_where_there_is_no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    packed = torch.zeros(COLUMNS // 8, DEPTH // (16 * INNER_TILES), 32, INNER_TILES // 2, dtype=torch.int32)
    module = layer(packed, normal(DEPTH // BLOCK, COLUMNS, 2).bfloat16())
    with pytest.raises(
        doccc.InputError, match="packed for a GPU, so it must be compiled on a machine with one"
    ):
        doccc.compile(module, (normal(1, DEPTH).bfloat16(),))
