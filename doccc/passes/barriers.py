"""Keeps chosen source nodes apart, and keeps a model's checks.

To the passes, a value that enters or leaves such a node is an output, and so is the result of a check.
"""

from collections.abc import Callable, Set
from dataclasses import replace

from doccc.ir.expr import Apply, Load
from doccc.ir.operations import Op
from doccc.ir.program import Nest, Port, Program

Apart = Callable[[tuple[str, ...]], bool]
"""Whether the node with these names must share no kernel with another."""


def nodes_apart(nest: Nest, apart: Apart) -> frozenset[str]:
    return frozenset(source.name for source in nest.sources if apart(source.names))


def boundaries(program: Program, apart: Apart) -> set[str]:
    """The buffers to keep. Another node's view costs nothing to read through, so what it shows is kept."""
    makers = {nest.buffer.name: nest for nest in program.nests}
    kept = set()
    for nest in makers.values():
        own = nodes_apart(nest, apart)
        for maker in (makers.get(read.buffer.name) for read in nest.reads):
            while own and maker and not nodes_apart(maker, apart) and _is_view(maker):
                maker = makers.get(maker.reads[0].buffer.name)
            if maker and nodes_apart(maker, apart) != own:
                kept.add(maker.buffer.name)
    return kept


def keeping(program: Program, run: Callable[[Program], Program], kept: Set[str] = frozenset()) -> Program:
    """Runs a pass that may remove none of the buffers in `kept`, and no check, although nothing reads one."""
    signature = program.signature
    buffers = (nest.buffer for nest in program.nests if nest.buffer.name in kept or _is_check(nest))
    ports = tuple(Port(b.name, b.shape, b.dtype, b.name) for b in buffers if b.name not in signature.storages)
    result = run(replace(program, signature=replace(signature, outputs=signature.outputs + ports)))
    return replace(result, signature=signature)


def _is_check(nest: Nest) -> bool:
    return isinstance(nest.value, Apply) and nest.value.op is Op.CHECK


def _is_view(nest: Nest) -> bool:
    return isinstance(nest.value, Load) and not nest.combiner
