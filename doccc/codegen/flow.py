"""Prints a program's control as the doccc::Flow of doccc/flow.h.

It is a coroutine: plain loops and branches, which return at each step and are entered again by a case label.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby

from doccc.codegen.c_index import c_index
from doccc.codegen.c_text import Writer
from doccc.codegen.launches import Launch
from doccc.codegen.memory import MemoryPlan
from doccc.ir.buckets import ShapeBucket, index_of
from doccc.ir.control import Block, Branch, Define, Repeat, Step
from doccc.ir.expr import Buffer
from doccc.ir.index import Index
from doccc.ir.program import Program


def print_flow(
    out: Writer, name: str, program: Program, launches: Sequence[Launch], memory: MemoryPlan
) -> str:
    """Prints what the flow points to, under symbols that start with `name`, and gives its initializer."""
    printer = _Printer(out, program, launches)
    with out.block(f"static int {name}_after(int done, int64_t scalar, int64_t* dims)"):
        with out.block("switch (done)"):
            out.line("default: return done + 1;")
            out.line("case doccc::Flow::kStart:;")
            printer.steps(program.steps)
        out.line("return doccc::Flow::kEnd;")
    slots = [memory.places[scalar.name].offset for scalar in printer.scalars]
    out.line(f"static const int {name}_scalars[] = {{{', '.join(map(str, slots)) or 0}}};")
    is_straight = "false" if program.control else "true"
    return f"{{{name}_after, {len(launches)}, {name}_scalars, {len(slots)}, {is_straight}}}"


def c_within(sizes: ShapeBucket, c_index: Callable[[Index], str]) -> str:
    """Whether the dimensions lie in the bucket."""
    values = ((low, c_index(index_of(factors)), high) for factors, low, high in sizes)
    return " && ".join(f"{low} <= {value} && {value} <= {high}" for low, value, high in values) or "true"


class _Printer:
    def __init__(self, out: Writer, program: Program, launches: Sequence[Launch]) -> None:
        self.scalars: list[Buffer] = []
        self._out = out
        self._dims = program.signature.all_dims
        self._launches = launches

    def steps(self, steps: Iterable[Step]) -> None:
        out = self._out
        for step in steps:
            match step:
                case Block(regions):
                    self._block(regions)
                case Repeat():
                    self._repeat(step)
                case Branch(condition, then, otherwise):
                    self._read(condition)
                    with out.block("if (scalar)"):
                        self.steps(then)
                    with out.block("else"):
                        self.steps(otherwise)
                case Define(dim, scalar):
                    self._read(scalar)
                    nearest = f"doccc::smaller(doccc::larger(scalar, {dim.low}), {dim.high})"
                    out.line(f"{self._index(dim)} = {nearest};")

    def _block(self, regions: range) -> None:
        own = (n for n, launch in enumerate(self._launches) if launch.region in regions)
        for sizes, run in groupby(own, lambda n: self._launches[n].sizes):
            numbers = list(run)
            line = f"return {numbers[0]}; case {numbers[-1]}:;"
            self._out.line(f"if ({c_within(sizes, self._index)}) {{ {line} }}" if sizes else line)

    def _repeat(self, step: Repeat) -> None:
        counter = self._index(step.counter)
        with self._out.block(f"for ({counter} = 0; {counter} < {self._index(step.count)}; ++{counter})"):
            if step.condition:
                self._read(step.condition)
                self._out.line("if (!scalar) break;")
            self.steps(step.body)
        if step.trips:
            self._out.line(f"{self._index(step.trips)} = {counter};")

    def _read(self, scalar: Buffer) -> None:
        number = len(self._launches) + len(self.scalars)
        self.scalars.append(scalar)
        self._out.line(f"return {number}; case {number}:;")

    def _index(self, index: Index) -> str:
        return c_index(index, lambda dim: f"dims[{self._dims.index(dim)}]")
