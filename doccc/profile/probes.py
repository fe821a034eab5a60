"""Two small models that drive a machine to its limits: a large matrix product, and a pass over memory.

Their libraries come from the build cache after the first time. Their timings are never kept.
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from doccc.compiler import compile_model
from doccc.cores import usable_cores
from doccc.options import Options, Precision, TargetName
from doccc.runtime.arrays import numpy_dtype
from doccc.runtime.metadata import read_metadata
from doccc.runtime.timing import time_library

_SECONDS = 0.3
_STREAMED_ELEMENTS = 1 << 26  # 256 MiB each way, which is more than a cache holds
# Rows, depth and columns. A GPU's rows fill whole waves of tiles; a CPU's are for each of its cores.
_PRODUCTS = {"cuda": (8448, 4096, 2048), "cpu": (768, 512, 768)}

# For each type that is multiplied: its operands' type in NumPy and in ONNX, and the option that selects it.
_TYPES: dict[str, tuple[str, int, Precision | None]] = {
    "f64": ("float64", onnx.TensorProto.DOUBLE, None),
    "f32": ("float32", onnx.TensorProto.FLOAT, "fp32"),
    "tf32": ("float32", onnx.TensorProto.FLOAT, "tf32"),
    "f16": ("float16", onnx.TensorProto.FLOAT16, "fp16"),
    "bf16": ("bfloat16", onnx.TensorProto.BFLOAT16, "bf16"),
}


def flops_per_second(target: TargetName, arithmetic: str) -> float:
    rows, depth, columns = _PRODUCTS[target]
    rows *= usable_cores() if target == "cpu" else 1
    if arithmetic == "i8":
        return 2 * rows * depth * columns / _seconds_in_bytes(target, rows, depth, columns)
    dtype, code, precision = _TYPES[arithmetic]
    nodes = [
        onnx.helper.make_node("Cast", ["weights"], ["right"], to=code),
        onnx.helper.make_node("MatMul", ["x", "right"], ["y"]),
    ]
    weights = onnx.numpy_helper.from_array(_noise((depth, columns), "float32"), "weights")
    model = _model(nodes, code, (rows, depth), (rows, columns), [weights])
    seconds = _best_seconds(model, Options(target, precision), _noise((rows, depth), dtype))
    return 2 * rows * depth * columns / seconds


def _seconds_in_bytes(target: TargetName, rows: int, depth: int, columns: int) -> float:
    random = np.random.default_rng(0)
    weights = onnx.numpy_helper.from_array(random.integers(-128, 128, (depth, columns), np.int8), "weights")
    nodes = [
        onnx.helper.make_node("MatMulInteger", ["x", "weights"], ["sums"]),
        onnx.helper.make_node("Cast", ["sums"], ["y"], to=onnx.TensorProto.UINT8),
    ]
    model = _model(nodes, onnx.TensorProto.UINT8, (rows, depth), (rows, columns), [weights])
    return _best_seconds(model, Options(target), random.integers(0, 256, (rows, depth), np.uint8))


def bytes_per_second(target: TargetName) -> float:
    x = _noise((_STREAMED_ELEMENTS,), "float32")
    model = _model([onnx.helper.make_node("Neg", ["x"], ["y"])], onnx.TensorProto.FLOAT, x.shape, x.shape)
    return 2 * x.nbytes / _best_seconds(model, Options(target), x)


def _noise(shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
    """Zeros would draw less power, and so run at a higher clock than any model does."""
    values = np.random.default_rng(0).standard_normal(65537).astype(numpy_dtype(dtype))
    return np.resize(values, shape)


def _model(
    nodes: Sequence[onnx.NodeProto],
    code: int,
    x_shape: Sequence[int],
    y_shape: Sequence[int],
    constants: Sequence[onnx.TensorProto] = (),
) -> onnx.ModelProto:
    x = onnx.helper.make_tensor_value_info("x", code, x_shape)
    y = onnx.helper.make_tensor_value_info("y", code, y_shape)
    graph = onnx.helper.make_graph(nodes, "probe", [x], [y], constants)
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 20)])


def _best_seconds(model: onnx.ModelProto, options: Options, x: NDArray[Any]) -> float:
    with tempfile.TemporaryDirectory(prefix="doccc-") as folder:
        source, library = Path(folder, "probe.onnx"), Path(folder, "probe.so")
        source.write_bytes(model.SerializeToString())  # only a file's whole library is cached
        compile_model(str(source), None, options, library)
        timing = time_library(read_metadata(library), [x], _SECONDS)
    return min(*timing.latencies, 1 / timing.calls_per_second)
