"""Repeats an action on a library of `y = table[at]`, and fails if the process then holds more than before.

It has a process to itself, since the threads of other tests' frameworks come and go.
"""

import ctypes
import gc
import sys
from functools import partial
from pathlib import Path

import numpy as np

import doccc
from doccc.runtime import gpu

TABLE = np.arange(8, dtype=np.float32)
LARGEST = 1 << 16

# Each is less than a thousand repeats would leave if each left the least that it can.
SLACK = {"mappings": 20, "pages": 900, "heap bytes": 24_000, "Python's blocks": 500}


def heap_bytes():
    class Info(ctypes.Structure):
        _fields_ = (("fields", ctypes.c_size_t * 10),)

    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Info
    fields = mallinfo().fields
    return fields[4] + fields[7]  # hblkhd and uordblks


def holdings(driver):
    gc.collect()
    return {
        "threads": len(list(Path("/proc/self/task").iterdir())),
        "files": len(list(Path("/proc/self/fd").iterdir())),
        "objects on an emulated GPU": getattr(driver, "emulator_count_live_objects", int)(),
        "mappings": Path("/proc/self/maps").read_text().count("\n"),
        "pages": int(Path("/proc/self/statm").read_text().split()[0]),
        "heap bytes": heap_bytes(),
        "Python's blocks": sys.getallocatedblocks(),
    }


def call(model, step, size=None):
    """Every tenth is refused, or faults. There are more sizes than any cache holds."""
    at = np.full(size or 1 + step // 20 % 300, step % 8)
    try:
        is_right = (model(TABLE, at if step % 10 else at + 8 if step % 20 else at[None]) == step % 8).all()
    except doccc.InputError:
        assert step % 10 == 0
    else:
        assert is_right
        assert step % 10


def live(path, step):
    with doccc.load(path, threads=2) as model:
        call(model, step, LARGEST if model.target == "cpu" else 1)  # enough to start the thread pool


def hold_context(driver):
    """As a framework does. Else each unload would end the GPU's context, and hide what was left in it."""
    assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0) == 0


def main(path, what, count):
    driver = gpu.driver()
    if driver:
        hold_context(driver)
    action = partial(call, doccc.load(path, threads=2)) if what == "calls" else partial(live, path)
    for step in range(count // 10):
        action(step)
    holdings(driver)
    before = holdings(driver)
    for step in range(count):
        action(step)
    growth = {name: amount - before[name] for name, amount in holdings(driver).items()}
    if excess := {name: amount for name, amount in growth.items() if amount > SLACK.get(name, 0)}:
        sys.exit(f"the process grew: {excess}")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
