"""Packs the constants as the recipes declare."""

import hashlib
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from doccc.ir.expr import Buffer, Space
from doccc.ir.interpreter import fold
from doccc.ir.nests import Nest
from doccc.ir.program import Region, Stmt
from doccc.ir.transform import replace_buffers_in
from doccc.ir.types import Array
from doccc.schedule.architecture import Architecture
from doccc.schedule.narrow_weights import narrow_weights
from doccc.schedule.plan import Plan

_MOST_HELD_BYTES = 1 << 26


def pack_constants(plan: Plan) -> Plan:
    """Runs the nests that write constants. Each constant is then named by its bytes, so equal ones merge."""
    packed: dict[str, Array] = {}
    known: dict[Nest, Array] = {}
    regions = [_with_packed(region, plan.program.constants, packed, known) for region in plan.program.regions]
    return replace(plan, program=replace(plan.program, regions=tuple(regions), constants=packed))


class Packer:
    """Packs the `count` plans of one library in turn, and holds each constant once for all of them."""

    def __init__(self, folder: Path, count: int) -> None:
        self._folder, self._left = folder, count
        self._constants: dict[str, Array] = {}

    def packed(self, plan: Plan, arch: Architecture[Any]) -> Plan:
        plan = pack_constants(plan)
        if (narrowed := narrow_weights(plan, arch)) is not plan:
            plan = pack_constants(narrowed)
        own = plan.program.constants
        new = {name: data for name, data in own.items() if name not in self._constants}
        self._left -= 1
        self._constants |= self._set_aside(new) if self._left else new
        constants = {name: self._constants[name] for name in own}
        return replace(plan, program=replace(plan.program, constants=constants))

    def _set_aside(self, constants: dict[str, Array]) -> dict[str, Array]:
        """Moves large constants to a file, so that they take no memory while another plan is packed."""
        if sum(data.nbytes for data in constants.values()) <= _MOST_HELD_BYTES:
            return constants
        with tempfile.TemporaryFile(dir=self._folder) as file:
            ends = list(accumulate(file.write(data.view(np.uint8).data) for data in constants.values()))
            file.flush()
            stored = np.memmap(file, np.uint8, "r")
        return {
            name: stored[end - data.nbytes : end].view(data.dtype)
            for (name, data), end in zip(constants.items(), ends, strict=True)
        }


def _with_packed(
    region: Region, given: Mapping[str, Array], packed: dict[str, Array], known: dict[Nest, Array]
) -> Region:
    """`known` has the nests that gave the `packed` constants, for the regions that repeat one."""
    constants = {buffer.name: given[buffer.name] for buffer in region.buffers if buffer.name in given}
    distinct: dict[Nest, Buffer] = {}  # a region's variants mostly pack alike
    twins: dict[str, Buffer] = {}
    body: list[Stmt] = []
    for statement in region.body:
        (statement,) = replace_buffers_in([statement], twins)
        if not (isinstance(statement, Nest) and statement.buffer.space is Space.CONSTANT):
            body.append(statement)
            continue
        buffer = statement.buffer
        nameless = replace(statement, buffer=replace(buffer, name=""))
        if (first := distinct.setdefault(nameless, buffer)) == buffer:
            constants[buffer.name] = known[nameless] if nameless in known else fold(statement, constants)
        else:
            twins[buffer.name] = first
    used = (buffer for buffer in Region(tuple(body)).buffers if buffer.space is Space.CONSTANT)
    stored = {buffer.name: _stored(buffer, constants, packed) for buffer in used}
    for nest, buffer in distinct.items():
        if buffer.name in stored:
            known[nest] = packed[stored[buffer.name].name].reshape(constants[buffer.name].shape)
    return Region(replace_buffers_in(body, stored))


def _stored(buffer: Buffer, constants: Mapping[str, Array], packed: dict[str, Array]) -> Buffer:
    data = np.ascontiguousarray(constants[buffer.name]).reshape(-1)
    name = f"{buffer.dtype}_{hashlib.sha256(data.view(np.uint8).data).hexdigest()[:20]}"
    packed.setdefault(name, data)
    return replace(buffer, name=name)
