import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from doccc import CompileError, InputError
from doccc.codegen.cache import Cache, digest

KEY = digest("key")


def entry_of(cache, key):
    (entry,) = cache.folder.rglob(key)
    return entry


def test_a_second_fetch_builds_nothing(tmp_path):
    assert Cache(tmp_path).fetch(KEY, lambda: b"first") == b"first"
    assert Cache(tmp_path).fetch(KEY, lambda: b"second") == b"first"


def test_a_key_depends_on_where_its_parts_end():
    assert digest("ab", "c") != digest("a", "bc")


def test_a_disabled_cache_neither_reads_nor_writes(tmp_path):
    Cache(tmp_path).fetch(KEY, lambda: b"old")
    assert Cache(tmp_path, enabled=False).fetch(KEY, lambda: b"new") == b"new"
    assert Cache(tmp_path).fetch(KEY, lambda: b"newer") == b"old"


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"])
def test_a_corrupt_entry_is_rebuilt(tmp_path, damage):
    cache = Cache(tmp_path)
    cache.fetch(KEY, lambda: b"first")
    entry = entry_of(cache, KEY)
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.fetch(KEY, lambda: b"second") == b"second"
    assert cache.fetch(KEY, lambda: b"third") == b"second"


def test_an_interrupted_build_leaves_no_entry(tmp_path):
    def interrupted():
        raise KeyboardInterrupt

    cache = Cache(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        cache.fetch(KEY, interrupted)
    assert cache.size() == 0
    assert cache.fetch(KEY, lambda: b"whole") == b"whole"


def test_builders_that_start_together_build_once(tmp_path):
    start, builds = threading.Barrier(4), []

    def fetch(number):
        start.wait()
        return Cache(tmp_path).fetch(KEY, lambda: builds.append(number) or bytes([number]))

    with ThreadPoolExecutor(4) as pool:
        results = set(pool.map(fetch, range(4)))
    assert len(builds) == 1
    assert results == {bytes(builds)}


def test_trimming_drops_what_was_used_longest_ago(tmp_path):
    cache = Cache(tmp_path, limit=2500)
    keys = [digest(name) for name in "abc"]
    for age, key in enumerate(keys):
        cache.fetch(key, lambda: bytes(1000))
        os.utime(entry_of(cache, key), (age, age))
    cache.fetch(keys[0], bytes)
    cache.trim()
    assert [len(cache.fetch(key, bytes)) for key in keys] == [1000, 0, 1000]


@pytest.mark.parametrize("drop", [Cache.clear, Cache.trim])
def test_dropping_entries_spares_the_tuners_store_and_other_files(tmp_path, drop):
    others = [tmp_path / name for name in ("notes.txt", *(f"tuning.sqlite{s}" for s in ("", "-wal", "-shm")))]
    for path in others:
        path.write_text("mine")
    cache = Cache(tmp_path, limit=0)
    cache.fetch(KEY, lambda: bytes(1000))
    drop(cache)
    assert (cache.size(), cache.find(KEY)) == (0, None)
    assert {path.read_text() for path in others} == {"mine"}


@pytest.mark.parametrize("drop", [Cache.clear, Cache.trim])
def test_an_older_format_and_what_a_killed_build_left_are_dropped(tmp_path, drop):
    folder = tmp_path / "build-v1" / KEY[:3]
    folder.mkdir(parents=True)
    abandoned, in_use = (folder / f".doccc-{digit * 16}.tmp" for digit in "01")
    for path in (folder / KEY, abandoned, in_use):
        path.write_text("data")
    os.utime(abandoned, (0, 0))
    drop(Cache(tmp_path, limit=0))
    assert list(folder.iterdir()) == [in_use]


@pytest.mark.parametrize(
    ("setting", "limit"),
    [
        ("", 2 * 10**9),
        ("0", 0),
        ("1234", 1234),
        ("500MB", 5 * 10**8),
        (" 1.5 g ", 15 * 10**8),
        ("2KiB", 2048),
    ],
)
def test_the_user_sets_the_limit(monkeypatch, setting, limit):
    monkeypatch.setenv("DOCCC_CACHE_SIZE", setting)
    assert Cache().limit == limit


@pytest.mark.parametrize("setting", ["big", "-1", "1,5GB", "5XB"])
def test_a_limit_that_is_no_size_is_refused(monkeypatch, setting):
    monkeypatch.setenv("DOCCC_CACHE_SIZE", setting)
    with pytest.raises(InputError, match="DOCCC_CACHE_SIZE must be a size"):
        Cache()


def test_an_unusable_folder_says_how_to_move_the_cache(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(CompileError, match="DOCCC_CACHE_DIR"):
        Cache(tmp_path / "file").fetch(KEY, bytes)
