import pytest

from doccc.frontend import import_model
from doccc.ir.interpreter import run
from doccc.ir.parser import parse
from doccc.ir.printer import program_text
from doccc.ir.types import DType
from doccc.ir.verifier import verify
from doccc.options import ImportOptions
from doccc.passes.pipeline import normalize, optimize
from tests.passes.models import Limits
from tests.support.random_graphs import assert_matches, random_graph


@pytest.mark.parametrize("seed", range(100))
def test_every_stage_agrees_with_onnx_runtime(seed):
    graph = random_graph(seed)

    def check(stage, program):
        verify(program)
        assert_matches(graph, run(program, graph.inputs))
        if stage in ("normalize", "algebra"):
            assert normalize(program) == program
        return program

    limits = Limits(widest_row=[1024, 1024, 4][seed % 3], has_attention=seed % 4 > 0)
    program = optimize(import_model(graph.model, None, ImportOptions()), limits, DType.F32, check)
    assert parse(program_text(program)) == program
