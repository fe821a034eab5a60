"""Calls with NumPy and torch arrays, good and bad."""

import re
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import doccc
from tests.support.toy import REPORT, SOURCE, build_toy, check_toy, toy_inputs

X, INDEX = toy_inputs()


def misaligned(array):
    copy = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def read_only(array):
    copy = array.copy()
    copy.flags.writeable = False
    return copy


def fresh_outputs():
    return [np.empty((4, 3), np.float32), np.empty(8, np.float32), np.empty(7, np.int64)]


def test_a_model_describes_itself(model):
    assert [(t.name, t.shape, t.dtype) for t in model.inputs] == [
        ("x", ("batch", 3), np.float32),
        ("index", ("batch",), np.int64),
    ]
    assert [t.shape for t in model.outputs] == [("batch", 3), ("batch * 2",), (7,)]
    assert model.dims == {"batch": (0, 65536)}
    assert model.report == REPORT


def test_the_inputs_decide_the_dimensions(model):
    for batch in (3, 0, 1, 17, 3):
        inputs = toy_inputs(batch)
        seen = check_toy(model(*inputs), *inputs)
        assert (seen.x_bytes, seen.picked_bytes) == (batch * 12, batch * 8)


def test_dense_arrays_are_not_copied_and_outputs_are_of_their_kind(model):
    for x in (X, read_only(X)):
        assert check_toy(model(x, INDEX), X, INDEX).x_address == x.ctypes.data
    outputs = model(torch.from_numpy(X), INDEX)
    assert all(isinstance(output, torch.Tensor) for output in outputs)
    assert check_toy(outputs, X, INDEX).x_address == X.ctypes.data


@pytest.mark.parametrize(
    "x",
    [
        np.asfortranarray(X),
        X[::-1].copy()[::-1],
        np.repeat(X, 2, axis=1)[:, ::2],
        misaligned(X),
        torch.from_numpy(X.T.copy()).T,
        torch.from_numpy(misaligned(X)),
        torch.from_numpy(-X)._neg_view(),
        torch.from_numpy(X).to_sparse(),
        torch.nn.Parameter(torch.from_numpy(X)),
    ],
    ids=[
        "fortran",
        "reversed",
        "strided",
        "misaligned",
        "t-strided",
        "t-misaligned",
        "negated",
        "sparse",
        "grad",
    ],
)
def test_any_layout_gives_the_right_answer(model, x):
    check_toy(model(x, INDEX), X, INDEX)


def test_an_output_is_never_reused(model):
    first = model(X, INDEX)
    model(*toy_inputs(seed=1))
    check_toy(first, X, INDEX)


def test_out_is_filled_and_returned(model):
    out = fresh_outputs()
    assert all(a is b for a, b in zip(model(X, INDEX, out=out), out, strict=True))
    check_toy(out, X, INDEX)


def test_run_goes_by_name(model):
    outputs = model.run({"index": INDEX, "x": X})
    assert list(outputs) == ["scaled", "picked", "seen"]
    check_toy(outputs.values(), X, INDEX)
    with pytest.raises(doccc.InputError, match="input 'index' is missing"):
        model.run({"x": X})
    with pytest.raises(doccc.InputError, match="no input 'y'"):
        model.run({"x": X, "index": INDEX, "y": X})


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((X,), "has 2 inputs ('x', 'index'), but got 1"),
        ((X.tolist(), INDEX), "input 'x' must be a NumPy, torch or CuPy array, not list"),
        ((X.astype(np.float64), INDEX), "input 'x' has type float64, but must have float32"),
        ((X.astype(">f4"), INDEX), "input 'x' has type >f4"),
        ((X, torch.zeros(4, dtype=torch.int32)), "input 'index' has type torch.int32"),
        ((X[:, :2], INDEX), "input 'x' has shape (4, 2), but must have (batch, 3)"),
        ((X[0], INDEX), "input 'x' has shape (3)"),
        ((X, INDEX[:3]), "input 'index' has shape (3), but batch is 4 in input 'x'"),
        (
            toy_inputs(65537),
            "input 'x' has shape (65537, 3), but the library was built for batch in 0..65536",
        ),
        ((np.broadcast_to(X[0], (1 << 50, 3)), INDEX), "built for batch in 0..65536"),
        ((X, INDEX, X), "but got 3"),
        ((None, INDEX), "not NoneType"),
        ((torch.empty(4, 3, device="meta"), INDEX), "input 'x' is on meta, but the model is on the CPU"),
        ((X, INDEX + 3), "index is out of range"),
    ],
)
def test_a_bad_input_is_named_and_the_model_goes_on(model, inputs, message):
    with pytest.raises(doccc.InputError, match=re.escape(message)):
        model(*inputs)
    check_toy(model(X, INDEX), X, INDEX)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_tensor_with_no_plain_memory_is_named(model):
    x = torch.from_numpy(X)
    for layout in (torch.strided, torch.jagged):
        with pytest.raises(doccc.InputError, match="input 'x' is not a plain array"):
            model(torch.nested.nested_tensor(list(x), layout=layout), INDEX)
    with pytest.raises(doccc.InputError, match="input 'x' is not a plain array"):
        torch.vmap(lambda item: model(item, INDEX))(x[None])


