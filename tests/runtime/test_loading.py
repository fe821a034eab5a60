"""A library's life: refusing, loading, loading again, pickling and closing."""

import copy
import os
import pickle
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import doccc
from doccc.codegen import entry
from doccc.runtime.metadata import read_metadata
from tests.support.toy import SOURCE, WEIGHTS, build_toy, check_toy, toy_inputs

INPUTS = toy_inputs()


def is_mapped(path):
    return str(path) in Path("/proc/self/maps").read_text()


def test_a_library_rebuilt_at_one_path_is_loaded_anew_and_the_old_one_lives_on(tmp_path):
    path = tmp_path / "toy.so"
    models = {scale: doccc.load(build_toy(path, weights=WEIGHTS * scale)) for scale in (1, 2, 3)}
    for scale, model in models.items():
        check_toy(model(*INPUTS), *INPUTS, weights=WEIGHTS * scale)


def test_the_last_close_unloads_the_library(tmp_path):
    path = build_toy(tmp_path / "toy.so")
    with doccc.load(path) as outer:
        with doccc.load(path) as inner:
            inner(*INPUTS)
        with pytest.raises(doccc.InputError, match="closed"):
            inner(*INPUTS)
        check_toy(outer(*INPUTS), *INPUTS)
        assert is_mapped(path)
    assert not is_mapped(path)


def test_a_model_pickles_as_its_absolute_path_and_its_options(library, monkeypatch, tmp_path):
    monkeypatch.chdir(library.parent)
    data = pickle.dumps(doccc.load(library.name, threads=3))
    monkeypatch.chdir(tmp_path)
    assert len(data) < 1000
    assert check_toy(pickle.loads(data)(*INPUTS), *INPUTS).threads == 3


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_a_copy_stays_its_model_whatever_becomes_of_the_path_and_the_original(tmp_path, duplicate):
    path = build_toy(tmp_path / "toy.so")
    with doccc.load(path, threads=3) as model:
        copies = [duplicate(model)]
        build_toy(path, weights=WEIGHTS * 2)
        copies.append(duplicate(model))
        path.unlink()
        copies.append(duplicate(model))
    for each in [*copies, *map(duplicate, copies)]:
        assert check_toy(each(*INPUTS), *INPUTS).threads == 3
        each.close()
    assert not is_mapped(path)


def test_a_pickled_path_never_loads_as_another_model(tmp_path):
    path = build_toy(tmp_path / "toy.so")
    with doccc.load(path) as model:
        data = pickle.dumps(model)
        build_toy(path, weights=WEIGHTS * 2)
        check_toy(pickle.loads(data)(*INPUTS), *INPUTS)
    with pytest.raises(doccc.InputError, match="rebuilt since its model was pickled"):
        pickle.loads(data)
    build_toy(path)
    check_toy(pickle.loads(data)(*INPUTS), *INPUTS)


def test_a_library_from_before_calls_could_be_cancelled_runs_and_is_timed(tmp_path, monkeypatch):
    source = entry._ENTRY
    for new, old in [("doccc::PrivateTable::current_version", "2"), ("doccc::entry::poll_on", "nullptr")]:
        assert new in source
        source = source.replace(new, old)
    monkeypatch.setattr(entry, "_ENTRY", source)
    monkeypatch.setattr("doccc.codegen.library.EXPORTS", [s for s in entry.EXPORTS if s != "cancel"])
    with doccc.load(build_toy(tmp_path / "toy.so")) as model:
        check_toy(model(*INPUTS), *INPUTS)
        assert model._time_regions(*INPUTS, repeats=7) == [7, 4]


def test_the_thread_count_comes_from_the_option_or_else_the_variable(library, monkeypatch):
    def threads(**options):
        return check_toy(doccc.load(library, **options)(*INPUTS), *INPUTS).threads

    monkeypatch.delenv("DOCCC_NUM_THREADS", raising=False)
    assert threads() == 0
    monkeypatch.setenv("DOCCC_NUM_THREADS", "5")
    assert (threads(), threads(threads=2)) == (5, 2)
    monkeypatch.setenv("DOCCC_NUM_THREADS", "many")
    with pytest.raises(doccc.InputError, match="DOCCC_NUM_THREADS"):
        threads()


