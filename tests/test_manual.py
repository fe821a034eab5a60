"""Runs the examples of the command line and of docs/extending.md, and follows the manual's links."""

import re
import shlex
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
import torch

from doccc.frontend.onnx import importer as onnx_importer
from doccc.frontend.torch import importer as torch_importer
from tests.frontend.support import parse

ROOT = Path(__file__).parents[1]
SECTIONS = re.split(r"^## ", (ROOT / "docs/extending.md").read_text(), flags=re.MULTILINE)[1:]

# These wait for clients, need a server or a download, or run for as long as they are told to.
NOT_RUN = {"serve", "chat.so", "--tuner", "--cluster", "--tune", "--install-completion"}


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def commands(page):
    text = "".join(blocks((ROOT / page).read_text(), "sh")).replace("\\\n", " ")
    for line in (line for line in text.splitlines() if line.startswith("doccc ")):
        words = shlex.split(line, comments=True)[1:]
        if not NOT_RUN & set(words):
            yield pytest.param(words, id=" ".join(words), marks=[pytest.mark.nvcc] * ("cuda" in words))


def make_file(name, has_open_batch):
    """What an example takes to be there."""
    name = name.rpartition("=")[2]
    if name.endswith(".onnx"):
        batch = "batch" if has_open_batch else 1
        onnx.save(parse(f"(float[{batch}, 4] image) => (float[{batch}, 4] y) {{ y = Relu(image) }}"), name)
    elif name.endswith(".pt2"):
        torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(1, 4),)), name)
    elif name.endswith(".npy"):
        np.save(name, np.ones((1, 4), np.float32))
    elif ".py:" in name:
        file, function = name.split(":")
        Path(file).write_text(f"import torch\ndef {function}(): return torch.nn.ReLU(), torch.ones(1, 4)")


@pytest.mark.parametrize("words", [*commands("README.md"), *commands("docs/cli.md")])
def test_a_command_of_the_manual_works(cli, monkeypatch, words):
    monkeypatch.setattr("doccc.cli.bench._SECONDS", 0.01)
    takes_library = len(words) > 1 and words[1].endswith(".so")
    for word in words:
        make_file(word, has_open_batch=takes_library or "--dim" in words)
    if takes_library:
        make_file("source.onnx", has_open_batch=True)
        assert cli("compile", "source.onnx", "-o", words[1], "--dim", "batch=1..32").status == 0
    result = cli(*words)
    assert (result.status, result.err, bool(result.out)) == (0, "", True)


@pytest.mark.parametrize("section", SECTIONS, ids=lambda section: section.partition("\n")[0])
def test_an_example_of_extending_works(section):
    code = "\n".join(blocks(section, "python"))
    assert "assert" in code
    with mock.patch.dict(onnx_importer.TRANSLATIONS), mock.patch.dict(torch_importer.TRANSLATIONS):
        exec(compile(code, "docs/extending.md", "exec", dont_inherit=True), {"__name__": __name__})


def test_the_walkthrough_shows_what_the_compiler_writes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/walkthrough.md").read_text()
    exec(*blocks(page, "python"), {})

    dumped = "".join(path.read_text() for path in Path("stages").iterdir())
    shown = [*blocks(page, "ir"), *blocks(page, "cpp")]
    assert shown
    assert [block for block in shown if block not in dumped] == []


def links(page):
    """The file and the heading that each leads to."""
    prose = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)
    found = re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose)
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in found]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_the_readme_to_every_page():
    pages = set(ROOT.glob("docs/*.md"))
    for page in (*pages, *ROOT.glob("*.md")):
        for file, anchor in links(page):
            assert file.exists(), (page.name, file)
            assert not anchor or anchor in anchors(file), (page.name, file.name, anchor)
    assert pages <= {file for file, _ in links(ROOT / "README.md")}
