"""NVIDIA's memory and race checkers, on every recipe."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

import doccc
from tests.support.cases import ATTENTION, CONTRACTIONS, OTHERS, STAGED, combined, errors_over


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("arch", "precision"), [("sm_90a", "fp16"), ("sm_90a", "tf32"), ("sm_90a", "fp32"), ("sm_80", "fp16")]
)
def test_kernels_are_clean_under_compute_sanitizer(tmp_path, arch, precision):
    sanitizer = shutil.which("compute-sanitizer") or pytest.skip("compute-sanitizer was not found")
    model, inputs, answers = combined(CONTRACTIONS | ATTENTION | OTHERS | STAGED)
    library = doccc.compile(model, target="cuda", arch=arch, precision=precision, output=tmp_path / "m.so")
    command = [sys.executable, "-m", "doccc", "run", library.path, "-o", tmp_path / "outputs.npz"]
    for tensor, array in zip(library.inputs, inputs, strict=True):
        np.save(tmp_path / f"{tensor.name}.npy", array)
        command += ["--input", f"{tensor.name}={tmp_path / tensor.name}.npy"]

    for tool, clean in [("memcheck", "0 errors"), ("racecheck", "0 hazards")]:
        result = subprocess.run([sanitizer, "--tool", tool, *command], capture_output=True, text=True)
        assert f"SUMMARY: {clean}" in result.stdout, result.stdout[:3000] + result.stderr[:1000]
        outputs = np.load(tmp_path / "outputs.npz")
        assert not errors_over(2e-3, [outputs[tensor.name] for tensor in library.outputs], answers)
