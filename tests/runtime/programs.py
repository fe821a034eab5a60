"""Builds and runs the C programs that lie beside this file."""

import subprocess
from pathlib import Path

from tests.support.layers import LARGEST_BATCH, layer_inputs, layer_outputs

STRICT = ("-std=c99", "-Wall", "-Wextra", "-Werror")


def build_program(name, folder, *arguments):
    source, program = Path(__file__).with_name(f"{name}.c"), folder / name
    paths = (f"-I{folder}", f"-Wl,-rpath,{folder}")
    subprocess.run(["gcc", *STRICT, *paths, source, *arguments, "-pthread", "-o", program], check=True)
    return program


def assert_server_works(folder, *flags, environment=()):
    """`folder` holds first.so and second.so."""
    program = build_program("server", folder, "-pedantic", *flags, folder / "first.so", folder / "second.so")
    inputs = layer_inputs(LARGEST_BATCH)
    data = b"".join(array.tobytes() for array in (*inputs, *layer_outputs(*inputs)))
    result = subprocess.run(program, input=data, capture_output=True, env=dict(environment))
    assert (result.returncode, result.stdout.decode(), result.stderr.decode()) == (0, "", "")
