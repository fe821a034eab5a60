"""`doccc profile` on real libraries. No test depends on how long anything takes."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from doccc.profile import probes
from doccc.profile.measure import region_profile
from doccc.profile.peaks import Peaks
from doccc.report.appendix import RegionListing
from tests.backend_cuda.host import cuda_device
from tests.report.support import HOSTILE, Page, build, layer_work
from tests.support.commands import cli


def examples(page, language):
    text = (Path(__file__).parents[2] / "docs" / page).read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    for module in ("measure", "energy", "probes"):
        monkeypatch.setattr(f"doccc.profile.{module}._SECONDS", 0.01)
    monkeypatch.setattr(probes, "_STREAMED_ELEMENTS", 1 << 12)
    monkeypatch.setattr(probes, "_PRODUCTS", dict.fromkeys(("cpu", "cuda"), (16, 32, 48)))


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return build(tmp_path_factory.mktemp("profile")).path


def test_the_table_the_trace_and_the_page_tell_of_every_region(library, tmp_path):
    trace, html = tmp_path / "trace.json", tmp_path / "page.html"
    result = cli("profile", library, "--dim", "n=10", "-o", trace, "--html", html)
    assert (result.status, result.err) == (0, "")
    titles, *rows = (line.split() for line in result.out.splitlines()[:3])
    assert sum(float(row[4].rstrip("%")) for row in rows) == pytest.approx(100, abs=0.11)
    assert ("peak" in titles, "FLOP/s in f32" in result.out, "\x1b" in result.out) == (True, True, False)

    events = json.loads(trace.read_text())["traceEvents"]
    first, second, *_ = (event["args"] for event in events if event.get("cat") == "kernel")
    assert ((first["flops"], first["bytes"]), second["nodes"]) == (layer_work(10), [HOSTILE])

    assert cli("trace", "split", trace, "-o", tmp_path / "parts").status == 0
    iterations = json.loads((tmp_path / "parts/summary.json").read_text())["iterations"]
    count = Counter(event["name"] for event in events)["iteration"]
    assert [iteration["kernels"] for iteration in iterations] == [2] * count

    page = Page(html)
    assert (len(page.all("rect")), len(page.all("circle")), page.all("script")) == (2, 2, [])
    assert all(
        0 < float(circle[key].rstrip("%")) < 100 for circle in page.all("circle") for key in ("cx", "cy")
    )


def test_the_manuals_examples_run(library, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(library, "model.so")
    (recording,) = examples("profiling.md", "python")
    exec(recording, {"torch": torch, "module": torch.nn.Linear(8, 4), "example": torch.ones(3, 8)})
    for block in examples("profiling.md", "sh"):
        for line in block.splitlines():
            result = cli(*shlex.split(line, comments=True)[1:])
            assert (line, result.status, result.err) == (line, 0, "")
    iterations = json.loads(Path("steps/summary.json").read_text())["iterations"]
    assert [each["batch"] for each in iterations] == [3] * 5
    assert "B/A" in result.out


def test_a_region_is_judged_by_the_limit_that_binds_it():
    record, peaks = {"id": 0, "kind": "map", "nodes": []}, Peaks({"f32": 100, "f16": 1000}, 10)

    def judged(arithmetic):
        region = region_profile(
            record, RegionListing("", [], arithmetic, ["*", "n", 100], 20, []), {"n": 4}, 8, peaks
        )
        return region.bound, region.of_peak

    assert (judged("f32"), judged("f16")) == (("arithmetic", 4 / 8), ("memory", 2 / 8))


def test_a_probe_counts_its_own_work(monkeypatch):
    monkeypatch.setattr(
        probes, "time_library", lambda *_: SimpleNamespace(latencies=[3, 2], calls_per_second=0.25)
    )
    assert probes.bytes_per_second("cpu") == 2 * 4 * 4096 / 2
    assert probes.flops_per_second("cpu", "i8") == 2 * 16 * probes.usable_cores() * 32 * 48 / 2


def test_without_the_compiler_the_peaks_are_unknown_and_the_rest_works(library, tmp_path):
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['onnx', 'torch', 'doccc.ir', 'doccc.compiler']));"
        "import doccc.cli, doccc.profile.measure as m; m._SECONDS = 0.01; doccc.cli.main()"
    )
    command = [sys.executable, "-c", script, "profile", library, "--html", tmp_path / "page.html"]
    printed = subprocess.check_output(command, text=True)
    assert ("share" in printed, "of peak" in printed, "peaks    unknown" in printed) == (True, False, True)
    assert (
        len(Page(tmp_path / "page.html").all("rect")),
        "Roofline" in Page(tmp_path / "page.html").text,
    ) == (2, False)


def test_without_a_cxx_compiler_the_reason_is_given(library, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    result = cli("profile", library)
    assert (result.status, "no-such-compiler" in result.out, "of peak" in result.out) == (0, True, False)


def test_the_trace_and_the_page_need_a_file_each(library, tmp_path):
    result = cli("profile", library, "-o", tmp_path / "out", "--html", tmp_path / "out")
    assert (result.status, result.out, "twice" in result.err) == (2, "", True)


@pytest.mark.nvcc
def test_a_cuda_library_is_profiled(tmp_path, monkeypatch):
    monkeypatch.setattr("doccc.profile.measure._REPEATS", {"cuda": 1})
    with cuda_device():
        library = build(tmp_path, "--target", "cuda", "--precision", "tf32")
        result = cli("profile", library.path, "-o", tmp_path / "trace.json")
    assert (result.status, "on cuda, n=1" in result.out, "FLOP/s in tf32" in result.out) == (0, True, True)
    assert cli("trace", "summary", tmp_path / "trace.json").status == 0
