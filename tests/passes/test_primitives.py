"""Sorts, scans and compactions stay whole through the passes, the text form and the schedules."""

import numpy as np
import pytest

from doccc.backends import backend_for
from doccc.errors import CompileError
from doccc.frontend.graph import Graph
from doccc.frontend.ops import prefix, sorting, views
from doccc.ir.index import Dim
from doccc.ir.interpreter import run
from doccc.ir.operations import Op
from doccc.ir.parser import parse
from doccc.ir.phases import Phase
from doccc.ir.printer import program_text
from doccc.ir.types import DType
from doccc.ir.verifier import verify_phase
from doccc.options import Options
from doccc.passes.pipeline import optimize
from doccc.schedule.scheduler import schedule
from tests.directives.support import named_model, planned
from tests.support.programs import assert_equivalent, program_of, traced

N = Dim("n", 1, 20_000)


def optimized(function, shape, dtype=DType.F32, target="cpu"):
    program = traced(function, (shape, dtype))
    backend = backend_for(Options(target, "fp16", ("sm_80",) if target == "cuda" else ()))
    return program, optimize(program, backend.limits, backend.multiply), backend.architectures[0]


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_kernels_that_share_scratch_read_back_and_mean_the_primitive(target):
    before, after, arch = optimized(lambda x: [sorting.sort(x, 0)[1]], (N,), target=target)
    scheduled = schedule(after, arch).program

    assert parse(program_text(scheduled)) == scheduled
    assert_equivalent(before, scheduled)


def test_a_primitive_reads_an_input_and_writes_an_output_with_no_copy():
    def forward(x):
        return *sorting.sort(x, 2, count=3), prefix.cumulative(Op.ADD, x, 1)

    before, after, _ = optimized(forward, (2, N, 5))

    assert sorted(region.kind.value for region in after.regions) == ["map", "scan", "sort"]
    assert_equivalent(before, after)


def test_a_stream_loop_leaves_a_primitive_whole():
    model = named_model("(float[8, 50] x) => (y, p)", "k = Constant<value_ints=[3]>()\ny, p = TopK(x, k)")
    program = planned(model, {"match": "*", "stream": {"axis": 0, "chunks": 4}}, scheduled=False)
    x = np.random.default_rng(0).normal(size=(8, 50)).astype(np.float32)

    assert any("runs whole" in remark.message for remark in program.remarks)
    np.testing.assert_equal(run(program, [x]), [-np.sort(-x)[:, :3], np.argsort(-x)[:, :3]])


@pytest.mark.parametrize("dtype", [DType.E4M3, DType.I4])
def test_a_type_that_no_microkernel_reads_is_widened(dtype):
    def forward(x):
        return sorting.sort(x.to(dtype), 0)[1], prefix.cumulative(Op.MAX, x.to(dtype), 0).to(x.dtype)

    _, after, _ = optimized(forward, (4,))

    assert {region.rows.operand.buffer.dtype for region in after.regions if region.rows} == {dtype.value_type}
    np.testing.assert_equal(run(after, [np.float32([2, -1, 3, -2])]), [[3, 1, 0, 2], [2, 2, 3, 3]])


def test_the_running_totals_of_sizes_are_sizes():
    graph = Graph()

    assert graph.sizes(prefix.cumulative(Op.ADD, views.vector_of(graph, [N, 2, N]), 0)) == [
        N,
        N + 2,
        2 * N + 2,
    ]


@pytest.mark.parametrize(
    "value",
    [
        "cumsum(gather(x[i + j], every(), dimension=0, step=1, limit=6), index(5 - k))",
        "neg(cumsum(gather(x[i * 6 + j], every(), dimension=0, step=1, limit=6), index(k)))",
        "gather(x[0], every(), dimension=0, step=1, limit=6)",
    ],
)
def test_a_nest_that_no_microkernel_means_is_invalid(value):
    ports = "x = input('x', f32[6])\ny = output('y', f32[6])"
    program = program_of(f"{ports}\nfor i, k, j in grid(1, 6, 1):\n    y[i * 6 + k + j] = {value}")

    with pytest.raises(CompileError, match="one whole primitive"):
        verify_phase(program, Phase.CANONICAL)
