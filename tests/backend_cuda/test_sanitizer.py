"""NVIDIA's memory and race checkers, on every recipe."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

import doccc
from doccc.ir.interpreter import run
from tests.support.byte_layers import FED_BY_TMA
from tests.support.cases import ATTENTION, CONTRACTIONS, OTHERS, STAGED, attention, combined, errors_over
from tests.support.handwritten import any_inputs, compiled, joined, wrong_outputs
from tests.support.stationary import steered
from tests.weights.layers import HALVES, assert_right, signed_inputs

pytestmark = pytest.mark.gpu

SHARED_KEYS = {"in one block": attention(3, 1, 200, 32), "split among blocks": attention(2, 4, 5000, 64)}


@pytest.fixture
def sanitized(tmp_path):
    """Yields a library's outputs under each checker, once that has found no fault."""
    sanitizer = shutil.which("compute-sanitizer") or pytest.skip("compute-sanitizer was not found")

    def outputs_of(library, inputs):
        command = [sys.executable, "-m", "doccc", "run", library.path, "-o", tmp_path / "outputs.npz"]
        for tensor, array in zip(library.inputs, inputs, strict=True):
            np.save(tmp_path / f"{tensor.name}.npy", array)
            command += ["--input", f"{tensor.name}={tmp_path / tensor.name}.npy"]
        for tool, clean in [("memcheck", "0 errors"), ("racecheck", "0 hazards")]:
            result = subprocess.run([sanitizer, "--tool", tool, *command], capture_output=True, text=True)
            assert f"SUMMARY: {clean}" in result.stdout, result.stdout[:3000] + result.stderr[:1000]
            outputs = np.load(tmp_path / "outputs.npz")
            yield [outputs[tensor.name] for tensor in library.outputs]

    return outputs_of


@pytest.mark.parametrize(
    ("arch", "precision"), [("sm_90a", "fp16"), ("sm_90a", "tf32"), ("sm_90a", "fp32"), ("sm_80", "fp16")]
)
def test_kernels_are_clean_under_compute_sanitizer(sanitized, tmp_path, arch, precision):
    model, inputs, answers = combined(CONTRACTIONS | ATTENTION | SHARED_KEYS | OTHERS | STAGED)
    library = doccc.compile(model, target="cuda", arch=arch, precision=precision, output=tmp_path / "m.so")

    for outputs in sanitized(library, inputs):
        assert not errors_over(2e-3, outputs, answers)


def test_the_kernels_of_packed_weights_are_clean(sanitized, tmp_path):
    program = joined(HALVES)
    library = compiled(program, target="cuda", arch="sm_90a", precision="fp16", output=tmp_path / "m.so")
    inputs = signed_inputs(program)

    for outputs in sanitized(library, inputs):
        assert_right(program, outputs, inputs, 1e-3)


def test_the_kernels_with_stationary_weights_are_clean(sanitized, tmp_path):
    library, inputs, answers = steered(3, output=tmp_path / "m.so")

    for outputs in sanitized(library, inputs):
        assert not errors_over(2e-3, outputs, answers)


def test_the_kernels_of_bytes_are_clean(sanitized, tmp_path):
    program = joined(FED_BY_TMA)
    library = compiled(program, target="cuda", arch="sm_90a", output=tmp_path / "m.so")
    inputs = any_inputs(program)

    for outputs in sanitized(library, inputs):
        assert not wrong_outputs(program, outputs, run(program, inputs))