@pytest.mark.parametrize(
    "options", [{"threads": 0}, {"threads": "2"}, {"threads": 1 << 40}, {"device": "cuda"}]
)
def test_a_bad_option_is_refused(library, options):
    with pytest.raises(doccc.InputError, match=next(iter(options))):
        doccc.load(library, **options)


@pytest.fixture(scope="module")
def marking_library(tmp_path_factory):
    """It makes a folder named `ran` as soon as it is loaded."""
    marks = '#include <sys/stat.h>\n__attribute__((constructor)) static void mark() { mkdir("ran", 0700); }\n'
    return build_toy(tmp_path_factory.mktemp("marking") / "toy.so", source=marks + SOURCE)


def with_a_longer_first_segment(data):
    """As if a tool had added to the library, after its list of sections, and that part were lost."""
    return data[:96] + (len(data) + 1).to_bytes(8, "little") + data[104:]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "not a shared library"),
        (lambda data: b"version https://git-lfs", "not a shared library"),
        (lambda data: data[:20], "cut short"),
        (lambda data: data[: len(data) // 2], "cut short"),
        (lambda data: data[:-1], "cut short"),
        (with_a_longer_first_segment, "cut short"),
        (lambda data: data[: len(data) // 2].ljust(len(data), b"\0"), "not a library that doccc compiled"),
        (lambda data: data.replace(b".doccc.", b".other."), "not a library that doccc compiled"),
        (lambda data: data.replace(b'"abi_version":1', b'"abi_version":2'), "ABI version 2"),
        (lambda data: data.replace(b'"inputs":', b'"inputs";'), "damaged signature"),
        (lambda data: data.replace(b'"float32"', b'"float99"'), "damaged signature"),
    ],
)
def test_a_bad_file_is_refused_before_its_code_runs(marking_library, tmp_path, monkeypatch, damage, message):
    monkeypatch.chdir(tmp_path)
    Path("bad.so").write_bytes(damage(marking_library.read_bytes()))
    with pytest.raises(doccc.InputError, match=message):
        doccc.load("bad.so")
    assert not Path("ran").exists()


def test_reading_the_metadata_runs_no_code(marking_library, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert read_metadata(marking_library).report()["workspace_bytes"] == 128
    assert not Path("ran").exists()
    doccc.load(marking_library)
    assert Path("ran").exists()


def test_what_is_no_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, message in {
        "absent.so": "No such file",
        "\0": "null",
        "": "not a shared",
        "pipe": "not a",
    }.items():
        with pytest.raises(doccc.InputError, match=message):
            doccc.load(tmp_path / name)


def test_a_library_for_another_kind_of_machine_is_refused(library, tmp_path):
    ours = f'"machine":"{platform.machine()}"'.encode()
    (tmp_path / "other.so").write_bytes(library.read_bytes().replace(ours, ours[:-2] + b'?"'))
    with pytest.raises(doccc.DeviceError, match=f"and this machine is {platform.machine()}"):
        doccc.load(tmp_path / "other.so")


def test_a_library_that_needs_a_newer_glibc_says_so(library, tmp_path):
    (tmp_path / "new.so").write_bytes(library.read_bytes().replace(b"GLIBC_2.", b"GLIBC_9."))
    script = "import sys, doccc; doccc.load(sys.argv[1])"  # a process's first failure to load is special
    result = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "new.so"], capture_output=True, text=True
    )
    assert re.search("DeviceError: cannot load .*GLIBC_9", result.stderr)


@pytest.mark.parametrize("name", ["$LIB/toy.so", "${ORIGIN}/toy.so", "$PLATFORM.so"])
def test_a_path_is_not_expanded(library, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    shutil.copy(library, tmp_path / name)
    check_toy(doccc.load(tmp_path / name)(*INPUTS), *INPUTS)


def test_loading_imports_no_compiler_and_no_framework(library):
    script = "import sys, doccc; doccc.load(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, library], text=True).split()
    assert "doccc.runtime.model" in modules
    assert not {"onnx", "torch", "cupy", "ml_dtypes", "doccc.api", "doccc.ir", "doccc.codegen"} & set(modules)
