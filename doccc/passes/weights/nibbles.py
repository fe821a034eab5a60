"""Stores 8-bit codes in four bits where their values allow. PyTorch keeps each 4-bit code in a byte."""

from dataclasses import replace

from doccc.ir.expr import Buffer, Gather
from doccc.ir.kinds import as_contraction
from doccc.ir.nests import Nest
from doccc.ir.program import Program
from doccc.ir.quantized import as_quantized, holds_codes
from doccc.ir.transform import replace_buffers
from doccc.ir.types import DType

_NIBBLES = {DType.I8: DType.I4, DType.U8: DType.U4}
_FEWEST_CODES = 4096


def narrow_codes(program: Program) -> Program:
    """Only where every reader dequantizes them as weights or gathers them. Products of bytes need bytes."""
    codes = {buffer.name: buffer for nest in program.nests for buffer in _codes_in(nest)}
    for nest in program.nests:
        for buffer in {read.buffer for read in nest.reads} - _codes_in(nest):
            codes.pop(buffer.name, None)

    narrowed, constants = {}, {}
    for name, buffer in codes.items():
        array, dtype = program.constants[name], _NIBBLES.get(buffer.dtype)
        if (
            dtype
            and array.size >= _FEWEST_CODES
            and dtype.lowest <= array.min() <= array.max() <= dtype.highest
        ):
            narrowed[name], constants[name] = replace(buffer, dtype=dtype), array.astype(dtype.numpy)
    if not narrowed:
        return program
    return program.with_nests((replace_buffers(nest, narrowed) for nest in program.nests), constants)


def _codes_in(nest: Nest) -> set[Buffer]:
    tables = {read.buffer for read in nest.reads if isinstance(read, Gather) and holds_codes(read.buffer)}
    if not nest.value.dtype.is_float:
        return set()
    weights = as_quantized(contraction.right) if (contraction := as_contraction(nest)) else None
    return tables | {weights.codes.buffer} if weights else tables
