"""A program whose values depend on memory order gives eager's, or is refused."""

import pytest
import torch

from doccc.errors import InputError
from tests.frontend.support import imported
from tests.frontend.torch_support import Function, assert_matches_eager, normal

IMAGE = normal(2, 3, 2, 4).contiguous(memory_format=torch.channels_last)


def windows(x):
    return x.as_strided((4, 6), (6, 1))


def written_through_a_reshape(x):
    x.reshape(-1).zero_()
    return x


@pytest.mark.parametrize("reader", [windows, written_through_a_reshape])
def test_an_order_that_the_tracer_gets_wrong_is_refused(reader):
    with pytest.raises(InputError, match="memory order of node 'roll'"):
        imported(Function(lambda x: reader(x.roll(1, 0) * 2)), (IMAGE,))


def test_an_order_that_the_tracer_gets_right_is_followed():
    def forward(x):
        remedied = x.roll(1, 0).clone(memory_format=torch.contiguous_format)
        return windows(x.cumsum(1)), windows(remedied), written_through_a_reshape(x.softmax(1))

    assert_matches_eager(forward, IMAGE)


def test_a_write_to_a_fresh_product_depends_on_no_order():
    def forward(x):
        product = torch.einsum("abij,abkj->aibk", x.roll(1, 0), x)
        return product.reshape(4, -1)[1:].mul_(2)

    assert_matches_eager(forward, IMAGE)