@pytest.mark.parametrize("size", [0, 56])
def test_a_view_of_a_storage_that_has_shrunk_is_named(model, size):
    for view in (torch.zeros(5, 3)[1:], torch.zeros(3, 5).T[1:]):
        view.untyped_storage().resize_(size)
        with pytest.raises(doccc.InputError, match=r"input 'x' .* freed or shrunk"):
            model(view, INDEX)


@pytest.mark.parametrize(
    ("scaled", "message"),
    [
        (X, "output 'scaled' overlaps input 'x'"),
        (np.empty((3, 4), np.float32), "output 'scaled' has shape (3, 4), but must have (4, 3)"),
        (np.empty((4, 3), np.int32), "output 'scaled' has type int32"),
        (np.asfortranarray(X), "output 'scaled' must be contiguous"),
        (read_only(X), "writable"),
        (misaligned(X), "aligned"),
    ],
)
def test_a_bad_out_is_named(model, scaled, message):
    with pytest.raises(doccc.InputError, match=re.escape(message)):
        model(X, INDEX, out=(scaled, *fresh_outputs()[1:]))


def test_out_may_touch_an_input_but_share_no_byte_with_it(model):
    memory = np.tile(X.reshape(-1), 2)
    x, others = memory[:12].reshape(4, 3), fresh_outputs()[1:]
    with pytest.raises(doccc.InputError, match="output 'scaled' overlaps input 'x'"):
        model(x, INDEX, out=(memory[11:23].reshape(4, 3), *others))
    np.testing.assert_array_equal(x, X)
    check_toy(model(x, INDEX, out=(memory[12:].reshape(4, 3), *others)), X, INDEX)


def test_out_may_overlap_an_input_that_is_copied(model):
    memory = X[::-1].copy()
    check_toy(model(memory[::-1], INDEX, out=(memory, *fresh_outputs()[1:])), X, INDEX)


def test_a_call_releases_the_gil(tmp_path):
    """The engine writes an output, and then waits until this thread has answered through an input."""
    waiting = """*static_cast<volatile int64_t*>(call.outputs[2]) = -7;
        for (int i = 0; i < 20000 && *static_cast<const volatile int64_t*>(index) < 0; ++i) usleep(1000);"""
    source = "#include <unistd.h>\n" + SOURCE.replace("int fault = 0;", f"{waiting} int fault = 0;")
    index, out = np.full_like(INDEX, -1), [np.zeros_like(y) for y in fresh_outputs()]
    with doccc.load(build_toy(tmp_path / "toy.so", source=source)) as model, ThreadPoolExecutor(1) as pool:
        call = pool.submit(model, X, index, out=out)
        while out[2][0] != -7 and not call.done():
            time.sleep(0.001)
        index[1:] = INDEX[1:]
        index[0] = INDEX[0]
        check_toy(call.result(), X, INDEX)


def test_threads_may_call_at_once(model):
    def call_often(seed):
        inputs = toy_inputs(20_000, seed)
        return [check_toy(model(*inputs), *inputs).x_bytes for _ in range(20)]

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(call_often, range(6))) == [[240_000] * 20] * 6


def test_regions_are_timed_through_the_private_table(model):
    assert model._time_regions(X, INDEX, repeats=9) == [9, 4]
