"""The calls that are being traced, and the branches and jumps inside them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import NoReturn

from doccc.frontend.numpy.builder import Builder, PathEndsError
from doccc.frontend.numpy.definitions import Definition
from doccc.frontend.numpy.joins import Edge, Join, resolved
from doccc.frontend.numpy.liveness import Liveness, Names, liveness_of
from doccc.frontend.numpy.places import Draft, OpenBlock, OpenIf, Place, list_ending_in
from doccc.frontend.numpy.slots import UNDEFINED, NumberSlot
from doccc.frontend.numpy.totals import Addition, Total
from doccc.frontend.numpy.values import Either, Value
from doccc.frontend.ops import scalar
from doccc.ir.expr import Apply, Const, Expr, Holds, holds
from doccc.ir.imperative import Break
from doccc.ir.index import Index
from doccc.ir.operations import Op


@dataclass(frozen=True, eq=False)
class Closure:
    """A function as the trace calls it. One that the trace itself has defined has the `parent` that did so.

    `owner` is the Python function whose globals it sees. One that is part of the library reports its errors
    and its statements at the place that called it.
    """

    definition: Definition
    owner: FunctionType
    defaults: dict[str, Value]
    parent: Frame | None = None
    is_library: bool = False


@dataclass
class Jump:
    edge: Edge
    landing: OpenBlock  # where the stores and the break go, once the other jumps are known
    time: int


@dataclass(eq=False)
class Block:
    """Statements to whose end paths may jump. Only the variables in `live` are needed there."""

    live: Names
    jumps: list[Jump] = field(default_factory=list)


@dataclass(eq=False)
class Frame:
    """`homes` has the slots of the numbers that the open loops carry."""

    closure: Closure
    variables: dict[str, Value]
    start: Place
    returned: Block
    loops: list[tuple[Block, Block]] = field(default_factory=list)  # where `break` and `continue` go
    homes: dict[str, NumberSlot] = field(default_factory=dict)
    totals: dict[Addition, Total] = field(default_factory=dict)  # those that the open loops add to
    last_change: int = 0  # when its statement began, or last assigned a variable

    @property
    def liveness(self) -> Liveness:
        return liveness_of(self.closure.definition.node)


class Flow:
    """A path that jumps away or fails ends with a `PathEndsError`, which the construct around it catches."""

    def __init__(self, b: Builder) -> None:
        self.b = b
        self.frames: list[Frame] = []
        self.blocks: list[Block] = []

    @property
    def frame(self) -> Frame:
        return self.frames[-1]

    @property
    def outer_values(self) -> list[Value]:
        return [value for frame in self.frames[:-1] for value in frame.variables.values()]

    def edge(self, live: Iterable[str]) -> Edge:
        variables = self.frame.variables
        return Edge(self.b.place, {name: variables[name] for name in sorted(live) if name in variables})

    def branch(
        self, condition: Expr, then: Callable[[], None], otherwise: Callable[[], None], live: Names
    ) -> None:
        """If only one arm gets to its end, the trace goes on inside it, where its condition is known."""
        if isinstance(condition, Const):
            (then if condition.value else otherwise)()
            return
        start, before = self.b.place, self.frame.variables
        arms = self._arms(condition)
        edges = []
        for place, trace in zip(arms, (then, otherwise), strict=True):
            self.b.place, self.frame.variables = place, dict(before)
            try:
                trace()
            except PathEndsError:
                continue
            edges.append(self.edge(live))
        if not edges:
            raise PathEndsError
        if len(edges) == 1:
            self._resume(edges[0])
        else:
            self._assign(self._join(edges, start).variables(before)())

    def _arms(self, condition: Expr) -> tuple[Place, Place]:
        """The passes learn facts only from a plain test of indices, so an arm repeats any others in one."""
        b = self.b
        if isinstance(condition, Apply) and condition.op is Op.NOT:
            return self._arms(condition.operands[0])[::-1]
        b.add(branch := OpenIf(condition, [], [], b.source))

        def arm(statements: list[Draft], facts: list[Index]) -> Place:
            place = b.place.arm(*facts)
            if isinstance(condition, Holds) or not facts:
                return replace(place, statements=statements)
            statements.append(OpenIf(holds(facts), place.statements, [], b.source))
            return place

        return arm(branch.then, facts_of(condition, True)), arm(branch.otherwise, facts_of(condition, False))

    def split(self, either: Either, trace: Callable[[], None], live: Names, number: int = 0) -> None:
        """Traces something once for each option, from this number on. What it leaves alone stays."""

        def with_option() -> None:
            before = self.frame.variables
            chosen = {name: resolved(value, either.choice, number) for name, value in before.items()}
            self.frame.variables = dict(chosen)
            trace()
            after = self.frame.variables.items()
            self.frame.variables = {
                name: before[name] if name in chosen and value is chosen[name] else value
                for name, value in after
            }

        if number == len(either.options) - 1:
            with_option()
        else:
            is_this = scalar.equal(either.choice, number)
            self.branch(is_this, with_option, lambda: self.split(either, trace, live, number + 1), live)

    def jump(self, block: Block) -> NoReturn:
        self.b.add(landing := OpenBlock([]))
        block.jumps.append(Jump(self.edge(block.live), landing, self.b.now()))
        raise PathEndsError

    @contextmanager
    def inside(self, block: Block, comes_out: bool = False) -> Iterator[Block]:
        """With `comes_out`, the trace never goes on inside a branch that the block has opened."""
        start, before = self.b.place, dict(self.frame.variables)
        position = len(start.statements)
        self.blocks.append(block)
        try:
            yield block
            self.jump(block)
        except PathEndsError:
            if not block.jumps:
                raise
        finally:
            self.blocks.pop()
        first, *others = block.jumps
        holder = None if others else list_ending_in(first.landing, start.statements)
        if holder and (holder is start.statements or not comes_out):
            holder.pop()
            self._resume(replace(first.edge, place=replace(first.edge.place, statements=holder)))
            return
        edges = [replace(j.edge, place=replace(j.edge.place, statements=j.landing.body)) for j in block.jumps]
        load = self._join(edges, start).variables(before)
        label = self.b.new_dim("block", 0, 0)
        for jump in block.jumps:
            jump.landing.body.append(Break(label))
        body: list[Draft] = start.statements[position:]
        start.statements[position:] = [OpenBlock(body, label)]
        self._assign(load())

    def forget_jumps_since(self, time: int) -> None:
        for block in self.blocks:
            block.jumps = [jump for jump in block.jumps if jump.time < time]

    def _join(self, edges: list[Edge], target: Place) -> Join:
        return Join(self.b, edges, target, self.outer_values, self.frame.homes)

    def _resume(self, edge: Edge) -> None:
        self.b.place, self.frame.variables = edge.place, edge.variables

    def _assign(self, variables: dict[str, Value]) -> None:
        self.frame.variables = {name: value for name, value in variables.items() if value is not UNDEFINED}


def facts_of(condition: Expr, truth: bool) -> list[Index]:
    """Indices that are not negative wherever the condition has this truth."""
    match condition:
        case Holds(guard):
            return list(guard) if truth else [-1 - guard[0]] * (len(guard) == 1)
        case Apply(Op.NOT, (opposite,)):
            return facts_of(opposite, not truth)
        case Apply(Op.AND | Op.OR, operands) if truth == (condition.op is Op.AND):
            return [fact for operand in operands for fact in facts_of(operand, truth)]
    return []
