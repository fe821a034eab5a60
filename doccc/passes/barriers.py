"""Carries out `fuse = false`, which keeps chosen source nodes apart from all others.

A value that enters or leaves such a node becomes a barrier: no pass removes its buffer.
"""

from collections.abc import Callable
from dataclasses import replace

from doccc.ir.expr import Load
from doccc.ir.nests import Nest
from doccc.ir.program import Program

Apart = Callable[[tuple[str, ...]], bool]
"""Whether the node with these names must share no kernel with another."""


def nodes_apart(nest: Nest, apart: Apart) -> frozenset[str]:
    return frozenset(source.name for source in nest.sources if apart(source.names))


def place_barriers(program: Program, apart: Apart) -> Program:
    """Another node's view costs nothing to read through, so the barrier is the buffer that it shows."""
    makers = {nest.buffer.name: nest for nest in program.nests}
    kept = set()
    for nest in makers.values():
        own = nodes_apart(nest, apart)
        for maker in (makers.get(read.buffer.name) for read in nest.reads):
            while own and maker and not nodes_apart(maker, apart) and _is_view(maker):
                maker = makers.get(maker.reads[0].buffer.name)
            if maker and nodes_apart(maker, apart) != own:
                kept.add(maker.buffer.name)
    return replace(program, barriers=program.barriers | kept)


def _is_view(nest: Nest) -> bool:
    return isinstance(nest.value, Load) and not nest.combiner
