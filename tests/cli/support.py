"""A small model as a file, and `doccc` as a process of its own."""

import os
import subprocess
import sys

import numpy as np
import onnx

import doccc
from tests.frontend.support import parse

X = np.linspace(-1, 1, 16, dtype=np.float32).reshape(2, 8)


def weights_of(scale, columns=8):
    return np.linspace(0, scale, 8 * columns, dtype=np.float32).reshape(8, columns)


def save_model(path, scale=1, columns=8, **saving):
    model = parse(f"(float[2, 8] x) => (float[2, {columns}] y) {{ m = MatMul(x, w)  y = Relu(m) }}")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights_of(scale, columns), "w"))
    onnx.save(model, path, **saving)
    return path


def assert_right(library, scale=1, columns=8):
    with doccc.load(library) as model:
        np.testing.assert_allclose(model(X), np.maximum(X @ weights_of(scale, columns), 0), atol=1e-5)


def start(*words, cwd, prefix=(), **variables):
    """In a process group of its own, as a shell would start it."""
    return subprocess.Popen(
        [*prefix, sys.executable, "-m", "doccc", *map(str, words)],
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def finish(process):
    """Its exit status, and what it printed on standard error."""
    _, errors = process.communicate()
    return process.returncode, errors


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
