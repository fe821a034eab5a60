"""`doccc.compile` around the compiler, whose place a toy takes."""

import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import doccc
from doccc.options import ImportOptions, Options
from tests.support.toy import WEIGHTS, build_toy, check_toy, toy_inputs

INPUTS = toy_inputs()


@pytest.fixture(autouse=True)
def requests(monkeypatch, tmp_path):
    received = []

    def compile_model(model, example_inputs, options, output, progress):
        received.append((model, example_inputs, options))
        build_toy(output, weights=WEIGHTS * len(received))

    monkeypatch.setitem(sys.modules, "doccc.compiler", SimpleNamespace(compile_model=compile_model))
    monkeypatch.chdir(tmp_path)
    return received


def test_the_keywords_become_options(requests):
    model = doccc.compile(
        Path("m.onnx"),
        target="cuda",
        output="new/m.so",
        precision="fp16",
        arch="sm_80",
        dims={"batch": (1, 32), "length": 7},
        shapes={"x": [1, 3]},
        input_names=["x"],
        name="net",
        dump="stages",
        cache=False,
        jobs=3,
    )
    importing = ImportOptions({"batch": (1, 32, 1), "length": (7, 7, 1)}, {"x": (1, 3)}, input_names=("x",))
    options = Options("cuda", "fp16", ("sm_80",), importing, "net", Path("stages"), cache=False, jobs=3)
    assert requests == [("m.onnx", None, options)]
    assert model.path == Path("new/m.so").absolute()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"target": "gpu"}, "cpu, cuda"),
        ({"precision": "int3"}, "precision"),
        ({"arch": 80}, "arch"),
        ({"dims": ["batch"]}, "dims"),
        ({"dims": {"batch": (4, 2)}}, "batch"),
        ({"dims": {"batch": 1.5}}, "batch"),
        ({"shapes": {"x": (1, -1)}}, "'x'"),
        ({"output_names": ["y", "y"]}, "twice"),
        ({"name": "a b"}, "identifier"),
        ({"jobs": 0}, "jobs"),
        ({"output": "."}, "folder"),
        ({"output": "m.onnx"}, "source file"),
    ],
)
def test_a_bad_keyword_is_refused_before_any_work(requests, keywords, message):
    with pytest.raises(doccc.InputError, match=message):
        doccc.compile("m.onnx", **keywords)
    assert requests == []


def test_with_no_output_the_library_goes_when_the_model_does():
    model = doccc.compile("m.onnx")
    path = model.path
    check_toy(model(*INPUTS), *INPUTS)
    assert list(Path().iterdir()) == []
    del model
    assert not path.parent.exists()


def test_a_pickle_outlives_a_model_that_had_no_output():
    """Nothing of it is left on the disk, just as after its process has ended."""
    with doccc.compile("m.onnx") as model:
        data = pickle.dumps(model)
    assert not model.path.parent.exists()
    with pickle.loads(data) as restored:
        check_toy(restored(*INPUTS), *INPUTS)
    assert not restored.path.parent.exists()


def test_a_model_is_not_changed_by_a_rebuild_before_its_first_call():
    first, second = doccc.compile("m.onnx", output="m.so"), doccc.compile("m.onnx", output="m.so")
    check_toy(first(*INPUTS), *INPUTS)
    check_toy(second(*INPUTS), *INPUTS, weights=WEIGHTS * 2)


def test_a_library_for_another_machine_compiles_and_fails_when_called(monkeypatch):
    monkeypatch.setattr("doccc.runtime.library.platform", SimpleNamespace(machine=lambda: "riscv64"))
    model = doccc.compile("m.onnx")
    assert model.inputs[0].name == "x"
    with pytest.raises(doccc.DeviceError, match="this machine is riscv64"):
        model(*INPUTS)
