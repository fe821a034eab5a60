"""A library's life: refusing, loading, loading again, pickling and closing."""

import multiprocessing
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import doccc
from doccc.runtime.metadata import read_metadata
from tests.toy import SOURCE, WEIGHTS, build_toy, check_toy, toy_inputs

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


def test_many_loads_leave_no_files_or_mappings_behind(library):
    def held():
        return len(list(Path("/proc/self/fd").iterdir())), Path("/proc/self/maps").read_text().count("toy.so")

    before = held()
    for _ in range(200):
        doccc.load(library)(*INPUTS)
    assert all(now <= then for now, then in zip(held(), before, strict=True))


def test_a_model_pickles_as_its_absolute_path_and_its_options(library, monkeypatch, tmp_path):
    monkeypatch.chdir(library.parent)
    data = pickle.dumps(doccc.load(library.name, threads=3))
    monkeypatch.chdir(tmp_path)
    assert len(data) < 1000
    assert check_toy(pickle.loads(data)(*INPUTS), *INPUTS).threads == 3


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_call(model):
    model(*INPUTS)
    child = multiprocessing.get_context("fork").Process(target=lambda: check_toy(model(*INPUTS), *INPUTS))
    child.start()
    child.join()
    assert child.exitcode == 0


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


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "not a shared library"),
        (lambda data: b"version https://git-lfs", "not a shared library"),
        (lambda data: data[:20], "cut short"),
        (lambda data: data[: len(data) // 2], "cut short"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: data.replace(b".doccc.", b".other."), "not a library that doccc compiled"),
        (lambda data: data.replace(b'"abi_version":1', b'"abi_version":2'), "ABI version 2"),
        (lambda data: data.replace(b'"inputs":', b'"inputs";'), "damaged signature"),
    ],
)
def test_a_bad_file_is_refused(library, tmp_path, damage, message):
    (tmp_path / "bad.so").write_bytes(damage(library.read_bytes()))
    with pytest.raises(doccc.InputError, match=message):
        doccc.load(tmp_path / "bad.so")


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(doccc.InputError, match="No such file"):
        doccc.load(tmp_path / "absent.so")


def test_reading_the_metadata_runs_no_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    marks = '#include <sys/stat.h>\n__attribute__((constructor)) static void mark() { mkdir("ran", 0700); }\n'
    path = build_toy(tmp_path / "toy.so", source=marks + SOURCE)
    assert read_metadata(path).report()["workspace_bytes"] == 128
    assert not Path("ran").exists()
    doccc.load(path)
    assert Path("ran").exists()


def test_loading_imports_no_compiler_and_no_framework(library):
    script = "import sys, doccc; doccc.load(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, library], text=True).split()
    assert "doccc.runtime.model" in modules
    assert not {"onnx", "torch", "cupy", "doccc.api", "doccc.ir", "doccc.codegen"} & set(modules)
