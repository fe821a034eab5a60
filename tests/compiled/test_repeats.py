"""Factors that repeat along an axis, in regions that also reduce rows."""

import torch

import doccc
from tests.frontend.torch_support import Function, normal


def attend(q, k, v):
    return (q * 0.17 @ k.mT).softmax(-1) @ v


def with_repeats(q, k, x, w):
    return (
        attend(q.repeat(3, 1, 1), k, k),
        attend(q.repeat_interleave(3, 0), k, k),
        attend(k, q.repeat(3, 1, 1), k),
        attend(q, k[:2].repeat(1, 2, 1), k[2:4].repeat(1, 2, 1)),
        attend(q, k[:2], k[4:].repeat(1, 1, 2)),
        (x @ w.repeat(1, 2)).softmax(-1),
        torch.layer_norm(x @ w.repeat_interleave(2, 1), [40]),
    )


def test_a_repeated_factor_keeps_its_role(target):
    inputs = normal(2, 9, 16), normal(6, 9, 16), normal(7, 24), normal(24, 20)
    library = doccc.compile(Function(with_repeats), inputs, target=target)

    torch.testing.assert_close(library(*inputs), with_repeats(*inputs))
    assert [region["kind"] for region in library.report["regions"]].count("attention") == 5
