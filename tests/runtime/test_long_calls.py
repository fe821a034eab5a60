"""Calls that would never end: interrupting them, and what must not wait for them."""

import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import doccc
from tests.frontend.support import parse
from tests.runtime.programs import build_program
from tests.runtime.test_processes import status_of_forked

FOR_EVER, WIDEST = np.iinfo(np.int64).max, 1 << 16

# The first map is for all the threads if it is wide, and any one of them may then go on into the loop alone.
SPIN = parse("""(int64 count, float[3] x, float[n] wide) => (y, wide_y) {
    wide_y = Sin(wide)
    one = Constant <value_float = 1.0> ()
    y = Loop <body = step (int64 i, bool going, old) => (more, new) {
        more = Identity(going)
        new = Add(old, one)
    }> (count, "", x)
}""")


@pytest.fixture(scope="module")
def path(target, tmp_path_factory):
    output = tmp_path_factory.mktemp("spin") / "spin.so"
    doccc.compile(SPIN, target=target, dims={"n": (1, WIDEST)}, output=output).close()
    return output


def spin(model, count, width=1):
    return model(np.array(count), np.zeros(3, np.float32), np.zeros(width, np.float32))[0].tolist()


@contextmanager
def signalled(handler=signal.default_int_handler):
    """SIGINT goes to the main thread again and again, each time once the handler has returned."""
    is_ready, has_ended = threading.Semaphore(), threading.Event()

    def handle(number, frame):
        if not has_ended.is_set():
            handler(number, frame)
            is_ready.release()

    def send():
        while is_ready.acquire() and not has_ended.wait(0.1):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    earlier, sender = signal.signal(signal.SIGINT, handle), threading.Thread(target=send)
    sender.start()
    try:
        yield
    finally:
        has_ended.set()
        is_ready.release()
        sender.join()
        signal.signal(signal.SIGINT, earlier)


@contextmanager
def spinning(path):
    """Another thread is in an endless call that holds the library's threads."""
    with doccc.load(path, threads=3) as model, ThreadPoolExecutor(1) as pool:
        (context,) = model._instance.contexts._all
        call = pool.submit(spin, model, FOR_EVER, WIDEST if model.target == "cpu" else 1)
        time.sleep(0.2)
        try:
            yield model
            assert not call.done()
        finally:
            cancel = context._library._symbol("cancel", "int (*)(void *)")
            while not call.done():
                cancel(context._handle)
                time.sleep(0.01)
        assert str(call.exception()) == "the call was cancelled"


def test_ctrl_c_ends_a_loop_and_leaves_the_model_usable(path, target):
    with doccc.load(path, threads=3) as model:
        for width in (1, *[WIDEST] * 4) if target == "cpu" else (1,):
            with pytest.raises(KeyboardInterrupt), signalled():
                spin(model, FOR_EVER, width)
            assert spin(model, 5, width) == [5] * 3


def test_ctrl_c_ends_a_loop_whose_count_is_fixed(target):
    graph = parse("""(float[3] x) => (y) {
        count = Constant <value_int = 2000000000> ()
        y = Loop <body = step (int64 i, bool going, old) => (more, new) {
            more = Identity(going)
            new = Sin(old)
        }> (count, "", x)
    }""")
    with doccc.compile(graph, target=target) as model, pytest.raises(KeyboardInterrupt), signalled():
        model(np.ones(3, np.float32))


def test_a_handler_may_call_the_model_and_ends_the_call_only_by_raising(path, target):
    results, width = [], WIDEST if target == "cpu" else 1

    def handler(*_):
        results.append(spin(model, 2, width))
        model.synchronize()
        if len(results) == 3:
            raise TimeoutError

    with doccc.load(path, threads=3) as model, pytest.raises(TimeoutError), signalled(handler):
        spin(model, FOR_EVER, width)
    assert results == [[2] * 3] * 3


def test_ctrl_c_ends_a_call_that_waits_for_another(path):
    with spinning(path) as model, pytest.raises(KeyboardInterrupt), signalled():
        spin(model, FOR_EVER, WIDEST if model.target == "cpu" else 1)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_loading_closing_and_forking_do_not_wait_for_a_call(path):
    def in_child():
        if model.target == "cpu":
            assert spin(model, 5, WIDEST) == [5] * 3
        model.close()

    with spinning(path) as model:
        doccc.load(path).close()
        assert status_of_forked(in_child) == 0


def test_a_c_program_cancels_a_call(path, target, request):
    emulator = request.getfixturevalue("cuda_device") if target == "cuda" else None
    environment = os.environ | (emulator.environment() if emulator else {})
    program = build_program("cancelling", path.parent, path)
    result = subprocess.run(program, capture_output=True, text=True, env=environment, timeout=120)
    assert (result.returncode, result.stdout) == (0, "the call was cancelled\n5\n")
