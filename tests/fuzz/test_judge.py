"""The judge passes right answers, however ill-conditioned, and fails each kind of wrong one."""

import math
from dataclasses import replace

import pytest
import torch

from tests.fuzz.builder import Builder
from tests.fuzz.data import Measurements, Pixels
from tests.fuzz.generator import Kind, random_graph
from tests.fuzz.graph import Plant, Rounding
from tests.fuzz.judge import complaints, in_float64

CONVOLUTION = "F.conv1d({x}, {w}, padding=1)"


def graph_of(text, rounding, data, dtype=torch.float32):
    b = Builder(0, Kind("torch"))
    x = b.input([1, 8, 500], dtype, data)
    b.results += [x, b.let(text.format(x=x, w=b.normal(x, [8, 8, 3], 24)), rounding)]
    return b.finish()


def test_float64_rounded_at_the_end_is_right():
    for seed in range(0, 200, 10):
        graph = random_graph(seed)
        for call in graph.calls:
            outputs = zip(graph.outputs, in_float64(graph, call.inputs), strict=True)
            assert complaints(graph, call, [y.to(graph.dtypes[name]) for name, y in outputs]) == [], seed


def test_an_ill_conditioned_graph_is_excused_where_eager_is_lucky():
    graph = graph_of("{x} - {x}.mean()", Rounding.TERMS, Measurements(4096, 0))
    (y,) = graph.run(graph.calls[0].inputs)
    assert not y.any()
    assert not complaints(graph, graph.calls[0], [y + 2.0**-11])  # the mean's last bit
    assert complaints(graph, graph.calls[0], [y + 0.1])


@pytest.mark.parametrize("value", [math.nan, math.inf, -3e38, 1e9])
@pytest.mark.parametrize("stray", [math.nan, 1e-3])
def test_a_plant_excuses_only_the_elements_that_read_it(value, stray):
    graph = graph_of(CONVOLUTION, Rounding.CONVOLUTION, Measurements())
    call = replace(graph.calls[0], plant=Plant("x0", (0, 0, 100), value))
    (y,) = graph.run(call.inputs)
    assert not complaints(graph, call, [y])
    y[0, 3, 102] += stray
    (complaint,) = complaints(graph, call, [y])
    assert "[0, 3, 102]" in complaint


def test_a_nan_must_not_vanish():
    graph = graph_of(CONVOLUTION, Rounding.CONVOLUTION, Measurements())
    call = replace(graph.calls[0], plant=Plant("x0", (0, 0, 100), math.nan))
    (complaint,) = complaints(graph, call, [y.nan_to_num() for y in graph.run(call.inputs)])
    assert "a NaN is lost" in complaint


@pytest.mark.parametrize("rounding", [Rounding.CONVOLUTION, Rounding.TERMS])
@pytest.mark.parametrize("has_tf32", [False, True])
def test_tf32_is_allowed_only_in_convolutions_on_cuda(rounding, has_tf32):
    graph = graph_of(CONVOLUTION, rounding, Measurements())
    call = graph.calls[0]
    outputs = graph.run({"x0": call.inputs["x0"].half().float()})  # float16 has as many bits as tf32
    is_allowed = has_tf32 and rounding is Rounding.CONVOLUTION
    assert bool(complaints(graph, call, outputs, has_tf32)) != is_allowed


def test_a_jump_must_fall_where_it_does_in_eager():
    graph = graph_of("({x} * 255).floor()", Rounding.EAGER, Pixels(), torch.float16)
    call = graph.calls[0]
    assert not complaints(graph, call, graph.run(call.inputs))
    assert complaints(graph, call, [(call.inputs["x0"].float() * 255).floor().half()])
