"""The wheel, and what a shell asks of the command. `make test-install` does whole installs."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.tools.installing import PIP, ROOT, build_wheel, use


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build_wheel(tmp_path_factory.mktemp("wheel"), "--no-build-isolation")


def test_the_wheel_holds_every_file_of_the_package(wheel):
    files = (path for path in (ROOT / "doccc").rglob("*") if path.is_file() and path.suffix != ".pyc")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == {str(path.relative_to(ROOT)) for path in files}


def test_the_installed_wheel_compiles_and_runs_a_model_without_torch(wheel, tmp_path):
    site = tmp_path / "site"
    options = ["--no-deps", "--no-index", "--no-compile", "--target", site]
    subprocess.run([sys.executable, *PIP, "install", *options, wheel], check=True)
    for name in ("torch", "onnxruntime"):
        (site / f"{name}.py").write_text(f"raise ModuleNotFoundError('No module named {name}')\n")
    doccc = use(site / "bin/doccc", tmp_path, PYTHONPATH=str(site))
    assert f'"{site}/doccc/cli/' in doccc("explain", "absent.so", "--debug").stderr


COMPLETIONS = [
    ("doccc comp", "compile"),
    ("doccc compile --prec", "--precision"),
    ("doccc compile --target cu", "cuda"),
]


@pytest.mark.parametrize("shell", ["zsh", "fish"])
@pytest.mark.parametrize(("line", "offers"), COMPLETIONS)
def test_other_shells_are_answered_when_they_ask_for_completions(shell, line, offers):
    question = {
        "_DOCCC_COMPLETE": f"complete_{shell}",
        "_TYPER_COMPLETE_ARGS": line,
        "_TYPER_COMPLETE_FISH_ACTION": "get-args",
    }
    program = Path(sys.executable).with_name("doccc")
    result = subprocess.run([program], env=os.environ | question, capture_output=True, text=True)
    assert (offers in result.stdout, result.stderr) == (True, "")


@pytest.mark.parametrize(("line", "offers"), COMPLETIONS)
def test_bash_completes_commands_options_and_choices(line, offers):
    session = f"""
        eval "$(bash -c 'doccc --show-completion; true')"
        COMP_WORDS=({line}); COMP_CWORD={len(line.split()) - 1}
        _doccc_completion doccc; echo "${{COMPREPLY[@]}}"
    """
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    result = subprocess.run(
        ["bash", "-c", session], env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert (result.stdout, result.stderr) == (f"{offers}\n", "")
