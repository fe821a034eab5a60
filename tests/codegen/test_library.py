import re
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import doccc
from doccc.codegen.cache import Cache
from doccc.ir.index import Dim
from doccc.ir.signature import Port, Signature
from doccc.ir.types import DType
from tests.support.toy import SIGNATURE, SOURCE, WEIGHTS, build_toy, check_toy, toy_inputs

STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("libraries")
    build_toy(folder / "first.so")
    build_toy(folder / "second.so", weights=WEIGHTS * 10)
    return folder


def output_of(*command, cwd=None):
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("compiler", [("gcc", "-std=c99"), ("g++", "-std=c++11")])
def test_one_program_links_two_libraries_and_the_abi_keeps_its_promises(folder, tmp_path, compiler):
    client = Path(__file__).with_name("abi_client.c")
    libraries = [folder / "first.so", folder / "second.so", f"-Wl,-rpath,{folder}"]
    output_of(*compiler, *STRICT, f"-I{folder}", client, *libraries, "-o", tmp_path / "client")
    assert subprocess.run(tmp_path / "client", capture_output=True, text=True).stdout == "30 5 4\n300 50 4\n"


def test_a_library_exports_only_its_own_names_and_needs_only_libc(folder):
    exports = output_of("nm", "-D", "--defined-only", "--format=just-symbols", folder / "first.so").split()
    suffixes = [
        "cancel",
        "create",
        "destroy",
        "function",
        "function_output_shape",
        "last_error",
        "output_shape",
        "private",
        "run",
        "signature",
        "synchronize",
    ]
    state = [f"state_{verb}" for verb in ("create", "reset", "copy", "length", "read", "write", "destroy")]
    assert exports == sorted(f"first_{suffix}" for suffix in (*suffixes, *state))
    dynamic = output_of("readelf", "--dynamic", folder / "first.so")
    assert re.search(r"SONAME.*\[first\.so\]", dynamic)
    for needed in re.findall(r"NEEDED.*\[(.*)\]", dynamic):
        assert re.match(r"(libc|libm|libdl|libpthread)\.so|ld-linux", needed)


def test_builds_in_two_places_are_equal_and_name_no_path(folder, tmp_path):
    again = build_toy(tmp_path / "first.so", cache=Cache(enabled=False)).read_bytes()
    assert again == (folder / "first.so").read_bytes()
    for path in (tempfile.gettempdir() + "/", Path(doccc.__file__).parent):
        assert str(path).encode() not in again


def test_a_library_works_when_stripped_and_renamed(folder, tmp_path):
    output_of("strip", "-o", tmp_path / "other.so", folder / "first.so")
    inputs = toy_inputs()
    check_toy(doccc.load(tmp_path / "other.so")(*inputs), *inputs)


def test_a_blob_is_its_pieces_with_zeros_between(tmp_path):
    five = np.array([0, 5], ml_dtypes.bfloat16)  # the two halves of a float32
    pieces = [(8, five), (0, np.float32(7).tobytes())]
    (tmp_path / "other").write_bytes(b"odd")
    library = build_toy(tmp_path / "toy.so", blobs={"other": tmp_path / "other", "toy_weights": iter(pieces)})
    inputs = toy_inputs()
    check_toy(doccc.load(library)(*inputs), *inputs, weights=np.float32([7, 0, 5]))
    assert int(re.search(r"(\w+) r toy_weights", output_of("nm", library))[1], 16) % 4096 == 0


def test_a_failed_link_leaves_the_old_files_and_nothing_else(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("logs")))
    build_toy(tmp_path / "toy.so")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(doccc.CompileError, match="toy_weights"):
        build_toy(tmp_path / "toy.so", name="renamed", blobs={})
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_awkward_names_and_paths_stay_text(tmp_path):
    text = 'a"b\\ */ ??/\n#error {0} %s 模型'
    dim = Dim(text, 0, 9)
    inputs = (Port(text, (dim, 3), DType.F32), Port("index", (dim,), DType.I64))
    outputs = (
        Port("scaled", (dim, 3), DType.F32),
        Port("picked", (dim * 2,), DType.F32),
        SIGNATURE.outputs[2],
    )
    (tmp_path / "it's $(a) ünï").mkdir()
    path = tmp_path / "it's $(a) ünï" / '@-a, b"c.so'
    model = doccc.load(build_toy(path, signature=Signature((dim,), inputs, outputs)))
    x, index = toy_inputs()
    check_toy(model.run({text: x, "index": index}).values(), x, index)
    with pytest.raises(doccc.InputError, match=re.escape(f"overlaps input '{text}'")):
        model(x, index, out=(x, *model(x, index)[1:]))
    output_of("gcc", "-std=c99", *STRICT, "-fsyntax-only", path.with_suffix(".h"))


def test_every_element_type_crosses_the_abi_and_so_do_scalars(tmp_path):
    types = [dtype for dtype in DType if dtype is not DType.TF32]
    ports = tuple(Port(str(dtype), (), dtype) for dtype in types)
    copy = "memcpy(call.outputs[i], call.inputs[i], call.input_bytes[i]);"
    copies = f"for (int i = 0; i < {len(ports)}; ++i) {copy}"
    source = SOURCE.replace("  if (__atomic_exchange_n", f"{copies} return 0; if (__atomic_exchange_n")
    signature = replace(SIGNATURE, dims=(), inputs=ports, outputs=ports)
    model = doccc.load(build_toy(tmp_path / "copy.so", source=source, signature=signature))
    values = [np.array(3, dtype.numpy)[()] for dtype in types]
    assert [(y.dtype, y.shape, y[()]) for y in model(*values)] == [(x.dtype, (), x) for x in values]
