"""Remarks, the report and its page, from a real library."""

import json
import zlib
from dataclasses import replace

import pytest

import doccc
from doccc.report.appendix import read_appendix
from doccc.report.remarks import KINDS, PASSES
from doccc.runtime.metadata import read_metadata
from tests.report.support import HOSTILE, LARGEST_BATCH, Page, build, layer_work
from tests.support.commands import cli


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return build(tmp_path_factory.mktemp("report"), "--remarks")


@pytest.fixture(scope="module")
def report(built):
    return json.loads(cli("explain", built.path, "--json").out)


def test_a_remark_starts_with_its_line_or_else_its_node(built, report):
    lines = built.err.splitlines()
    fused = (
        "model.py:48: remark: fused 2 nodes into one contraction: 'product', 'bias' [passed, fuse, region 0]"
    )
    assert fused in lines
    assert len(lines) == len(report["remarks"])
    assert {line.partition(": remark: ")[0] for line in lines} == {"model.py:48", repr(HOSTILE)[1:-1]}


def test_every_region_says_where_its_schedule_came_from(report):
    told = [remark for remark in report["remarks"] if remark["pass"] == "schedule"]
    variants = [variant for region in report["regions"] for variant in region["variants"]]
    for variant, remark in zip(variants, told, strict=True):
        assert f"default schedule is {variant['recipe']}(" in remark["message"]
    assert all(remark["kind"] in KINDS and remark["pass"] in PASSES for remark in report["remarks"])


def test_remarks_print_from_the_cache_too(built, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("doccc.compiler._build", None)
    source, dims = built.path.with_suffix(".onnx"), {"n": (1, LARGEST_BATCH)}
    doccc.compile(source, output=tmp_path / "m.so", dims=dims, remarks=True)
    assert capsys.readouterr().err == built.err == cli("explain", built.path, "--remarks").out


def test_remarks_are_filtered_by_kind_and_by_pass(built):
    lines = built.err.splitlines()
    words = "--remark-kind passed --remark-pass matrix --remark-pass schedule"
    kept = cli("explain", built.path, *words.split()).out.splitlines()
    assert kept == [line for line in lines if "[passed, matrix" in line] != []
    assert cli("explain", built.path, "--remark-kind", "missed").out == ""
    refused = cli("compile", "absent.onnx", "--remark-pass", "fusion")
    assert (refused.status, "fuse" in refused.err) == (2, True)


def test_work_is_counted_at_the_largest_dimensions(report):
    assert [(r["flops"], r["bytes"]) for r in report["regions"]] == [layer_work(LARGEST_BATCH), (100, 800)]


def test_builds_in_other_folders_are_equal_and_name_neither(built, tmp_path):
    again = build(tmp_path).path  # the stack traces differ, so this is no hit in the cache
    assert again.read_bytes() == built.path.read_bytes()
    everything = again.read_bytes() + zlib.decompress(read_metadata(again).appendix)
    assert tmp_path.name.encode() not in everything
    assert doccc.__path__[0].encode() not in everything


def test_the_page_holds_the_listings_and_keeps_names_text(built, tmp_path):
    assert cli("explain", built.path, "--html", tmp_path / "m.html").status == 0
    page = Page(tmp_path / "m.html")
    for expected in (repr(HOSTILE)[1:-1], "model.py:48", "over=[r0]", "in parallel(", "doccc::multiply<"):
        assert expected in page.text
    assert not page.all("script")
    anchors = {f"#{section['id']}" for section in page.all("section")}
    assert {a[key] for _, a in page.elements for key in ("href", "src") if key in a} == anchors


@pytest.mark.parametrize("name", ["m.so", ".", "absent/m.html"])
def test_a_page_that_cannot_be_written_harms_nothing(built, name):
    before = built.path.read_bytes()
    result = cli("explain", built.path, "--html", built.path.parent / name)
    assert (result.status, "cannot write" in result.err, built.path.read_bytes()) == (2, True, before)


@pytest.mark.parametrize(
    ("appendix", "message"),
    [(b"", "compile it again"), (b"junk", "damaged"), (zlib.compress(b'{"version": 2}'), "upgrade doccc")],
    ids=["absent", "damaged", "later"],
)
def test_an_unreadable_appendix_is_named(built, appendix, message):
    with pytest.raises(doccc.InputError, match=message):
        read_appendix(replace(read_metadata(built.path), appendix=appendix))
