"""torchao's weight-only configurations, against eager PyTorch."""

import pytest
import torch
from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
from torchao.quantization import (
    Float8WeightOnlyConfig,
    Int8WeightOnlyConfig,
    IntxWeightOnlyConfig,
    MappingType,
    PerGroup,
    quantize_,
)

from doccc.frontend.torch.call import array_of
from doccc.ir.interpreter import run
from tests.frontend.support import imported
from tests.frontend.torch_support import Function, normal
from tests.support.programs import assert_close
from tests.weights.support import instructions_of, scheduled, stored_bytes

WORDS, DEPTH, COLUMNS = 96, 256, 64
IDS = torch.tensor([[3, 0, 95]])
INT4 = {"weight_dtype": torch.int4, "granularity": PerGroup(32)}

# With the bits of the product's weights, and of the table's.
CONFIGURATIONS = {
    "int8": (Int8WeightOnlyConfig(), 8, 32),
    "int8 in blocks": (Int8WeightOnlyConfig(granularity=PerGroup(64)), 8, 32),
    "fp8": (Float8WeightOnlyConfig(), 8, 32),
    "int4": (IntxWeightOnlyConfig(**INT4), 4, 4),
    "int4 with zero points": (IntxWeightOnlyConfig(**INT4, mapping_type=MappingType.ASYMMETRIC), 4, 4),
    "int4 packed for the CPU": (PrototypeInt4WeightOnlyConfig(group_size=64), 4, 32),
}


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_a_configuration_is_right_and_stays_packed(name):
    configuration, bits, table_bits = CONFIGURATIONS[name]
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Embedding(WORDS, DEPTH), torch.nn.Linear(DEPTH, COLUMNS)).eval()
    kinds = torch.nn.Linear if table_bits == 32 else (torch.nn.Linear, torch.nn.Embedding)
    quantize_(module, configuration, lambda layer, _: isinstance(layer, kinds))
    program = scheduled(imported(module, (IDS,)))

    assert_close(*run(program, [array_of(IDS)]), array_of(module(IDS)))
    assert [instruction.right.bits for instruction in instructions_of(program)] == [bits]
    assert stored_bytes(program) < DEPTH * (COLUMNS * (bits + 1.5) + WORDS * (table_bits + 1.5)) / 8


def test_the_int8_product_of_aten():
    x, codes, scales = normal(3, 64), (40 * normal(32, 64)).to(torch.int8), normal(32)
    module = Function(lambda rows: torch.ops.aten._weight_int8pack_mm(rows, codes, scales))
    program = scheduled(imported(module, (x,)))
    assert_close(*run(program, [array_of(x)]), array_of(module(x)))
    assert [instruction.right.bits for instruction in instructions_of(program)] == [8]
