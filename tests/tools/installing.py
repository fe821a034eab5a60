"""Installs doccc as a user would, in new environments outside the checkout, and compiles a model there.

    make test-install

It installs from a built wheel and from a git URL, with the dependencies from the package index and no torch.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from doccc.codegen.toolchain import find_nvcc
from tests.cli.support import X, save_model, weights_of

ROOT = Path(__file__).parents[2]
PIP = ("-m", "pip", "--quiet", "--disable-pip-version-check")


def build_wheel(folder, *options):
    """From a copy, because setuptools would leave files in the checkout, and pack stale ones from there."""
    shutil.copytree(ROOT / "doccc", folder / "copy/doccc", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder / "copy")
    subprocess.run([sys.executable, *PIP, "wheel", "--no-deps", *options, "./copy"], cwd=folder, check=True)
    shutil.rmtree(folder / "copy")
    (wheel,) = folder.glob("*.whl")
    return wheel


def use(command, folder, **variables):
    """Compiles and runs a model with the installed `command`, and gives a function that runs it further."""
    variables = os.environ | {"PYTHONPATH": "", "DOCCC_CACHE_DIR": str(folder / "cache")} | variables

    def doccc(*words):
        return subprocess.run([command, *words], cwd=folder, env=variables, capture_output=True, text=True)

    save_model(folder / "m.onnx")
    np.save(folder / "x.npy", X)
    for words in ("compile m.onnx", "run m.so --input x=x.npy -o y.npz", "explain m.so --html m.html"):
        result = doccc(*words.split())
        assert result.returncode == 0, result.stderr
    with np.load(folder / "y.npz") as outputs:
        np.testing.assert_allclose(outputs["y"], np.maximum(X @ weights_of(1), 0), atol=1e-5)

    (folder / "net.py").write_text("import torch\n")
    result = doccc("compile", "net.py:build")
    assert (result.returncode, "pip install 'doccc[torch]'" in result.stderr) == (2, True), result.stderr
    return doccc


def check(requirement, folder):
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    install = [folder / "bin/python", *PIP, "install", requirement]
    subprocess.run(install, cwd=folder, env=os.environ | {"PYTHONPATH": ""}, check=True)
    nvcc = find_nvcc()
    doccc = use(folder / "bin/doccc", folder, **({"CUDA_HOME": str(nvcc.parents[2])} if nvcc else {}))
    if nvcc:
        result = doccc("compile", "m.onnx", "--target", "cuda")
        assert result.returncode == 0, result.stderr
    print(f"{requirement}: compiles and runs without torch{', and builds for CUDA' if nvcc else ''}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="doccc-install-") as name:
        check(build_wheel(Path(name)), Path(name, "from-wheel"))
        check(f"git+{ROOT.as_uri()}", Path(name, "from-git"))
