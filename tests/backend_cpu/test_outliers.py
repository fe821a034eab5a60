"""A NaN, an infinity or a huge value changes only the outputs that read it, though recipes mix neighbours."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import doccc
from doccc.backend_cpu.chip import host_chip
from doccc.directives.reading import read_directives
from doccc.ir.interpreter import Machine, run
from doccc.ir.nests import Nest
from doccc.ir.parser import parse
from doccc.ir.printer import program_text
from tests.backend_cpu.support import build_client, on_x86, outputs_of, require, run_client
from tests.backend_cpu.test_recipes import recipes_of, scheduled
from tests.directives.support import directed
from tests.support.missing_data import Layer, Layers

_SAME = {"pads": [1, 1, 1, 1]}
SQUARES = Layers(
    Layer((2, 19, 13, 10), (21, 19, 3, 3), _SAME),
    Layer((1, 16, 14, 11), (16, 16, 3, 3), channels_last=True),
    Layer((1, 24, 9, 10), (32, 3, 3, 3), {"group": 8, **_SAME}, channels_last=True),
)
LINES = Layers(
    Layer((2, 9, 70), (18, 9, 7), {"pads": [6, 0]}),
    Layer((1, 3, 27, 18), (20, 3, 7, 7), {"strides": [2, 2], "pads": [3, 3, 3, 3]}),
    Layer((1, 12, 29, 9), (34, 6, 3, 3), {"group": 2, "dilations": [3, 2], **_SAME}, channels_last=True),
    Layer((1, 4, 13, 5, 4), (6, 4, 3, 3, 3)),
)


def squares(size, match="y*"):
    """A directive for Winograd's square patches. The convolution of a model's nth layer is named `yn`."""
    parameters = {"size": size, "patches": 5, "panels": 1, "block_rows": 3, "block_vectors": 1}
    return {"match": match, "recipe": "winograd", "parameters": parameters}


def lines(match="y*"):
    return {"match": match, "recipe": "winograd_1d"}


@pytest.mark.parametrize(("size", "precision"), [(4, "fp32"), (2, "bf16")])
def test_square_patches_keep_missing_data_to_its_windows(size, precision):
    library = doccc.compile(SQUARES.model, precision=precision, schedule=directed(squares(size)))

    assert recipes_of(library) == {"winograd"}
    SQUARES.check_all(library, precision)


def test_patches_along_one_window_keep_missing_data_to_its_windows():
    library = doccc.compile(LINES.model, schedule=directed(lines()))

    assert recipes_of(library) == {"winograd_1d"}
    LINES.check_all(library)


@pytest.mark.parametrize(
    ("layer", "entry", "precision"),
    [(SQUARES.layers[2], squares(2), "bf16"), (LINES.layers[0], lines(), "fp32")],
)
def test_the_interpreter_takes_the_direct_path_too(layer, entry, precision):
    layers = Layers(layer)
    program = scheduled(layers.model, "x86-64-v4+bf16", precision, entry).program
    inputs = layers.marked(np.inf)

    assert parse(program_text(program)) == program
    layers.check(inputs, run(program, inputs), precision)


@on_x86
def test_a_neon_library_keeps_missing_data_to_its_windows(tmp_path):
    require("qemu-aarch64", "aarch64-linux-gnu-g++")
    layers = Layers(SQUARES.layers[1], LINES.layers[0])
    directives = read_directives(directed(squares(4, "y0"), lines("y1")))
    client = build_client(
        tmp_path, layers.model, ["aarch64-linux-gnu-gcc"], archs=("aarch64",), directives=directives
    )

    for inputs in (layers.marked(np.inf), layers.marked(-9999)):
        result = run_client(["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", client, "2"], inputs)
        layers.check(inputs, outputs_of(result, dict(enumerate(layers.answers(inputs)))))


def test_one_library_keeps_missing_data_to_its_windows_at_every_size():
    square, line = SQUARES.layers[0], LINES.layers[0]
    ranged = Layers(replace(square, image=("n", 19, "h", "w")), replace(line, image=("n", 9, "length")))
    dims = {"n": (1, 3), "h": (1, 40), "w": (1, 40), "length": (1, 200)}
    library = doccc.compile(ranged.model, dims=dims, schedule=directed(squares(4, "y0"), lines("y1")))

    assert recipes_of(library) == {"winograd", "winograd_1d"}
    for n, h, w, length in [(1, 1, 1, 1), (3, 9, 14, 23), (2, 40, 7, 200)]:
        layers = Layers(replace(square, image=(n, 19, h, w)), replace(line, image=(n, 9, length)))
        for inputs in (layers.marked(np.nan), layers.marked(1e9)):
            layers.check(inputs, library(*inputs))


def test_dot_products_do_not_pair_the_last_tap_with_the_next_pixel():
    layers = Layers(LINES.layers[1], Layer((1, 3, 9, 14), (8, 3, 5, 5), channels_last=True))
    program = scheduled(layers.model, "x86-64-v4+bf16", "bf16").program
    inputs = layers.marked(np.inf)

    layers.check(inputs, run(program, inputs), "bf16")
    if host_chip().has_bf16_dot:
        layers.check_all(doccc.compile(layers.model, precision="bf16"), "bf16")


def test_a_channel_in_large_units_does_not_hide_an_outlier_in_another():
    layers = Layers(Layer((1, 16, 16, 16), (16, 16, 3, 3)))
    (weights,), (x,) = layers.weights, layers.marked(1e5)
    x[:, 5] *= 1e6
    weights[:, 5] /= 1e6

    layers.check([x], [doccc.compile(layers.model, schedule=directed(squares(4)))(x)])


def test_an_outlier_of_any_size_leaves_its_neighbours_about_as_accurate_as_eager():
    layers = Layers(Layer((1, 16, 42, 42), (32, 16, 3, 3)), Layer((1, 8, 800), (32, 8, 3)))
    longest = {**lines("y1"), "parameters": {"size": 6, "taps": 3}}
    library = doccc.compile(layers.model, schedule=directed(squares(4, "y0"), longest))

    for size in range(4, 26, 3):
        inputs, marks = layers.inputs(), [np.zeros(layer.image) for layer in layers.layers]
        for x, marked in zip(inputs, marks, strict=True):
            every_place_in_a_patch = (..., *[slice(None, None, 11)] * (x.ndim - 2))
            x[every_place_in_a_patch] *= size
            marked[every_place_in_a_patch] = 1
        results = zip(layers.layers, layers.weights, inputs, marks, library(*inputs), strict=True)
        for layer, w, x, marked, got in results:
            convolve = torch.conv2d if x.ndim == 4 else torch.conv1d
            eager, exact = convolve(torch.from_numpy(x), torch.from_numpy(w)).numpy(), layer.answer(x, w)
            beside = layer.answer(marked, np.ones_like(w)) == 0
            assert np.abs(got - exact)[beside].max() <= 20 * np.abs(eager - exact)[beside].max(), (
                layer,
                size,
            )


def test_only_the_patches_around_an_outlier_are_computed_twice(monkeypatch):
    layers = Layers(Layer((1, 32, 22, 14), (8, 32, 3, 3), _SAME))
    program = scheduled(layers.model, "x86-64-v3", "fp32", squares(4)).program
    execute, repairs = Machine.execute, []

    def counting(machine, body):
        repairs.extend(s for s in body if isinstance(s, Nest) and s.buffer.name == "direct_inputs")
        execute(machine, body)

    def repaired(x):
        repairs.clear()
        layers.check([x], run(program, [x]))
        return len(repairs)

    monkeypatch.setattr(Machine, "execute", counting)
    x = np.maximum(*layers.inputs(), 0)
    x[..., :9, :] = 0
    x[..., 9:] = 0.5
    assert repaired(x) == repaired(x * np.float32(1e-6)) == 0
    x[0, 0, 14, 6] = 1e4
    assert repaired(x) == 1
