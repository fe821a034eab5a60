import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from doccc.codegen import cache
from doccc.tuner.store import Store


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    """The tests' servers are on this machine, where a developer's proxy would not find them."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def store(tmp_path, monkeypatch):
    """The local store, of this test alone. The run's cache of compiled units is still shared."""
    shared, own = Path(os.environ["DOCCC_CACHE_DIR"], cache._ENTRIES), tmp_path / "cache"
    shared.mkdir(exist_ok=True)
    own.mkdir()
    (own / shared.name).symlink_to(shared)
    monkeypatch.setenv("DOCCC_CACHE_DIR", str(own))
    return Store()


@pytest.fixture
def spawn():
    """Starts Python with these arguments, and ends it with the test."""
    with ExitStack() as stack:

        def start(*arguments, **options):
            command = [sys.executable, *map(str, arguments)]
            process = stack.enter_context(
                subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)
            )
            stack.callback(process.kill)
            return process

        yield start


@pytest.fixture
def serve(spawn, tmp_path):
    """Starts `doccc tuner serve` on a free port of the loopback address."""

    def start(*words, request_seconds=None, **options):
        path = tmp_path / "served.sqlite"
        command = "from doccc.cli import main; main()"
        if request_seconds:
            command = f"import doccc.tuner.connections as c; c.REQUEST_SECONDS = {request_seconds}; {command}"
        process = spawn("-c", command, "tuner", "serve", "--port", 0, "--store", path, *words, **options)
        return SimpleNamespace(url=process.stdout.readline().split()[-1], store=Store(path), process=process)

    return start
