"""Libraries around a hand-written engine, which test the ABI, the runtime and the commands alone.

The engine computes `scaled = x * weights` and `picked = tile(weights[index], 2)`. Its third output, `seen`,
holds what it was told about the call.
"""

import tempfile
from collections import namedtuple
from pathlib import Path

import numpy as np

from doccc.codegen.cache import Cache
from doccc.codegen.library import Function, link_library
from doccc.codegen.toolchain import Toolchain, Unit
from doccc.ir.index import Dim
from doccc.ir.signature import Port, Signature
from doccc.ir.types import DType

Seen = namedtuple("Seen", "threads device stream host_memory x_address x_bytes picked_bytes")

SOURCE = Path(__file__).with_name("toy_engine.cc").read_text()
WEIGHTS = np.array([2, 3, 5], np.float32)
BATCH = Dim("batch", 0, 1 << 16)
SIGNATURE = Signature(
    dims=(BATCH,),
    inputs=(Port("x", (BATCH, 3), DType.F32), Port("index", (BATCH,), DType.I64)),
    outputs=(
        Port("scaled", (BATCH, 3), DType.F32),
        Port("picked", (BATCH * 2,), DType.F32),
        Port("seen", (len(Seen._fields),), DType.I64),
    ),
)
REPORT = {
    "version": 1,
    "regions": [
        {
            "id": 0,
            "kind": "map",
            "nodes": ["scale"],
            "flops": 3000,
            "bytes": 24,
            "variants": [{"recipe": "a"}],
        },
        {"id": 1, "kind": "map", "nodes": ["pick"], "flops": 0, "bytes": 16, "variants": [{"recipe": "b"}]},
    ],
    "remarks": [],
    "warnings": [],
    "workspace_bytes": 128,
}
TOOLCHAIN = Toolchain()


def build_toy(path, *, weights=WEIGHTS, source=SOURCE, signature=SIGNATURE, **changes):
    arguments = {
        "name": None,
        "target": "cpu",
        "archs": ["any"],
        "functions": {"main": Function(signature, REPORT)},
        "blobs": {"toy_weights": [(0, weights)]},
        "toolchain": TOOLCHAIN,
        "cache": Cache(),
    } | changes
    with tempfile.TemporaryDirectory() as folder:
        (built,) = arguments["toolchain"].build([Unit(source)], Path(folder), arguments["cache"])
        link_library(path, objects=[built.path], **arguments)
    return path


def toy_inputs(batch=4, seed=0):
    random = np.random.default_rng(seed)
    return random.standard_normal((batch, 3), np.float32), random.integers(0, 3, batch)


def check_toy(outputs, x, index, weights=WEIGHTS):
    """Compare the outputs with NumPy's, and return what the engine saw."""
    scaled, picked, seen = map(np.asarray, outputs)
    np.testing.assert_array_equal(scaled, np.asarray(x) * weights, strict=True)
    np.testing.assert_array_equal(picked, np.tile(weights[np.asarray(index)], 2), strict=True)
    return Seen(*seen.tolist())
