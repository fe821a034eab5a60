"""A C program that links a compiled model, and runs with no Python."""

import subprocess
from pathlib import Path

import numpy as np

from tests.layers import WIDTH, check_layers, compile_layers, layer_inputs


def test_a_c_program_gets_the_right_answer(tmp_path):
    library = compile_layers(tmp_path / "layers.so", target="cpu")
    source, program = Path(__file__).with_name("layers_client.c"), tmp_path / "program"
    flags = [
        "-std=c99",
        "-Wall",
        "-Wextra",
        "-pedantic",
        "-Werror",
        f"-I{tmp_path}",
        f"-Wl,-rpath,{tmp_path}",
    ]
    subprocess.run(["gcc", *flags, source, library, "-o", program], check=True)

    x, at = layer_inputs(37)
    result = subprocess.run([program, "37"], input=x.tobytes() + at.tobytes(), capture_output=True, env={})
    assert (result.returncode, result.stderr) == (0, b"")
    y, picked = np.split(np.frombuffer(result.stdout, np.float32), [x.size])
    check_layers((y.reshape(-1, WIDTH), picked), x, at)
