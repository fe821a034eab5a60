"""Where each nest of a graph stands among its loops and branches, and the blocks that they add up to."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from doccc.ir.addressing import dims_in, extents
from doccc.ir.control import Block, Branch, Define, Repeat, Step, Subview, map_blocks, scalar_of
from doccc.ir.expr import Buffer, Const, Expr, Gather, Load, Space
from doccc.ir.index import Dim, Index, is_nonnegative
from doccc.ir.nests import Nest
from doccc.ir.transform import indices_of, may_fault, replace_buffers
from doccc.ir.updates import copy_of


@dataclass(eq=False)
class Scope:
    """The model itself, a loop's body or a branch's arm: the names of its nests, and the steps among them."""

    counter: Dim | None = None  # of a loop
    remaining: Index | None = None  # in a loop, how many iterations may follow this one
    items: list[str | Construct] = field(default_factory=list)
    checks: list[str | Construct] = field(default_factory=list)  # the items that run for their faults
    positions: dict[str, Buffer] = field(default_factory=dict)  # of the true elements of masks, by name
    sizes: dict[Expr, Index] = field(default_factory=dict)  # that the data decide, by their values


@dataclass(eq=False)
class Construct:
    """A step whose bodies are still scopes."""

    step: Repeat | Branch | Define
    bodies: tuple[Scope, ...] = ()


Thing: TypeAlias = str | Dim | Construct
"""What may be needed: a buffer by its name, a dimension, or the step that sets either."""


class Scopes:
    def __init__(self) -> None:
        self.root = Scope()
        self.subviews: dict[str, Subview] = {}
        self._open = [self.root]
        self._depths: dict[Thing, int] = {}  # of the scope outside which a thing has no value
        self._needs: defaultdict[Thing, list[Thing]] = defaultdict(list)

    @property
    def depth(self) -> int:
        return len(self._open) - 1

    @property
    def current(self) -> Scope:
        return self._open[-1]

    @property
    def counters(self) -> list[Dim]:
        """Those of the open loops, the outermost first."""
        return [scope.counter for scope in self._open if scope.counter is not None]

    @contextmanager
    def inside(self, scope: Scope) -> Iterator[None]:
        self._open.append(scope)
        try:
            yield
        finally:
            self._open.pop()

    def bind(self, *things: Thing) -> None:
        """Says that the things have their values only in the current scope."""
        self._depths.update(dict.fromkeys(things, self.depth))

    def proves(self, *conditions: Index) -> bool:
        """Whether none of the indices is negative here, where each counter is below its loop's count."""
        known = [0, *(scope.remaining for scope in self._open if scope.remaining is not None)]
        return all(any(is_nonnegative(condition - fact) for fact in known) for condition in conditions)

    def found_size(self, value: Expr) -> Index | None:
        """The size that this value has already become, here or in a scope around this one."""
        return next((scope.sizes[value] for scope in self._open if value in scope.sizes), None)

    def is_visible(self, sizes: Iterable[Index]) -> bool:
        return all(self._depths.get(dim, 0) <= self.depth for dim in dims_in(*sizes))

    def place(self, nest: Nest, stays: bool = False) -> None:
        """A nest moves out of the loops that do not change it, unless it could fault where they never run."""
        depth = self.depth
        if depth and not (stays or may_fault(nest)):
            needed = max((self._depths.get(thing, 0) for thing in _operands(nest)), default=0)
            while depth > needed and self._open[depth].remaining is not None:
                depth -= 1
        self._depths[nest.buffer.name] = depth
        self._open[depth].items.append(nest.buffer.name)

    def add(self, construct: Construct, bases: Iterable[Buffer], dim: Dim | None = None) -> None:
        """Appends a step, after which `bases` are filled and `dim` is set."""
        step = construct.step
        self.current.items.append(construct)
        self._needs[construct] += [scalar.name for scalar in [scalar_of(step)] if scalar]
        self._needs[construct] += dims_in(step.count) if isinstance(step, Repeat) else ()
        if checks := [check for body in construct.bodies for check in body.checks]:
            self._needs[construct] += checks
            self.current.checks.append(construct)
        results: list[Thing] = [*(base.name for base in bases), *filter(None, [dim])]
        for result in results:
            self._needs[result].append(construct)
            self.bind(result)

    def add_check(self, construct: Construct) -> None:
        """Appends a step that is needed for its fault alone, whenever its scope runs."""
        self.add(construct, ())
        self.current.checks.append(construct)

    def add_subview(self, subview: Subview, is_written: bool) -> None:
        name, base = subview.buffer.name, subview.base.name
        self.subviews[name] = subview
        self._needs[name] += [base, *dims_in(subview.offset, *subview.buffer.shape)]
        self._needs[base] += [name] * is_written

    def needed(self, things: Iterable[Thing], nests: Mapping[str, Nest]) -> set[Thing]:
        """All that `things` depend on, themselves included."""
        found: set[Thing] = set(things)
        waiting = list(found)
        while waiting:
            thing = waiting.pop()
            needs = list(self._needs.get(thing, ()))
            if isinstance(thing, str) and thing in nests:
                nest = nests[thing]
                needs += _operands(nest) if self._needs else (read.buffer.name for read in nest.reads)
            waiting += set(needs) - found
            found.update(needs)
        return found


