"""A gradient through torch.compile is right, or is an error."""

import pytest
import torch
from torch import nn

import doccc


def test_a_head_is_trained_on_a_frozen_backbone(backend):
    backbone, head = nn.Linear(4, 3), nn.Linear(3, 2)

    def function(x):
        with torch.no_grad():
            frozen = backbone(x).relu()
        learning = backbone(x).sigmoid().mul_(2)
        return frozen, learning.detach(), learning.argmax(-1), learning

    x = torch.randn(2, 5, 4)
    ours, theirs = torch.compile(function, backend=backend)(x), function(x)
    torch.testing.assert_close(ours, theirs)
    assert [y.requires_grad for y in ours] == [y.requires_grad for y in theirs]
    gradients = [
        torch.autograd.grad(head(frozen.add_(head.weight[0]) + detached).sum(), head.weight)
        for frozen, detached, *_ in (ours, theirs)
    ]
    torch.testing.assert_close(*gradients)
    with pytest.raises(doccc.InputError, match="no gradients"):
        torch.autograd.grad(ours[-1].sum(), backbone.weight)


def test_a_gradient_through_a_written_input_is_an_error(backend):
    def function(hidden, buffer, untouched):
        buffer[1:].copy_(hidden.mul_(10)[1:])
        return hidden, untouched[1:]

    weight = torch.ones(3, requires_grad=True)
    hidden, buffer, untouched = weight * 2, torch.zeros(3), weight.clone().mul_(3)
    same, view = torch.compile(function, backend=backend)(hidden, buffer, untouched)
    assert same is hidden
    assert buffer.tolist() == [0, 20, 20]
    for tensor in (hidden, buffer, view):
        with pytest.raises(doccc.InputError, match="no gradients"):
            torch.autograd.grad(tensor.sum(), weight)
    view.mul_(2)
    assert torch.autograd.grad(untouched.sum(), weight)[0].tolist() == [3, 6, 6]
