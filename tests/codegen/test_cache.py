import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from doccc import CompileError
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


def test_clearing_spares_other_files_in_the_folder(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    cache = Cache(tmp_path)
    cache.fetch(KEY, lambda: bytes(1000))
    assert cache.clear() >= 1000
    assert cache.size() == 0
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_an_unusable_folder_says_how_to_move_the_cache(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(CompileError, match="DOCCC_CACHE_DIR"):
        Cache(tmp_path / "file").fetch(KEY, bytes)