def _operands(nest: Nest) -> list[Thing]:
    dims = dims_in(*indices_of(nest), *extents(nest.all_axes))
    return [*(read.buffer.name for read in nest.reads), *dims]


def assemble(
    scopes: Scopes, nests: Mapping[str, Nest], live: Set[Thing]
) -> tuple[list[Nest], tuple[Step, ...]]:
    """The nests that are `live`, block after block, and the control over them, which may be none."""
    blocks: list[list[Nest]] = []

    def steps_of(scope: Scope) -> tuple[Step, ...]:
        steps: list[Step] = []
        items = (item for item in scope.items if item in live)
        for is_nest, run in itertools.groupby(items, lambda item: isinstance(item, str)):
            if is_nest:
                blocks.append([nests[name] for name in run if isinstance(name, str)])
                steps.append(Block(range(len(blocks) - 1, len(blocks))))
            else:
                steps += (_filled(c, map(steps_of, c.bodies)) for c in run if isinstance(c, Construct))
        return tuple(steps)

    steps = steps_of(scopes.root)
    if all(isinstance(step, Block) for step in steps):
        return list(itertools.chain(*blocks)), ()
    blocks = _Crossings(blocks, set(scopes.subviews)).blocks
    starts = [0, *itertools.accumulate(map(len, blocks))]
    control = map_blocks(steps, lambda block: Block(range(*starts[block.regions.start :][:2])))
    return list(itertools.chain(*blocks)), control


def _filled(construct: Construct, bodies: Iterator[tuple[Step, ...]]) -> Step:
    step = construct.step
    if isinstance(step, Branch):
        return Branch(step.condition, *bodies)
    return replace(step, body=next(bodies)) if isinstance(step, Repeat) else step


class _Crossings:
    """Brings each block what it reads from another.

    A view or a constant is defined again where it is read, so that it costs nothing there. Anything else
    crosses in a copy that its own block never reads, as a model's outputs do; the passes fuse that away.
    """

    def __init__(self, blocks: list[list[Nest]], subviews: Set[str]) -> None:
        self.blocks: list[list[Nest]] = []
        self._makers = {
            nest.buffer.name: (number, nest)
            for number, block in enumerate(blocks)
            for nest in block
            if nest.buffer.name not in subviews
        }
        self._constants: set[str] = set()
        self._exported: dict[str, Buffer] = {}
        for block in blocks:
            self._repeated: dict[str, Buffer] = {}
            self.blocks.append([])
            for nest in block:
                if self._is_constant(nest):
                    self._constants.add(nest.buffer.name)
                self._append(nest)

    def _is_constant(self, nest: Nest) -> bool:
        reads = (read.buffer for read in nest.reads)
        is_known = all(buffer.space is Space.CONSTANT or buffer.name in self._constants for buffer in reads)
        return is_known and not any(isinstance(operand, Dim) for operand in _operands(nest))

    def _append(self, nest: Nest) -> None:
        here = len(self.blocks) - 1
        tables = {read.buffer.name for read in nest.operands if isinstance(read, Gather)}
        names = dict.fromkeys(read.buffer.name for read in nest.reads)
        foreign = [name for name in names if name in self._makers and self._makers[name][0] != here]
        nest = replace_buffers(nest, {name: self._brought(name, name in tables) for name in foreign})
        self.blocks[-1].append(nest)

    def _brought(self, name: str, is_table: bool) -> Buffer:
        number, nest = self._makers[name]
        is_view = not (nest.combiner or nest.update) and (
            isinstance(nest.value, Load | Const) or not nest.reads
        )
        if name in self._constants or (is_view and not is_table):
            if name not in self._repeated:
                self._repeated[name] = replace(nest.buffer, name=f"{name}in{len(self.blocks)}")
                self._append(replace(nest, buffer=self._repeated[name]))
            return self._repeated[name]
        if name not in self._exported:
            self._exported[name] = replace(nest.buffer, name=f"{name}out")
            self.blocks[number].append(copy_of(nest.buffer, self._exported[name].name, nest.sources))
        return self._exported[name]
