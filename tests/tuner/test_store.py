"""The store, and what builds make of it: stored schedules, and transferred ones."""

import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import msgspec
import onnx
import pytest

import doccc
from doccc.backends import backend_for
from doccc.options import Options
from doccc.tuner import service
from doccc.tuner.messages import Chip
from doccc.tuner.store import Finding, Standing, Store, StoreError, TuningKey
from doccc.tuner.workload import workload_of
from tests.directives.support import directed, drawn, error_of
from tests.tuner.support import ARCH, product, put_result, request_of, variants

# It is killed with a transaction open, and so large that SQLite has begun to write it into the file.
DYING_WRITER = """
import os, signal, sys
from pathlib import Path
from doccc.tuner.messages import Record
from doccc.tuner.store import Measurement, Store, TuningKey
from doccc.tuner.workload import workload_of

def measurements():
    key, record = TuningKey(workload_of(sys.argv[2]), (), "arch", "device"), Record("panels", {})
    yield from [(key, Measurement(record, record, None, "x" * 10_000))] * 1000
    os.kill(os.getpid(), signal.SIGKILL)

Store(Path(sys.argv[1])).record(measurements())
"""


def execute(store, script):
    with closing(sqlite3.connect(store.path)) as database:
        database.executescript(script)


def found(store, model):
    return service.answer(request_of(model), store).chips[0].regions[0].results


def test_a_stored_schedule_is_used_even_if_the_library_was_cached(store, tmp_path):
    onnx.save(product(), path := tmp_path / "m.onnx")
    doccc.compile(path, arch=ARCH)
    put_result(store, product(), block_rows=2, rows=7)
    model, x = doccc.compile(path, arch=ARCH), drawn((40, 48))
    (variant,) = variants(model)
    assert (variant["source"], variant["gain"], variant["parameters"]["rows"]) == ("tuned", 1.25, 7)
    assert error_of(model(x), product(), x) < 1e-6

    (steered,) = variants(
        doccc.compile(path, arch=ARCH, schedule=directed({"match": "*", "recipe": "blocks"}))
    )
    assert (steered["source"], steered["recipe"]) == ("directive", "blocks")


def test_results_are_for_one_chip(store):
    put_result(store, product(), rows=7, device="one")
    put_result(store, product(), rows=9, device="another")
    request = request_of(product())

    def rows(device):
        answer = service.answer(msgspec.structs.replace(request, chips=(Chip(ARCH, device),)), store)
        return [result.schedule.parameters["rows"] for result in answer.chips[0].regions[0].results]

    assert (rows("one"), rows("another"), rows("a third"), rows(None)) == ([7], [9], [], [9])


def test_a_cached_library_is_not_taken_for_another_device(store, tmp_path, monkeypatch):
    onnx.save(product(), path := tmp_path / "m.onnx")
    backend = backend_for(Options())
    put_result(store, product(), arch=backend.archs[0], device=backend.device(*backend.archs), rows=7)
    assert variants(doccc.compile(path))[0]["source"] == "tuned"
    monkeypatch.setattr("doccc.backend_cpu.backend.host_name", lambda: "another")
    assert variants(doccc.compile(path))[0]["source"] == "default"


def test_where_the_default_won_a_build_takes_its_own(store):
    (default,) = variants(doccc.compile(product(), arch=ARCH))
    key = TuningKey(workload_of(request_of(product()).regions[0]), (), ARCH, "a test's chip")
    store.record(findings=[Finding(key, Standing.DECLINED)])
    assert variants(doccc.compile(product(), arch=ARCH)) == [default | {"source": "tuned", "gain": 1}]


def test_a_region_takes_its_nearest_neighbours_schedule_made_legal(store):
    near = put_result(store, product(60, 48, 64), block_rows=3, block_vectors=3, rows=60, panels=1)
    put_result(store, product(100, 48, 64), block_rows=6, block_vectors=2, rows=6, panels=1)
    model, x = doccc.compile(product(), arch=ARCH), drawn((40, 48))
    (variant,) = variants(model)
    assert (variant["source"], variant["neighbour"], variant["gain"]) == ("transferred", near.hash, 1.25)
    assert 0 < variant["distance"] < 1
    assert (variant["parameters"]["block_vectors"], variant["parameters"]["rows"]) == (3, 40)
    assert any(f"from the region {near.hash}" in remark["message"] for remark in model.report["remarks"])
    assert error_of(model(x), product(), x) < 1e-6


