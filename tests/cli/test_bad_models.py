"""Whatever is wrong with a model, `doccc compile` exits with 2 and one line, and writes nothing."""

import pickle
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from tests.frontend.support import parse

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


class Tripwire:
    """Unpickling it makes the file `unpickled`."""

    def __reduce__(self):
        return Path.touch, (Path("unpickled").absolute(),)


def onnx_file(body):
    return parse(f"(float[4] x) => (float[4] y) {{ {body} }}").SerializeToString()


def with_data_at(location):
    model = parse("(float[400] x) => (float[400] y) { y = Add(x, w) }")
    weights = model.graph.initializer.add(name="w", dims=[400], data_type=onnx.TensorProto.FLOAT)
    weights.data_location = onnx.TensorProto.EXTERNAL
    weights.external_data.add(key="location", value=location)
    return model.SerializeToString()


def refusal(cli, *words):
    before = set(Path().rglob("*"))
    result = cli("compile", *words)
    assert (result.status, result.out, set(Path().rglob("*"))) == (2, "", before)
    (line,) = result.err.splitlines()
    assert line.startswith("error: ")
    return line


@pytest.mark.parametrize("options", [(), ("--no-cache",)], ids=["cached", "uncached"])
@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.onnx", b"", "m.onnx is empty"),
        ("m.pt2", b"", "m.pt2 is empty"),
        ("m.onnx", onnx_file("y = Relu(x)")[:30], "is cut off"),
        ("m.onnx", onnx_file("a = Add(x, y)  y = Relu(a)"), "the graph has a cycle"),
        ("m.onnx", onnx_file("a = Cast<to=7>(x)  y = Add(x, a)"), "mixes tensor(float) and tensor(int64)"),
        ("m.onnx", POINTER, "git lfs pull"),
        ("m.pt2", POINTER, "git lfs pull"),
        ("m.onnx", with_data_at("absent.data"), "absent.data, which is missing"),
        ("m.onnx", with_data_at("pointer.data"), "pointer.data is a Git LFS pointer"),
        ("m.onnx", with_data_at("../outside.data"), "outside the model's folder"),
        ("m.onnx", with_data_at("loop.data"), "loop.data"),
        ("m.onnx", with_data_at("n" * 5000), "nnnn"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused(cli, name, content, message, options):
    Path("model").mkdir()
    Path("model", name).write_bytes(content)
    Path("model/pointer.data").write_bytes(POINTER)
    Path("model/loop.data").symlink_to("loop.data")
    np.zeros(400, np.float32).tofile("outside.data")
    assert message in refusal(cli, f"model/{name}", *options)


@pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])
@pytest.mark.parametrize("name", ["m.pt", "m.pth", "m.bin", "m.pkl", "m.onnx", "m.pt2"])
def test_a_state_dict_is_named_under_any_suffix_and_never_unpickled(cli, name, is_zip):
    state = {**torch.nn.Linear(2, 2).state_dict(), "extra": Tripwire()}
    torch.save(state, name, _use_new_zipfile_serialization=is_zip)
    assert "state dict" in refusal(cli, name)


def test_the_tripwire_works(cli):
    pickle.loads(pickle.dumps(Tripwire()))
    assert Path("unpickled").exists()


def test_a_damaged_export_is_refused(cli):
    torch.export.save(torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),)), "whole.pt2")
    Path("cut.pt2").write_bytes(Path("whole.pt2").read_bytes()[:-100])
    assert "cut off" in refusal(cli, "cut.pt2")
    with zipfile.ZipFile("whole.pt2") as whole, zipfile.ZipFile("hollow.pt2", "w") as hollow:
        for name in (name for name in whole.namelist() if "/weights/" not in name):
            hollow.writestr(name, whole.read(name))
    assert "cannot load hollow.pt2" in refusal(cli, "hollow.pt2")


def test_a_folder_is_no_model(cli):
    Path("m.onnx").mkdir()
    assert "Is a directory" in refusal(cli, "m.onnx")
