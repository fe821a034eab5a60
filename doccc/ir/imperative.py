"""Programs as people write them: loops and branches around nests that store in place.

All the points of a nest read before any of them stores, as in NumPy. A scalar variable is a buffer with no
dimensions, and a loop's counter is a named dimension, so a temporary's shape may follow it.

A front end builds the tree, and `imperative_program` turns it into a `Program` with the usual host steps.
That is what the interpreter, the verifier and the text form see. `passes/loops` takes the tree back out, and
decides which loops become nests, which run inside a kernel, and which stay with the host.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from doccc.ir.addressing import NEVER
from doccc.ir.control import Block, Branch, Define, Repeat, Step, dims_set_by, joined_blocks
from doccc.ir.expr import Apply, Buffer, Expr, apply, cast, const, index_value
from doccc.ir.index import Dim, Index, minimum
from doccc.ir.nests import Nest, Source
from doccc.ir.operations import Op
from doccc.ir.program import Program, Region, Remark
from doccc.ir.signature import Signature
from doccc.ir.transform import axes_for
from doccc.ir.types import Array, DType

UNBOUNDED = 1 << 62  # the count of a loop that only its condition ends
LARGEST_INDEX = 1 << 40


@dataclass(frozen=True)
class For:
    """Runs `body` with `counter` going from 0 up to but excluding `count`, which may be negative.

    It ends sooner if the I64 scalar `condition` is zero before an iteration.
    """

    counter: Dim
    count: Index
    body: Body
    condition: Buffer | None = None
    source: Source | None = field(default=None, compare=False)


@dataclass(frozen=True)
class If:
    condition: Expr
    then: Body
    otherwise: Body = ()
    source: Source | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Let:
    """For the rest of the body, `dim` is the nearest value in its range to the I64 `value`."""

    dim: Dim
    value: Expr
    source: Source | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Break:
    """Leaves the loop with this counter. Only front ends see it: in a program it is a loop's condition."""

    counter: Dim


Statement: TypeAlias = Nest | For | If | Let | Break
Body: TypeAlias = tuple[Statement, ...]


def assign(scalar: Buffer, value: Expr, source: Source | None = None) -> Nest:
    return Nest((), scalar, (), value, sources=(source,) if source else ())


def allocate(buffer: Buffer, source: Source | None = None) -> Nest:
    """Stores nothing, but says that the buffer's old values are gone."""
    axes, sources = axes_for(buffer.shape), (source,) if source else ()
    return Nest(axes, buffer, axes, const(0, buffer.dtype), guard=NEVER, sources=sources)


def check_index(name: str, index: Index, size: Index, source: Source | None = None) -> Nest:
    """A fault unless `index` lies from `-size` up to but excluding `size`."""
    return assign(Buffer(name, (), DType.I64), apply(Op.INDEX, index_value(index), index_value(size)), source)


def bodies_of(statement: Statement) -> tuple[Body, ...]:
    if isinstance(statement, If):
        return statement.then, statement.otherwise
    return (statement.body,) if isinstance(statement, For) else ()


def walk(body: Iterable[Statement]) -> Iterator[Statement]:
    """Every statement at any depth, in the order of the text."""
    for statement in body:
        yield statement
        for inner in bodies_of(statement):
            yield from walk(inner)


def imperative_program(
    signature: Signature,
    body: Iterable[Statement],
    constants: Mapping[str, Array],
    remarks: Iterable[Remark] = (),
) -> Program:
    flattener = _Flattener()
    steps = flattener.steps(_without_breaks(tuple(body), ()))
    program = Program(
        replace(signature, inner_dims=dims_set_by(steps)),
        (),
        control=() if all(isinstance(step, Block) for step in steps) else steps,
        mutable=frozenset(buffer.name for region in flattener.regions for buffer in region.outputs),
        is_imperative=True,
    )
    return program.with_regions(flattener.regions, constants, remarks)


