"""Horizontal fusion: independent kernels share one launch, in which each has a range of the blocks.

The products for queries, keys and values are such kernels, and so are the rotations that follow them.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from doccc.backend_cuda.chip import Chip
from doccc.backend_cuda.merging.kernels import Kernel, with_suffix
from doccc.ir.expr import Load, holds
from doccc.ir.index import Axis, upper
from doccc.ir.program import Loop, LoopKind, Stmt
from doccc.ir.transform import define, result_of, substitute_in

_MOST_MEMBERS = 4
_LOOK_BACK = 4  # kernels
_MOST_BLOCKS = 16  # of one member, for each multiprocessor. A longer kernel would gain nothing.


def side_by_side(kernels: Sequence[Kernel], chip: Chip) -> list[Kernel]:
    groups: list[list[Kernel]] = []
    for kernel in kernels:
        if group := _group_for(kernel, groups[-_LOOK_BACK:], chip):
            group.append(kernel)
        else:
            groups.append([kernel])
    return [_merged(group) if len(group) > 1 else group[0] for group in groups]


def _group_for(kernel: Kernel, groups: Sequence[list[Kernel]], chip: Chip) -> list[Kernel] | None:
    """The last group that it can join, by passing only kernels with which it has no conflict."""
    for group in reversed(groups):
        if any(map(kernel.conflicts_with, group)):
            return None
        is_alike = kernel.has_threads_of(group[0]) and len(group) < _MOST_MEMBERS
        if is_alike and max(map(_blocks, (kernel, group[0]))) <= _MOST_BLOCKS * chip.multiprocessors:
            return group
    return None


def _blocks(kernel: Kernel) -> int:
    assert kernel.loop
    return upper(kernel.loop.axis.extent)


def _merged(group: Sequence[Kernel]) -> Kernel:
    first, *others = group
    assert first.loop
    block, start = Axis(first.loop.axis.name, sum(map(_blocks, group))), 0
    body: list[Stmt] = []
    for number, kernel in enumerate(group):
        assert kernel.loop
        count = _blocks(kernel)
        test = define(f"is_part{number}", (), holds([block - start, start + count - 1 - block]))
        flag = result_of(test)
        assert isinstance(flag, Load)
        # The remainder changes nothing where the part runs, and keeps its accesses in bounds elsewhere.
        own = substitute_in(kernel.loop.body, {kernel.loop.axis: (block + -start % count) % count})
        body += test, Loop(Axis("once", 1), LoopKind.SERIAL, with_suffix(own, f"_part{number}"), only_if=flag)
        start += count
    loop = replace(first.loop, axis=block, body=tuple(body))
    return reduce(lambda merged, guest: merged.with_guest(guest, loop), others, first)
