"""Runs a function through the front end and the interpreter, beside NumPy itself."""

import copy

import numpy as np

from doccc.dispatch.marshalling import view_of
from doccc.dispatch.matching import Matcher
from doccc.frontend.numpy.importer import trace
from doccc.frontend.numpy.inputs import ArrayPort
from doccc.frontend.numpy.results import Argument, Choice, Output
from doccc.frontend.numpy.surroundings import rebuilt
from doccc.ir.interpreter import run
from doccc.ir.verifier import verify
from doccc.options import ImportOptions


def uniform(*shape, dtype=np.float64, seed=0):
    generator = np.random.default_rng([seed, *shape])
    values = generator.random(shape)
    return (values + 1j * generator.random(shape) if np.dtype(dtype).kind == "c" else values).astype(dtype)


def integers(most, *shape, dtype=np.int64, seed=0):
    return np.random.default_rng([seed, *shape]).integers(0, most, shape).astype(dtype)


def traced(function, *arguments, bounds=None, **keywords):
    return trace(function, arguments, keywords, ImportOptions(bounds=bounds or {}))


def interpreted(function, *arguments, passes=lambda program: program, **keywords):
    found = traced(function, *arguments, **keywords)
    keywords.pop("bounds", None)
    leaves = Matcher(found, arguments, keywords).leaves
    verify(found.program)
    inputs = []
    for port, binding in zip(found.program.signature.inputs, found.inputs.bindings, strict=True):
        is_array = isinstance(binding, ArrayPort)
        array = leaves[binding.leaves[0]] if is_array else np.array(leaves[binding.leaf])
        strides = np.empty(port.shape, port.dtype.numpy).strides
        inputs.append(
            view_of(array, binding.offset if is_array else 0, port.dtype.numpy, port.shape, strides)
        )
    dims = {dim.name: abs(int(leaves[leaf])) for leaf, dim in found.inputs.dims.items()}
    return _assembled(found.result, leaves, run(passes(found.program), inputs, dims))


def _assembled(result, leaves, outputs):
    if isinstance(result, tuple | list | dict):
        parts = result.values() if isinstance(result, dict) else result
        return rebuilt(result, [_assembled(part, leaves, outputs) for part in parts])
    match result:
        case Output(position, dtype, is_number, is_python):
            array = np.array(outputs[position])
            array = array.view(dtype)[..., 0] if dtype.kind == "c" else array
            return array.item() if is_python else array[()] if is_number else array
        case Argument(leaf, view):
            return view_of(leaves[leaf], *view) if view else leaves[leaf]
        case Choice(which, options):
            return _assembled(options[outputs[which.position].item()], leaves, outputs)
    return result


def assert_same(got, expected, where="the result"):
    """In structure, type, shape and value."""
    if isinstance(expected, tuple | list | dict):
        assert type(got) is type(expected), where
        assert len(got) == len(expected), where
        for place in expected if isinstance(expected, dict) else range(len(expected)):
            assert_same(got[place], expected[place], f"{where}[{place!r}]")
    elif isinstance(expected, np.ndarray | np.generic | int | float | complex):
        got, expected = np.asarray(got), np.asarray(expected)
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape), where
        if expected.dtype.kind in "fc":
            tolerance = min(200 * np.finfo(expected.dtype).eps, 2e-3)
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance * scale, err_msg=where)
        else:
            np.testing.assert_array_equal(got, expected, err_msg=where)
    else:
        assert got is expected or got == expected, where


def assert_like_numpy(function, *arguments, through=interpreted, **keywords):
    """The result and every argument."""
    ours, theirs = copy.deepcopy(arguments), copy.deepcopy(arguments)
    with np.errstate(all="ignore"):
        expected = function(*theirs, **keywords)
    assert_same(through(function, *ours, **keywords), expected)
    assert_same(ours, theirs, "the arguments")
