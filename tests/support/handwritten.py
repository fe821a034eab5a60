"""Building programs that are written as IR, for what no front end spells in just that way."""

import re
from contextlib import contextmanager
from unittest import mock

import numpy as np
import onnx

import doccc
from doccc.ir.addressing import evaluate
from doccc.ir.expr import Space
from doccc.ir.types import DType
from tests.support.programs import program_of


@contextmanager
def as_model(program):
    """A stand-in for a model, which imports as `program`."""
    with mock.patch("doccc.compiler.import_model", return_value=program):
        yield onnx.ModelProto()


def compiled(program, **options):
    with as_model(program) as model:
        return doccc.compile(model, **options)


def any_values(random, shape, dtype):
    """Integers from their type's whole range, a quarter of them at its ends; floats around one."""
    if dtype is DType.BOOL:
        return random.random(shape) < 0.5
    if dtype.is_float:
        return dtype.round(random.uniform(0.5, 1.5, shape))
    if dtype.bits == 4:
        return random.integers(dtype.lowest, dtype.highest, shape, endpoint=True).astype(dtype.numpy)
    values = random.integers(dtype.lowest, dtype.highest, shape, dtype.numpy, endpoint=True)
    ends = random.choice(np.array([dtype.lowest, dtype.highest], dtype.numpy), shape)
    return np.where(random.random(shape) < 0.25, ends, values)


def joined(texts):
    """One program of many, by their names. A buffer belongs to the text that declares it."""
    declarations, loops = [], []
    for number, (name, text) in enumerate(texts.items()):
        lines = [line.strip() for line in text.strip().splitlines()]
        own = "|".join(m[1] for line in lines if (m := re.match(r"(\w+) = ", line)))
        for line in lines:
            line = re.sub(rf"\b({own})\b", rf"\1_{number}", line)
            line = re.sub(r'output\("(\w+)_\d+"', rf'output("{name}: \1"', line)
            if re.match(r"\w+ = |dim\(", line):
                declarations.append(line)
            else:
                loops.append(line if line.startswith("for ") else f"    {line}")
    program = program_of("\n".join(declarations + loops))
    random = np.random.default_rng(0)
    for buffer in (b for region in program.regions for b in region.buffers if b.space is Space.CONSTANT):
        program.constants[buffer.name] = any_values(random, buffer.shape, buffer.dtype)
    return program


def any_inputs(program, size=lambda dim: dim.high):
    sizes = {dim: size(dim) for dim in program.signature.dims}
    random = np.random.default_rng(1)
    ports = program.signature.inputs
    return [any_values(random, [evaluate(n, sizes) for n in port.shape], port.dtype) for port in ports]


def wrong_outputs(program, actual, expected):
    """The names of the outputs that are not exactly as expected."""
    results = zip(program.signature.outputs, actual, expected, strict=True)
    return [port.name for port, a, b in results if not np.array_equal(a, b, equal_nan=port.dtype.is_float)]
