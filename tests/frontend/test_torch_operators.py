"""ATen's operators against eager PyTorch. Each case is one export that returns many results."""

from functools import partial

import pytest
import torch
from torch.nn import functional as nn

from doccc.errors import InputError
from doccc.ir.interpreter import run
from tests.frontend.support import imported
from tests.frontend.torch_support import Function, assert_matches_eager, normal

INF = float("inf")


def test_types_are_promoted_as_pytorch_does():
    def forward(f, i, b, u, d):
        return (
            *(
                i / i,
                i * 0.5,
                i + b,
                b + b,
                b * b,
                u + 200,
                u + i,
                f * d,
                i + d,
                i.sum(),
                b.sum(),
                u.cumsum(0),
            ),
            *(i < 1.5, f == i, u > -1, i.sqrt(), 2 - i, 2 ** i.abs(), i**2, f**-2, torch.where(b, i, 0.5)),
            *(torch.cat([f, i]), i.clamp(0.5, None), f.to(torch.int32), f.bool(), ~b, b ^ b, i << 2),
            *(torch.add(i, i, alpha=3), torch.logical_and(f, i), u.any(), i.mean(dtype=torch.float64)),
        )

    integers = torch.tensor([-7, 7, 1, -2], dtype=torch.int32)
    unsigned = torch.tensor([0, 100, 200, 255], dtype=torch.uint8)
    assert_matches_eager(forward, normal(4), integers, integers > 0, unsigned, normal().double())


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_division_rounds_as_pytorch_does(dtype):
    def forward(a, b):
        return a // b, a % b, torch.fmod(a, b), torch.div(a, b, rounding_mode="trunc"), a // -2, a // 0.1

    assert_matches_eager(
        forward, torch.tensor([-7, 7, -6, 1], dtype=dtype), torch.tensor([3, -3, 3, 2], dtype=dtype)
    )


def test_activations_at_extreme_values():
    def forward(x):
        plain = (nn.relu, nn.relu6, nn.elu, nn.leaky_relu, nn.hardsigmoid, nn.softplus, nn.selu, nn.celu)
        finite = x[3:]
        return (
            *(function(x) for function in (*plain, nn.sigmoid, nn.tanh, nn.logsigmoid)),
            *(nn.silu(finite), nn.mish(finite), nn.hardswish(finite), nn.gelu(finite, approximate="tanh")),
            *(x.max(), x.argmax(), x.argmin(), x.sign(), x.isinf(), x.nan_to_num(), torch.fmax(x, x.flip(0))),
            *(x[1:].logsumexp(0), x[2:].softmax(0), x[2:].log_softmax(0)),
        )

    assert_matches_eager(forward, torch.tensor([float("nan"), INF, -INF, -200, -1, 0, 0.5, 30, 200]))


def test_views_and_reductions():
    def forward(x):
        return (
            *(
                x.permute(2, 0, 1).reshape(-1, 6),
                x[:, -2:, 1::2],
                x[..., 9:],
                x[-1],
                x.flip(0, 2),
                x.roll(2, 1),
            ),
            *(
                x[:1].expand(3, 2, -1, -1),
                x.repeat(2, 1, 2, 1),
                x.unfold(2, 2, 2),
                x.diagonal(-1, 2, 1),
                x.tril(1),
            ),
            *(
                x.split(3, 1),
                x.chunk(2, 2),
                x.unbind(0),
                torch.stack([x, x], -1),
                x.as_strided((2, 2), (7, 1), 3),
            ),
            *(
                nn.pad(x, (2, -1, 0, 1), value=3),
                [nn.pad(x, (2, 3), m) for m in ("reflect", "replicate", "circular")],
            ),
            *(
                x.var(1),
                x.std((0, 2), correction=0),
                x.norm(dim=1),
                torch.var_mean(x, 2),
                x.hypot(x[0]),
                x.min(1),
                x.prod(-1, True),
                x[:, :0].sum(1),
            ),
        )

    assert_matches_eager(forward, normal(3, 4, 5))


