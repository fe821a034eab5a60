"""Files from ONNX Runtime's own quantizers, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import helper, numpy_helper
from onnxruntime.quantization import QuantFormat
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.quantization.matmul_nbits_quantizer import (
    DefaultWeightOnlyQuantConfig,
    HQQWeightOnlyQuantConfig,
    MatMulNBitsQuantizer,
)

from doccc.errors import InputError
from doccc.ir.interpreter import run
from tests.frontend.support import imported, onnx_runtime, parse
from tests.support.programs import assert_close
from tests.weights.support import instructions_of, scheduled, stored_bytes

ROWS, DEPTH, COLUMNS = 224, 192, 96
IDS = np.array([[3, 0, 223], [-1, 40, 3]])


def float_model(depth=DEPTH):
    """An embedding and a product."""
    model = parse("(int64[2, 3] ids) => (float[2, 3, 96] y) { x = Gather(table, ids) y = MatMul(x, w) }")
    random = np.random.default_rng(0)
    for name, shape in (("table", (ROWS, depth)), ("w", (depth, COLUMNS))):
        model.graph.initializer.append(
            numpy_helper.from_array(random.normal(0.2, 1, shape).astype("f"), name)
        )
    for node in model.graph.node:
        node.name = node.op_type
    return model


def in_blocks(depth=DEPTH, config=DefaultWeightOnlyQuantConfig, **options):
    quantizer = MatMulNBitsQuantizer(float_model(depth), algo_config=config(**{"block_size": 32, **options}))
    quantizer.process()
    return quantizer.model.model


def with_codebook(quant_type):
    quantizer = MatMulBnb4Quantizer(float_model(), quant_type, block_size=64)
    quantizer.process()
    return quantizer.model.model


def edited(model, *inputs, **attributes):
    """With more inputs or other attributes for its last node."""
    node = model.graph.node[-1]
    for name, array in inputs:
        node.input.append(name)
        model.graph.initializer.extend([numpy_helper.from_array(array, name)] if name else [])
    kept = [each for each in node.attribute if each.name not in attributes]
    node.ClearField("attribute")
    node.attribute.extend([*kept, *(helper.make_attribute(*item) for item in attributes.items())])
    return model


GROUPS = np.random.default_rng(0).permutation(np.arange(DEPTH, dtype=np.int32) // 32)
BOTH = {"op_types_to_quantize": ("MatMul", "Gather")}
FILES = {
    "symmetric": lambda: in_blocks(is_symmetric=True, **BOTH),
    "zero points": lambda: in_blocks(**BOTH),
    "a short last block": lambda: in_blocks(80),
    "8 bits": lambda: in_blocks(bits=8, block_size=64),
    "2 bits": lambda: in_blocks(bits=2),
    "float zero points": lambda: in_blocks(config=HQQWeightOnlyQuantConfig),
    "a bias": lambda: edited(in_blocks(), ("", None), ("bias", np.arange(COLUMNS, dtype="f"))),
    # Beside g_idx, ONNX Runtime ignores packed zero points.
    "shuffled blocks": lambda: edited(in_blocks(is_symmetric=True), ("", None), ("groups", GROUPS)),
    "DequantizeLinear": lambda: in_blocks(quant_format=QuantFormat.QDQ),
    "symmetric DequantizeLinear": lambda: in_blocks(quant_format=QuantFormat.QDQ, is_symmetric=True),
    "FP4": lambda: with_codebook(MatMulBnb4Quantizer.FP4),
    "NF4": lambda: with_codebook(MatMulBnb4Quantizer.NF4),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_right_and_stays_as_small(name):
    model = FILES[name]()
    program = scheduled(imported(model))

    assert_close(*run(program, [IDS]), *onnx_runtime(model, [IDS]))
    assert [instruction.right.bits for instruction in instructions_of(program)] == [
        8 if name == "8 bits" else 4
    ]
    assert stored_bytes(program) < 1.1 * model.ByteSize()


@pytest.mark.parametrize("used", [[4], [0, 2, 2, 2, 5], range(6)])
@pytest.mark.parametrize("options", [{"is_symmetric": True}, {"config": HQQWeightOnlyQuantConfig}])
def test_groups_of_any_sizes_stay_packed(used, options):
    model, groups = in_blocks(**options), np.random.default_rng(0).choice(used, DEPTH).astype(np.int32)
    model = edited(model, *[("", None)] * (4 - len(model.graph.node[-1].input)), ("groups", groups))
    program = scheduled(imported(model))

    assert_close(*run(program, [IDS]), *onnx_runtime(model, [IDS]))
    assert [instruction.right.bits for instruction in instructions_of(program)] == [4]


@pytest.mark.parametrize(("level", "rows"), [(0, "f32"), (1, "f32"), (4, "i8")])
def test_only_accuracy_level_4_rounds_the_rows(level, rows):
    model = in_blocks(accuracy_level=level)
    program = scheduled(imported(model))
    assert [str(instruction.left) for instruction in instructions_of(program)] == [rows]
    assert_close(*run(program, [IDS]), *onnx_runtime(model, [IDS]), 1e-2 if level == 4 else 1e-5)


@pytest.mark.parametrize(
    ("inputs", "attributes", "message"),
    [
        ((), {"bits": 3}, "bits is 3, not 2, 4 or 8"),
        ((), {"N": 95}, r"B has the shape \[96, 6, 16\], not \[95, 96\]"),
        ((), {"block_size": 0}, "block_size is 0"),
        ((), {"weight_prepacked": 1}, "prepacked for a GPU"),
        ([("groups", np.full(DEPTH, 6, np.int32))], {}, "g_idx must lie between 0 and 5"),
        ([("groups", np.zeros(7, np.int32))], {}, "g_idx has 7 elements"),
    ],
)
def test_a_malformed_node_is_refused(inputs, attributes, message):
    with pytest.raises(InputError, match=message):
        imported(edited(in_blocks(), *inputs, **attributes))
