"""The emulator must fail a kernel that the hardware might run wrongly, and pass its mended twin."""

import ctypes
import struct
from ctypes import c_void_p
from pathlib import Path

import numpy as np
import pytest

from doccc.backend_cuda.constants import INCLUDE
from doccc.codegen.cache import Cache
from doccc.codegen.toolchain import Toolchain, Unit
from tests.backend_cuda.driver import Driver, DriverError

_CLUSTER_DIMENSION = 4

ERRORS = {
    "never_waits": "ended without waiting for the previous kernel",
    "writes_before_its_wait": "before waiting for the previous kernel",
    "reads_past_an_allocation": "thread 127: .* outside every allocation",
    "misaligned_vector": r"misaligned, at unit\.cc:\d+",
    "writes_past_shared_memory": "wrote past its 4160 bytes of shared memory",
    "reads_far_past_shared_memory": "of its 4160 bytes of shared memory",
    "half_a_warp_shuffles": "deadlock: block 0 threads 0-15 ended; block 0 threads 16-31 shuffle_xor",
    "expects_too_many_bytes": "deadlock: block 0 threads 0-127 wait on a barrier",
    "sends_before_the_barrier_exists": "no sync_cluster since their barrier was published",
    "ends_before_its_values_arrive": "ended while a copy to its shared memory was under way",
    "misaligned_tile": "not aligned to its swizzle's 256 bytes",
    "overwrites_a_tile_in_use": "a tile changed while a wgmma was reading it",
}
WRONG_ANSWERS = ("skips_sync_block", "waits_for_too_few_copies", "reads_its_sums_early")


@pytest.fixture
def launch(emulator, tmp_path):
    unit = Unit(Path(__file__).with_name("faults.cu").read_text(), "cuda", ("-arch=sm_90a",), (INCLUDE,))
    (built,) = Toolchain().build([unit], tmp_path, Cache())

    def launch(name, broken):
        function = driver.create("cuModuleGetFunction", None, module, name.encode())
        ones, output = driver.upload(np.ones(128, np.float32)), driver.allocate(512)
        arguments = (ctypes.c_char_p * 1)(struct.pack("3q", ones, output, broken))
        cluster = ctypes.create_string_buffer(struct.pack("q3I", _CLUSTER_DIMENSION, 2, 1, 1), 72)
        config = struct.pack("7IPPI", 2, 1, 1, 128, 1, 1, 4160, 0, ctypes.addressof(cluster), 1)
        driver.call("cuLaunchKernelEx", config, function, arguments, c_void_p())
        return driver.read(output, 128)

    with Driver() as driver:
        module = driver.create("cuModuleLoadData", "cuModuleUnload", built.path.read_bytes())
        yield launch


@pytest.mark.parametrize("name", ERRORS)
def test_a_broken_rule_is_an_error(launch, name):
    with pytest.raises(DriverError, match=f"{name}: .*{ERRORS[name]}"):
        launch(name, broken=True)
    assert (launch(name, broken=False) == 1).all()


@pytest.mark.parametrize("name", WRONG_ANSWERS)
def test_a_race_gives_a_wrong_answer(launch, name):
    assert not (launch(name, broken=True) == 1).all()
    assert (launch(name, broken=False) == 1).all()
