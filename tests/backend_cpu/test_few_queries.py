"""The microkernels for attention over a cache that is read in place."""

import numpy as np
import pytest
import torch

import doccc
from tests.frontend.torch_support import Function, normal


def attend(q, k, v):
    return torch.nn.functional.scaled_dot_product_attention(q, k.to(q.dtype), v.to(q.dtype), enable_gqa=True)


@pytest.mark.parametrize(("group", "width", "stored"), [(5, 64, torch.float32), (7, 48, torch.bfloat16)])
def test_blocks_of_queries_and_runs_of_keys_may_end_early(group, width, stored):
    def inputs(keys):
        cache = normal(2, 1, 1, keys, width).to(stored)
        return normal(1, group, 1, width), cache[0], cache[1]

    cached = {2: torch.export.Dim("keys", min=1, max=1200)}
    model = doccc.compile(Function(attend), inputs(9), dynamic_shapes=((None, cached, cached),))
    assert all(variant["parameters"]["in_place"] for variant in model.report["regions"][0]["variants"])
    for keys in (1, 3, 17, 130, 1199):
        q, k, v = inputs(keys)
        np.testing.assert_allclose(model(q, k, v), attend(q.double(), k, v), atol=2e-6)
