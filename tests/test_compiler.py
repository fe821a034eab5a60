"""The pipeline as a whole: its cache, and its dumps."""

from dataclasses import replace
from functools import partial

import numpy as np
import onnx
import pytest

import doccc
import doccc.compiler
from doccc.ir.parser import parse
from doccc.ir.program import Region
from doccc.ir.transform import map_accesses, map_nests
from doccc.schedule.scheduler import schedule

X = np.arange(3, dtype=np.float32)


def save(path, scale):
    text = f"""<ir_version: 10, opset_import: ["": 20]> model (float[n] x) => (float[n] y)
        <float s = {{{scale}}}> {{ y = Mul(x, s) }}"""
    onnx.save(onnx.parser.parse_model(text), path)
    return path


@pytest.fixture
def imports(monkeypatch):
    """The models that were really compiled."""
    seen, original = [], doccc.compiler.import_model

    def counted(model, *rest):
        seen.append(model)
        return original(model, *rest)

    monkeypatch.setattr(doccc.compiler, "import_model", counted)
    return seen


def test_a_library_comes_from_the_cache_until_anything_changes(tmp_path, imports, monkeypatch):
    monkeypatch.setenv("DOCCC_CACHE_DIR", str(tmp_path / "cache"))

    def build(scale, **options):
        path = save(tmp_path / "m.onnx", scale)
        return doccc.compile(path, output=tmp_path / "m.so", **{"dims": {"n": 3}, **options})

    first = build(2).path.read_bytes()
    assert build(2).path.read_bytes() == first
    assert len(imports) == 1

    np.testing.assert_array_equal(build(5)(X), 5 * X)
    assert build(2, dims={"n": (1, 4)}).dims == {"n": (1, 4)}
    build(2, precision="bf16")
    monkeypatch.setenv("CPATH", str(tmp_path))
    build(2)
    assert len(imports) == 5


def test_a_dump_holds_every_stage_as_text_that_reads_back(tmp_path):
    doccc.compile(save(tmp_path / "m.onnx", 2), dims={"n": 3}, dump=tmp_path / "dump")

    files = sorted((tmp_path / "dump").glob("*.ir"))
    stages = """import simplify normalize integers algebra updates multiply fuse storage unread precision
        layout canonical schedule pack"""
    assert [file.stem.split("-")[1] for file in files] == stages.split()
    assert all(parse(file.read_text()).regions for file in files)
    assert list((tmp_path / "dump").glob("*.cc"))


def test_a_schedule_that_leaves_its_buffers_is_never_built(tmp_path, monkeypatch):
    def beyond_the_end(*arguments):
        plan = schedule(*arguments)
        shifted = partial(map_accesses, rule=lambda buffer, at: (buffer, (*at[:-1], at[-1] + 1)))
        regions = (Region(map_nests(region.body, shifted)) for region in plan.program.regions)
        return replace(plan, program=plan.program.with_regions(regions))

    monkeypatch.setattr(doccc.compiler, "schedule", beyond_the_end)
    with pytest.raises(doccc.CompileError, match=r"invalid IR: .* goes outside"):
        doccc.compile(save(tmp_path / "m.onnx", 2), dims={"n": 3})