class _Flattener:
    """Turns a tree into host steps over `regions`. What the host tests passes through a scalar of its own."""

    def __init__(self) -> None:
        self.regions: list[Region] = []
        self._numbers = itertools.count()

    def steps(self, body: Iterable[Statement]) -> tuple[Step, ...]:
        return joined_blocks(step for statement in body for step in self._steps_of(statement))

    def _steps_of(self, statement: Statement) -> Iterator[Step]:
        if isinstance(statement, Nest):
            self.regions.append(Region((statement,)))
            yield Block(range(len(self.regions) - 1, len(self.regions)))
        elif isinstance(statement, For):
            count = minimum(statement.count, statement.counter.high + 1)
            body = self.steps(statement.body)
            yield Repeat(statement.counter, count, body, statement.condition, source=statement.source)
        elif isinstance(statement, If):
            scalar = Buffer(f"host{next(self._numbers)}", (), DType.I64)
            yield from self._steps_of(assign(scalar, cast(statement.condition, DType.I64), statement.source))
            yield Branch(scalar, self.steps(statement.then), self.steps(statement.otherwise))
        elif isinstance(statement, Let):
            scalar = Buffer(f"host{next(self._numbers)}", (), DType.I64)
            yield from self._steps_of(assign(scalar, statement.value, statement.source))
            yield Define(statement.dim, scalar)


def statements_of(program: Program) -> Body:
    """The tree of an imperative program."""

    def tree(steps: Iterable[Step]) -> Body:
        body: list[Statement] = []
        for step in steps:
            match step:
                case Block(regions):
                    body += (nest for position in regions for nest in program.regions[position].nests)
                case Repeat():
                    body.append(For(step.counter, step.count, tree(step.body), step.condition, step.source))
                case Branch(scalar, then, otherwise):
                    value, source = _just_stored(scalar, body)
                    body.append(If(_as_bool(value), tree(then), tree(otherwise), source))
                case Define(dim, scalar):
                    body.append(Let(dim, *_just_stored(scalar, body)))
        return tuple(body)

    return tree(program.steps)


def _just_stored(scalar: Buffer, body: Sequence[Statement]) -> tuple[Expr, Source | None]:
    last = body[-1] if body else None
    is_store = isinstance(last, Nest) and last.buffer == scalar and not last.combiner
    if isinstance(last, Nest) and is_store and all(read.buffer != scalar for read in last.reads):
        return last.value, last.source
    return scalar[(0,) * len(scalar.shape)], None


def _as_bool(value: Expr) -> Expr:
    is_widened = isinstance(value, Apply) and value.op is Op.CAST and value.operands[0].dtype is DType.BOOL
    return value.operands[0] if is_widened else cast(value, DType.BOOL)


def _flag_of(counter: Dim) -> Buffer:
    """It is one until something leaves the loop."""
    return Buffer(f"going_{counter.name}", (), DType.I64)


def _breaks_out(body: Iterable[Statement]) -> set[Dim]:
    """The counters of the loops around the body that it may leave."""
    inside = list(walk(body))
    own = {statement.counter for statement in inside if isinstance(statement, For)}
    return {statement.counter for statement in inside if isinstance(statement, Break)} - own


def _always_breaks(body: Body) -> bool:
    branches = (statement for statement in body if isinstance(statement, If))
    return any(isinstance(statement, Break) for statement in body) or any(
        _always_breaks(branch.then) and _always_breaks(branch.otherwise) for branch in branches
    )


def _without_breaks(body: Body, counters: tuple[Dim, ...]) -> Body:
    """A break clears the flag of each loop that it leaves, and what would follow it is skipped."""
    result: list[Statement] = []
    for position, statement in enumerate(body):
        rest = body[position + 1 :]
        if isinstance(statement, Break):
            left = counters[counters.index(statement.counter) :]
            return (*result, *(assign(_flag_of(counter), const(0, DType.I64)) for counter in left))
        if isinstance(statement, If):
            then, otherwise = statement.then, statement.otherwise
            if _always_breaks(then):
                otherwise, rest = otherwise + rest, ()
            elif _always_breaks(otherwise):
                then, rest = then + rest, ()
            then, otherwise = (_without_breaks(arm, counters) for arm in (then, otherwise))
            result.append(replace(statement, then=then, otherwise=otherwise))
        elif isinstance(statement, For):
            result += _loop_without_breaks(statement, counters)
        else:
            result.append(statement)
        if _breaks_out([statement]):
            goes_on = cast(_flag_of(counters[-1])[()], DType.BOOL)
            return (*result, If(goes_on, _without_breaks(rest, counters))) if rest else tuple(result)
    return tuple(result)


def _loop_without_breaks(loop: For, counters: tuple[Dim, ...]) -> Body:
    changed = replace(loop, body=_without_breaks(loop.body, (*counters, loop.counter)))
    if not _breaks_out(loop.body):
        return (changed,)
    flag = _flag_of(loop.counter)
    start = assign(flag, const(1, DType.I64), loop.source)
    return start, changed if loop.count == 1 else replace(changed, condition=flag)
