"""Results of torch.compile lie in memory, and are written, as in eager PyTorch."""

import pytest
import torch
from torch.nn import functional


def test_it_keeps_strides_views_and_writes_to_inputs(backend):
    def function(x):
        turned, row = (x.mul_(2) + 1).t(), x[0]
        torch._dynamo.graph_break()
        return turned.t().view(-1), row.neg_()

    ours, theirs = (torch.arange(6.0).reshape(3, 2) for _ in range(2))
    torch.testing.assert_close(torch.compile(function, backend=backend)(ours), function(theirs))
    torch.testing.assert_close(ours, theirs)


def assert_same_memory(ours, theirs):
    """The tensors have eager's values and strides, and share memory with each other as eager's do."""

    def sharing(tensors):
        storages = [x.untyped_storage().data_ptr() for x in tensors]
        return [
            (storages.index(storage), x.storage_offset())
            for storage, x in zip(storages, tensors, strict=True)
        ]

    torch.testing.assert_close(ours, theirs, check_stride=True)
    assert sharing(ours) == sharing(theirs)


@pytest.mark.parametrize("dynamic", [False, True])
def test_results_share_memory_with_each_other_and_with_inputs(backend, dynamic):
    def function(x, written):
        boxes, turned = x.sigmoid(), x.t() * 2
        written.add_(1)
        views = boxes[:, 1:3], *turned.unbind(1), x.cos()[1:, ::2], x.sum(0).expand(2, -1), boxes.detach()
        return boxes, *views, x[1], written[1:], boxes.clone()

    ours, theirs = ([torch.arange(20.0).view(5, 4)[2:], torch.arange(9.0)[2:]] for _ in range(2))
    compiled = torch.compile(function, backend=backend, dynamic=dynamic)
    assert_same_memory([*ours, *compiled(*ours)], [*theirs, *function(*theirs)])


def test_a_write_reaches_the_inputs_that_overlap_it(backend):
    def function(a, b):
        a.mul_(2)
        return b + 1

    compiled = torch.compile(function, backend=backend)
    for a, b in ((slice(0, 4), slice(4, 8)), (slice(0, 4), slice(2, 6)), (slice(1, 5), slice(2, 6))):
        ours, theirs = torch.arange(8.0), torch.arange(8.0)
        torch.testing.assert_close(compiled(ours[a], ours[b]), function(theirs[a], theirs[b]))
        torch.testing.assert_close(ours, theirs)


def test_views_hold_for_the_strides_that_eager_has(backend):
    def function(tokens, weight):
        heads = tokens.view(2, 6, 2, 4).transpose(1, 2)
        mixed = functional.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).view(2, 6, 8)
        image = functional.conv2d(mixed.transpose(1, 2).view(2, 8, 2, 3), weight)
        image = functional.interpolate(functional.group_norm(image, 2), scale_factor=2.0, mode="bilinear")
        return image.flatten(2).transpose(1, 2).reshape(48, 8).roll(1, 0), image

    inputs = torch.randn(2, 6, 8), torch.randn(8, 8, 1, 1)
    assert_same_memory(torch.compile(function, backend=backend)(*inputs), function(*inputs))


@pytest.mark.gpu
def test_results_are_on_eagers_devices(backend):
    def mixed(x, scale, rows):
        y = x * scale
        return y.cpu(), y[rows], rows + 1, (rows * 2).cuda(), y.t().cpu()[1:]

    def upward(rows):
        return rows.cuda() * 2, torch.ones(3, device="cuda")

    x, scale, rows = torch.randn(4, 3, device="cuda"), torch.tensor(2.0), torch.tensor([2, 0])
    for function, inputs in ((mixed, (x, scale, rows)), (upward, (rows,))):
        compiled = torch.compile(function, backend=backend)
        for _ in range(2):  # The second call takes a shorter path.
            assert_same_memory(compiled(*inputs), function(*inputs))
