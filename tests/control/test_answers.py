"""Control flow gives its framework's answers in the IR and on both targets."""

import pytest

import doccc
from doccc.ir.interpreter import run
from doccc.ir.parser import parse
from doccc.ir.printer import program_text
from tests.control.cases import NAMES, case
from tests.frontend.support import assert_same, imported


@pytest.mark.parametrize("name", NAMES)
def test_the_interpreter_agrees_and_the_text_reads_back(name):
    chosen = case(name)
    program = imported(chosen.model, dims=chosen.dims)
    assert parse(program_text(program)) == program
    for inputs, expected in chosen.runs:
        assert_same(run(program, inputs), expected)


def assert_library_agrees(name, **options):
    chosen = case(name)
    with doccc.compile(chosen.model, dims=chosen.dims, precision="fp32", **options) as model:
        for inputs, expected in [*chosen.runs, chosen.runs[0]]:
            assert_same(model(*inputs), expected)


@pytest.mark.parametrize("name", NAMES)
def test_the_cpu_agrees(name, tmp_path):
    assert_library_agrees(name, dump=tmp_path)  # a dump verifies every stage


@pytest.mark.parametrize("name", NAMES)
def test_cuda_agrees(name, cuda_device):
    assert_library_agrees(name, target="cuda")
