"""A program while rules edit it. An edit touches only a nest's neighbours, so a sweep takes linear time."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

from doccc.ir.addressing import extents
from doccc.ir.expr import Buffer, Expr, Gather, Load, Space
from doccc.ir.index import Axis
from doccc.ir.nests import Nest, merged_sources
from doccc.ir.operations import Op
from doccc.ir.program import Program, Remark
from doccc.ir.transform import Names, axes_for, define, may_fault, reindex
from doccc.ir.types import DType
from doccc.passes.algebra.constants import Constants
from doccc.passes.algebra.exactness import Exactness
from doccc.passes.algebra.float_range import FLOAT16, FLOAT32, FloatRange
from doccc.passes.inline import is_read_once, with_inlined


class Graph:
    """Nests by the name of their result. One that loses its last reader goes.

    `allows_fp16` says that a later pass may round any float32 factor or result to float16.
    """

    def __init__(self, program: Program, allows_fp16: bool) -> None:
        self._allows_fp16 = allows_fp16
        self._program = program
        self._pinned = program.pinned | program.updated
        self._names = Names(program)
        self._nests: dict[str, Nest] = {}
        self._readers: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self._waiting: deque[str] = deque()
        self._remarks: list[Remark] = []
        self.constants = Constants(program.constants, self._names)
        self.exactness = Exactness(self.constants)
        for nest in program.nests:
            self.update(nest)
            self.exactness.record(nest)

    def __getitem__(self, name: str) -> Nest:
        return self._nests[name]

    def sweep(self) -> Iterator[Nest]:
        """Each nest as it is when its turn comes, then those that were added meanwhile."""
        self._waiting = deque(self._nests)
        while self._waiting:
            if (nest := self._nests.get(self._waiting.popleft())) and not nest.update:
                yield nest

    def producer(self, value: Expr) -> Nest | None:
        """No rule can see through an update, so its result has no producer here."""
        nest = self._nests.get(value.buffer.name) if isinstance(value, Load | Gather) else None
        return None if nest and nest.update else nest

    def readers(self, nest: Nest) -> list[Nest]:
        return [self._nests[name] for name in self._readers[nest.buffer.name]]

    def is_pinned(self, nest: Nest) -> bool:
        return nest.buffer.name in self._pinned

    def is_table(self, nest: Nest) -> bool:
        """Whether a gather reads its result, which must then stay in memory."""
        reads = (read for reader in self.readers(nest) for read in reader.reads)
        return any(isinstance(read, Gather) and read.buffer.name == nest.buffer.name for read in reads)

    def private_producer(self, value: Expr) -> Nest | None:
        """The nest that `value` loads from, if a rule may compute that in its place and so be rid of it."""
        if not isinstance(value, Load) or not (nest := self.producer(value)) or self.is_pinned(nest):
            return None
        if nest.primitive:
            return None
        is_shared = len(self._readers[nest.buffer.name]) > 1
        return None if is_shared or (value.guard and may_fault(nest)) else nest

    def is_epilogue(self, nest: Nest, data: Load) -> bool:
        """Whether a map can run in the kernel that computes `data`, where cheap arithmetic costs nothing."""
        return self.producer(data) is not None and data.buffer.size == nest.buffer.size

    def may_narrow(self, buffer: Buffer) -> bool:
        """Whether a later pass may round its values to float16, where the model does not."""
        return self._allows_fp16 and buffer.dtype is DType.F32

    def range_of(self, *buffers: Buffer) -> FloatRange:
        """The narrowest range that the values of any of these buffers may be rounded to."""
        is_narrow = any(buffer.dtype is DType.F16 or self.may_narrow(buffer) for buffer in buffers)
        return FLOAT16 if is_narrow else FLOAT32

    def may_overflow_if_stored(self, sums: Buffer, operand: Expr) -> bool:
        """Whether sums that never left their kernel would be stored as float16, though they may be huge.

        Sums of raw values are often beyond that range until their epilogue has centred or scaled them.
        """
        return self.may_narrow(sums) and not self.exactness.is_rounded(operand)

    def add(
        self,
        axes: Sequence[Axis],
        value: Expr,
        origins: Sequence[Nest],
        dtype: DType | None = None,
        over: Sequence[Axis] = (),
        combiner: Op = Op.ADD,
    ) -> Buffer:
        """A new nest, which stands for part of `origins`. A later edit must give it a reader.

        A sum of products may use tf32 or int8 only if all those that it stands for may.
        """
        name, sources = self._names.fresh("a"), merged_sources(origins)
        nest = define(name, axes, value, Space.GLOBAL, dtype, over, combiner, sources)
        products = [origin for origin in origins if origin.sums_products]
        if nest.sums_products and products:
            nest = replace(nest, allows_tf32=all(origin.allows_tf32 for origin in products))
            nest = replace(nest, allows_int8=all(origin.allows_int8 for origin in products))
        self.exactness.record(nest)
        named, reduced = axes_for(extents(axes)), axes_for(extents(over), "r")
        self.update(reindex(nest, dict(zip(nest.all_axes, named + reduced, strict=True)), named, reduced))
        self._waiting.append(name)
        return nest.buffer

    def update(self, nest: Nest) -> None:
        """Puts `nest` in place of the one with the same result."""
        name = nest.buffer.name
        old = self._nests.get(name)
        self._nests[name] = nest
        for read in nest.reads:
            self._readers[read.buffer.name][name] = None
        if old:
            self._release(name, _inputs(old) - _inputs(nest))

    def redefine(self, nest: Nest, value: Expr) -> None:
        """Makes `nest` a map. That is inlined where it repeats no work, so later rules see through it."""
        nest = replace(nest, value=value, over=(), combiner=None, allows_tf32=False, allows_int8=False)
        self.update(nest)
        if self.is_pinned(nest) or self.is_table(nest):
            return
        readers, name = self.readers(nest), nest.buffer.name
        if isinstance(value, Load) or (len(readers) == 1 and is_read_once(nest, readers[0])):
            for reader in readers:
                self.update(with_inlined(reader, {name: nest}))

    def remark(self, nest: Nest, message: str, kind: Literal["passed", "analysis"] = "passed") -> None:
        self._remarks.append(Remark(kind, "algebra", message, nest.source))

    def refuse(self, nest: Nest, rewrite: str, reason: str) -> None:
        """Says that a rewrite would have paid, but might have changed the answer."""
        self._remarks.append(Remark("missed", "algebra", f"{rewrite}: {reason}", nest.source))

    def program(self) -> Program:
        """The nests in their old order, with each new one just before its first reader."""
        ordered: dict[str, Nest] = {}
        stack = list(reversed(self._nests.values()))
        while stack:
            producers = (self._nests.get(read.buffer.name) for read in stack[-1].reads)
            missing = [nest for nest in producers if nest and nest.buffer.name not in ordered]
            if missing:
                stack.extend(reversed(missing))
            else:
                ordered.setdefault(stack[-1].buffer.name, stack.pop())
        return self._program.with_nests(ordered.values(), self.constants.arrays, self._remarks)

    def _release(self, reader: str, inputs: set[str]) -> None:
        edges = [(reader, name) for name in inputs]
        while edges:
            reader, name = edges.pop()
            del self._readers[name][reader]
            if name in self._nests and not self._readers[name] and not self.is_pinned(self._nests[name]):
                edges.extend((name, other) for other in _inputs(self._nests.pop(name)))


def _inputs(nest: Nest) -> set[str]:
    return {read.buffer.name for read in nest.reads}