def test_indexing():
    def forward(x, i, j):
        along = j.abs()[:, :, None].expand(2, 2, 3)
        return (
            *(x[i], x[:, i], x[i, j], x[j, :, i], x[:, i, j], x.index_select(1, i.abs()), x.gather(1, along)),
            *(
                x[:, torch.tensor([True, False, True, True])],
                x.index_put((i,), x[:2]),
                x.index_put((j,), x[0], True),
            ),
            *(x.scatter(1, along[:, :1], -x), x.scatter_add(1, along, x), x.index_put((x > 0,), x[0, 0, 0])),
            *(x.scatter_reduce(1, along, x, "mean", include_self=False), x.masked_scatter(x > 0, -x)),
            *(x.diagonal_scatter(x[:, 0, :3], -1, 1, 2), torch.bucketize(x, torch.tensor([-1.0, 0, 2]))),
        )

    assert_matches_eager(forward, normal(3, 4, 5), torch.tensor([-1, 1]), torch.tensor([[0, -2], [2, 2]]))


def test_convolutions_and_pools():
    def forward(x, w, b):
        return (
            *(
                nn.conv2d(x, w, b, (2, 1), (1, 0), (1, 2), groups=2),
                nn.conv2d(x[0], w, None, padding="same", groups=2),
            ),
            *(nn.conv_transpose2d(x, w, b, 2, 1, 1, groups=2), nn.conv1d(x[:, :2, 0], w[:, :, 0])),
            *(
                nn.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
                nn.max_pool1d(x[0], 2, dilation=2),
            ),
            *(nn.avg_pool2d(x, 3, 2, 1, ceil, padded) for ceil in (False, True) for padded in (False, True)),
            *(nn.adaptive_avg_pool2d(x, (3, 10)), nn.adaptive_max_pool2d(x, 3, return_indices=True)),
            *(nn.fold(nn.unfold(x, 3, 1, 1, 2), (7, 8), 3, 1, 1, 2), nn.pixel_shuffle(x, 2)),
        )

    assert_matches_eager(forward, normal(2, 4, 7, 8), normal(4, 2, 3, 2), normal(4))


def test_normalizations_and_products():
    def forward(x, w, b):
        return (
            *(nn.layer_norm(x, (4, 4)), nn.layer_norm(x, (4,), w, b), nn.rms_norm(x, (4,), w)),
            *(nn.group_norm(x, 2, w, b), nn.batch_norm(x, b, w.abs(), w, b), nn.instance_norm(x, weight=w)),
            *(
                nn.linear(x, x[0], b),
                x @ w,
                torch.baddbmm(b, x, x, beta=2, alpha=0.5),
                torch.einsum("bii,i", x, w),
            ),
        )

    assert_matches_eager(forward, normal(2, 4, 4), normal(4), normal(4))


def test_resizing_and_sampling():
    def forward(x, grid):
        targets = [{"size": (15, 4)}, {"size": (1, 6)}, {"scale_factor": 2}, {"scale_factor": (0.7, 1.5)}]
        modes = [{"mode": mode} for mode in ("nearest", "nearest-exact", "bilinear", "bicubic", "area")]
        modes += [{"mode": "bilinear", "align_corners": True}, {"mode": "bicubic", "antialias": True}]
        return [nn.interpolate(x, **target, **mode) for target in targets for mode in modes], [
            nn.grid_sample(x, grid, mode, padding, padding == "border")
            for mode in ("bilinear", "nearest", "bicubic")
            for padding in ("zeros", "border", "reflection")
        ]

    assert_matches_eager(forward, normal(1, 2, 5, 6), normal(1, 3, 4, 2))


@pytest.mark.parametrize("side", [5, 70])
def test_a_scale_that_leaves_a_size_unchanged_or_doubled(side):
    def forward(x):
        return [nn.interpolate(x, scale_factor=(1.01, 2.01), mode=mode) for mode in ("nearest", "bilinear")]

    assert_matches_eager(forward, torch.arange(side * side).reshape(1, 1, side, side) / side**2)