@pytest.mark.parametrize(
    ("width", "tile", "rows", "is_taken"),
    [
        pytest.param(2304, {"columns": 64, "split": 1}, 120, True, id="one wave"),
        pytest.param(2304, {"columns": 64, "split": 1}, 197, False, id="a second wave"),
        pytest.param(768, {"columns": 32, "split": 1}, 120, True, id="alike"),
        pytest.param(768, {"columns": 32, "split": 4, "stages": 6}, 120, False, id="expected to be slower"),
        pytest.param(3072, {"columns": 96, "split": 1}, 197, False, id="another default"),
    ],
)
def test_a_neighbours_tile_is_taken_only_where_its_gain_may_hold(store, width, tile, rows, is_taken):
    chip = {"target": "cuda", "arch": "sm_90a", "precision": "tf32"}
    tile = tile | {"groups": 1, "slabs": 1, "resident": 1}
    put_result(store, product(128, 768, width), **chip, **tile)
    (answered,) = service.answer(request_of(product(rows, 768, width), **chip), store).chips
    (result,) = answered.regions[0].results

    assert result.source == "transferred"
    assert tile.items() <= result.schedule.parameters.items() if is_taken else result.schedule is None


def test_a_store_with_nothing_near_changes_no_byte(store, tmp_path):
    doccc.compile(product(), arch=ARCH, output=tmp_path / "before" / "m.so")
    put_result(store, product(4000, 48, 64), block_rows=2)
    doccc.compile(product(), arch=ARCH, output=tmp_path / "after" / "m.so")
    assert (tmp_path / "before" / "m.so").read_bytes() == (tmp_path / "after" / "m.so").read_bytes()


def test_a_store_of_the_first_version_opens_whole(store):
    execute(store, Path(__file__).with_name("store-1.sql").read_text())
    (result,) = found(store, product())
    assert (result.source, result.schedule.parameters["rows"], result.gain) == ("tuned", 7, 1.25)
    (measurement,) = store.measurements(
        TuningKey(workload_of(request_of(product()).regions[0]), (), ARCH, "a test's chip")
    )
    assert (measurement.baseline.parameters["rows"], measurement.schedule.parameters["rows"]) == (5, 7)
    ((timing,),) = store.races("a rehearsal")
    assert (timing.changes[0].parameters, timing.ratio) == ({"rows": 7}, 0.8)


@pytest.mark.parametrize("version", [0, 99])
def test_regions_are_hashed_again_when_the_canonical_form_has_changed(store, version):
    put_result(store, product(), rows=7)
    execute(
        store,
        f"UPDATE regions SET hash = '', features = '', hash_version = {version}, "
        "text = replace(text, 'i0', 'a')",
    )
    assert [(result.source, result.schedule.parameters["rows"]) for result in found(store, product())] == [
        ("tuned", 7)
    ]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda store: execute(store, "PRAGMA user_version = 2"), "a later doccc"),
        (lambda store: execute(store, "PRAGMA application_id = 1"), "not a tuning store"),
        (lambda store: execute(store, "UPDATE results SET schedule = '['"), "cannot be used"),
        (lambda store: store.path.write_text("some notes\n" * 20), "cannot be used"),
    ],
)
def test_a_store_that_cannot_be_read_gives_a_warning_and_stays_as_it_is(store, damage, cause):
    put_result(store, product(), rows=7)
    damage(store)
    before = store.path.read_bytes()
    with pytest.warns(UserWarning, match=cause):
        assert variants(doccc.compile(product(), arch=ARCH))[0]["source"] == "default"
    with pytest.raises(StoreError, match=cause):
        store.results(ARCH, "a test's chip")
    assert store.path.read_bytes() == before


def test_a_kill_in_the_middle_of_a_write_loses_nothing(store, spawn):
    workload = put_result(store, product(), rows=7)
    size, digest = store.path.stat().st_size, store.digest()
    assert spawn("-c", DYING_WRITER, store.path, workload.text).wait() == -signal.SIGKILL
    assert store.path.stat().st_size > size
    assert store.digest() == digest
    assert store.path.stat().st_size == size
    put_result(store, product(), rows=9)
    assert found(store, product())[0].schedule.parameters["rows"] == 9


def test_clearing_the_cache_leaves_the_store(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("DOCCC_CACHE_DIR", str(tmp_path))
    put_result(store := Store(), product())
    assert cli("cache", "clear").status == 0
    assert found(store, product())
