"""Products whose weights stay in shared memory."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

import doccc
from tests.directives.support import directed, drawn, error_of, named_model, planned
from tests.support.cases import errors_over
from tests.support.side_by_side import SideBySide, recipes_of
from tests.support.stationary import HOPPER, PADDED, SLIDES, STATIONARY, steered


def with_several_tiles_in_a_block(emulator):
    return emulator.configured(multiprocessors=1) if emulator else nullcontext()


def test_halves_give_the_right_answer(cuda_device):
    with with_several_tiles_in_a_block(cuda_device):
        library, inputs, answers = steered(3 if cuda_device else 500)
        assert recipes_of(library).count(STATIONARY) >= len(answers)
        assert not errors_over(2e-3, library(*inputs), answers)


def codes(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def weights(*shape):
    """Of seven bits, at which ONNX Runtime's sums cannot saturate."""
    return codes(*shape).view(np.int8) // 2


def test_bytes_are_exact(cuda_device):
    batch = 2 if cuda_device else 400
    shapes = (batch, 96, 9, 14), (batch, 3, 27, 29), (batch * 150, 176), (batch * 150, 192)
    x, image, rows, side = inputs = [codes(*shape) for shape in shapes]
    model = named_model(
        f"""(uint8{list(x.shape)} x, uint8{list(image.shape)} image, uint8{list(rows.shape)} rows,
        uint8{list(side.shape)} side) => (slid, folded, y)""",
        f"""pixels = MaxPool<kernel_shape=[2, 2]>(x) slid = ConvInteger<{PADDED}>(pixels, filters)
        folded = ConvInteger<strides=[2, 2], pads=[3, 3, 3, 3]>(image, stem, zero)
        product = MatMulInteger(rows, matrix) sums = Cast<to=1>(product) residual = Cast<to=1>(side)
        scaled = Mul(sums, scale) total = Add(scaled, residual) y = QuantizeLinear(total, one)""",
        filters=weights(40, 96, 3, 3) // 8,  # of four bits, which a kernel widens at each call
        stem=weights(64, 3, 7, 7),
        matrix=weights(176, 192),
        zero=np.uint8(114),
        scale=np.float32(2**-15),
        one=np.float32(2),
    )
    steering = {"slid": SLIDES, "folded": SLIDES, "product": {"residual_stages": 3}}
    entries = [{"match": name, "recipe": STATIONARY, "parameters": own} for name, own in steering.items()]

    with with_several_tiles_in_a_block(cuda_device):
        library = doccc.compile(model, schedule=directed(*entries), **HOPPER)
        assert recipes_of(library).count(STATIONARY) == len(entries)
        assert error_of(library(*inputs), model, *inputs) == 0


def test_a_folded_stem_keeps_an_infinity_within_its_windows_at_any_size(cuda_device):
    model = named_model(
        "(float[batch, 3, height, width] x) => (y)",
        "y = Conv<strides=[2, 2], pads=[3, 3, 3, 3]>(x, w)",
        w=(32, 3, 7, 7),
    )
    dims = {"batch": (1, 4), "height": (1, 40), "width": (1, 70)}
    schedule = directed({"match": "y", "recipe": STATIONARY, "parameters": SLIDES})
    library = doccc.compile(model, precision="tf32", dims=dims, schedule=schedule, **HOPPER)

    for shape in ((1, 3, 1, 1), (4, 3, 9, 70), (2, 3, 21, 23)):
        x = drawn(shape)
        assert error_of(library(x), model, x) < 2e-3
    clean = library(x)
    x[1, 2, 10, 12] = np.inf
    reached = np.zeros(clean.shape, bool)
    reached[1, :, 4:7, 5:8] = True

    y = library(x)
    assert np.isinf(y[reached]).all()
    np.testing.assert_allclose(y[~reached], clean[~reached], atol=2e-2)


def test_a_large_product_in_tf32_takes_a_residual_of_bytes(cuda_device):
    weights = torch.randn(32, 256)
    residual = torch.randint(-3, 3, (32801, 256), dtype=torch.int8)
    cases = SideBySide({"residual": (lambda x, y: x @ weights.to(x) + y, (32801, 32), residual)})
    library = doccc.compile(cases, cases.inputs, precision="tf32", **HOPPER)

    assert recipes_of(library) == [STATIONARY]
    assert not cases.errors_over(2e-3, library)


def early_layers(batch):
    return named_model(
        f"(float[{batch}, 3, 224, 224] x) => (y)",
        f"""stem = Conv<strides=[2, 2], pads=[3, 3, 3, 3]>(x, a) pixels = Relu(stem)
        window = Conv<{PADDED}>(pixels, b) inner = Relu(window)
        shallow = Conv(inner, c) total = Add(shallow, pixels) outer = Relu(total)
        y = Conv<{PADDED}>(outer, d)""",
        a=(64, 3, 7, 7),
        b=(64, 64, 3, 3),
        c=(64, 64, 1, 1),
        d=(512, 64, 3, 3),
    )


def schedules_of(model, *entries):
    plan = planned(model, *entries, target="cuda", precision="fp16")
    return [variants[0].schedule for variants in plan.variants]


def test_defaults_keep_weights_only_where_they_are_few_and_the_rows_many():
    stem, window, shallow, wide = schedules_of(early_layers(32))

    assert stem.slides
    assert window.slides
    assert shallow.residual_stages
    assert wide.recipe == "warpgroup"
    assert STATIONARY not in {schedule.recipe for schedule in schedules_of(early_layers(1))}


def test_parameters_that_only_warpgroup_takes_need_not_name_it():
    _, window, *_ = schedules_of(early_layers(32), {"match": "window", "parameters": {"split": 3}})

    assert (window.recipe, window.split) == ("warpgroup", 3)
    with pytest.raises(doccc.InputError, match=r"unknown parameter 'split'.*'warpgroup': .*split"):
        schedules_of(early_layers(32), {"match": "window", "parameters": {"split": 2}})