def test_attention_with_masks_groups_and_rows_that_see_nothing():
    def forward(q, k, v, mask):
        attend = nn.scaled_dot_product_attention
        return (
            attend(q, k, v, mask, enable_gqa=True),
            attend(q, k, v, torch.where(mask, 0.5, -INF), scale=0.3, enable_gqa=True),
            attend(q[:, :2], k, v, is_causal=True),
        )

    mask = torch.tensor([[False] * 5, [False, False, True, True, True], [True] * 5])
    assert_matches_eager(forward, normal(2, 4, 3, 8), normal(2, 2, 5, 8), normal(2, 2, 5, 6), mask)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_floats_are_rounded_once(dtype):
    def forward(x, w):
        return x * 1e-5, x.sum(), x.mean(0), nn.linear(x, w, w[0]), (x * 1e-3).to(torch.float64)

    # Whole numbers, so that the sums are exact in any order.
    assert_matches_eager(forward, (normal(300, 4) * 50).round().to(dtype), normal(4, 4).round().to(dtype))


def test_an_embedding_does_not_wrap_negative_indices():
    table, tokens = normal(5, 2), torch.tensor([0, 4])
    program = imported(Function(nn.embedding), (tokens, table))
    with pytest.raises(InputError, match="outside"):
        run(program, [-tokens.numpy(), table.numpy()])


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.float32, torch.float64])
def test_linspace_converts_its_bounds_first(dtype):
    def forward(low, high):
        bounds = [(low, high), (high, low), (low, 9), (-2.5, high), (0.5, 7.9)]
        return [torch.linspace(a, b, steps, dtype=dtype) for a, b in bounds for steps in (0, 1, 2, 7)]

    assert_matches_eager(forward, torch.tensor(-3.7), torch.tensor(10.6))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("is_decomposed", [False, True])
def test_embedding_bags_may_be_ragged_empty_and_padded(mode, is_decomposed):
    def forward(table, indices, offsets, weights):
        bag, matrix = partial(nn.embedding_bag, weight=table, mode=mode), indices.view(4, 10)
        return (
            *(bag(matrix), bag(matrix, padding_idx=-1), bag(indices, offsets=torch.arange(0, 40, 7))),
            *(bag(indices, offsets=offsets[:-1], padding_idx=2), bag(indices[:3], offsets=offsets[:1])),
            bag(indices.int(), offsets=offsets.int(), include_last_offset=True),
            nn.embedding_bag(indices, table, offsets, mode="sum", per_sample_weights=weights),
            table.lerp(table, 0.5) if is_decomposed else table,
        )

    offsets = torch.tensor([0, 1, 1, 2, 30, 40])
    assert_matches_eager(forward, normal(6, 3), torch.arange(40) * 2 % 7 % 6, offsets, normal(40))


@pytest.mark.parametrize("shape", [(2, 12, 23, 29), (1, 6, 9001), (1, 12, 131, 127)])
def test_groups_that_are_narrow_or_long_are_normalized_by_channel(shape):
    def forward(x, w, b):
        as_exported = nn.instance_norm(x.reshape(len(x), 3, -1)).reshape(x.shape)
        statistics = torch.native_group_norm(x, w, b, len(x), len(w), x[0, 0].numel(), 3, 1e-5)
        return nn.group_norm(x, 3, w, b), nn.group_norm(x, 1), as_exported, statistics

    assert_matches_eager(forward, normal(*shape) + 1, normal(shape[1]), normal(shape[1]).flip(0))


def test_a_pool_gives_the_place_of_its_last_nan():
    def forward(x):
        return nn.max_pool2d(x, 3, 2, 1, return_indices=True), nn.adaptive_max_pool2d(x, (2, 3), True)

    x = normal(2, 3, 7, 8).round()
    assert_matches_eager(forward, x.masked_fill(x == 2, torch.nan).index_fill(3, torch.tensor(0), torch.nan))
