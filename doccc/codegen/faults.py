"""Traces a fault at run time back to the node and the inputs that led to it.

Each test that a kernel makes of its data has a fault word of its own. Equal regions share one kernel, so a
word says nothing by itself: a library numbers the tests of all its launches, and those are its checks.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from doccc.codegen.c_text import c_call
from doccc.codegen.launches import Kernel, Launch
from doccc.ir.expr import Apply, Buffer, Expr, Gather
from doccc.ir.index import Index
from doccc.ir.lineage import Lineage
from doccc.ir.nests import Source
from doccc.ir.operations import Op, is_checked
from doccc.ir.program import Program
from doccc.ir.traversal import accesses, postorder

_MOST_NAMES = 4


@dataclass(frozen=True)
class Test:
    """An operation that can fault, or else a gather with its `limit`, and the buffers that decide it."""

    op: Op | None
    limit: Index | None
    reads: frozenset[Buffer]


@dataclass(frozen=True)
class Check:
    """A test in one region, with the names of the model's inputs that decide it."""

    region: int
    op: Op | None
    limit: Index | None
    inputs: tuple[str, ...]
    complaint: str | None = None


class FaultWords:
    """Numbers one kernel's tests as they are printed. Kernels name their first fault word `fault`."""

    def __init__(self) -> None:
        self._numbers: dict[Test, int] = {}

    @property
    def tests(self) -> tuple[Test, ...]:
        return tuple(self._numbers)

    def address(self, node: Apply | Gather) -> str:
        number = self._numbers.setdefault(_test_of(node), len(self._numbers))
        return f"fault + {number}" if number else "fault"

    def call(self, node: Apply, operands: list[str]) -> str:
        """The C++ for an operation. One that is checked also takes a word, or null if it cannot fault."""
        if is_checked(node.op, node.dtype):
            operands = [*operands, self.address(node) if node.can_fault else "nullptr"]
        return c_call(node, operands)


class Checks:
    """The checks of all of a library's plans, in the order of their launches."""

    def __init__(self) -> None:
        self.all: list[Check] = []

    def add(
        self, program: Program, launches: Iterable[Launch], tests: Mapping[Kernel, Sequence[Test]]
    ) -> list[range]:
        """The numbers of each launch's checks."""
        lineage, numbers = Lineage(program), []
        for launch in launches:
            first = len(self.all)
            pairs = zip(launch.kernel.parameters, launch.arguments, strict=True)
            arguments = {parameter.name: argument for parameter, argument in pairs}
            for test in tests[launch.kernel]:
                reads = (arguments.get(buffer.name, buffer) for buffer in test.reads)
                inputs = lineage.inputs_behind(reads, launch.region)
                self.all.append(Check(launch.region, test.op, test.limit, inputs))
            numbers.append(range(first, len(self.all)))
        return numbers

    def numbered(self, numbers: Iterable[range]) -> list[Check]:
        return [self.all[number] for each in numbers for number in each]


class FaultingNodes:
    """What each of the model's nodes tests. It is noted at import, before fusion mixes the nodes together."""

    def __init__(self, imported: Program) -> None:
        lineage = Lineage(imported)
        self._checks: defaultdict[Source, list[Check]] = defaultdict(list)
        for position, region in enumerate(imported.regions):
            for nest in region.nests:
                for test in _tests_in(nest.value):
                    if nest.source:
                        inputs = lineage.inputs_behind(test.reads, position)
                        check = Check(position, test.op, test.limit, inputs, nest.source.complaint)
                        self._checks[nest.source].append(check)

    def place_of(self, check: Check, program: Program) -> str:
        """The end of the check's error message. `program` is the one that was scheduled."""
        region = program.regions[check.region]
        nodes = self._likeliest(check, region.sources)
        place = f"at node {_listed(map(_spelled, nodes))}" if nodes else f"in {region.title(check.region)}"
        if check.inputs:
            place += f", on values from input {_listed(map(repr, check.inputs))}"
        alike = [own for node in nodes for own in self._checks[node] if own.op is check.op]
        likeliest = [own for own in alike if own.inputs == check.inputs] or alike
        complaints = dict.fromkeys(own.complaint for own in likeliest if own.complaint)
        return f" {place}: {_listed(complaints)}" if complaints else f" {place}"

    def _likeliest(self, check: Check, sources: Iterable[Source]) -> list[Source]:
        """Passes may have changed a test's inputs or its limit, so the nodes that agree on most are taken."""
        agreement: dict[Source, tuple[bool, bool]] = {}
        for source in sources:
            if alike := [own for own in self._checks.get(source, ()) if own.op is check.op]:
                agreement[source] = max(
                    (own.inputs == check.inputs, own.limit == check.limit) for own in alike
                )
        best = max(agreement.values(), default=None)
        return [source for source in agreement if agreement[source] == best]


def _tests_in(value: Expr) -> list[Test]:
    return [
        _test_of(node)
        for node in postorder(value)
        if isinstance(node, Gather) or (isinstance(node, Apply) and node.can_fault)
    ]


def _test_of(node: Apply | Gather) -> Test:
    if isinstance(node, Gather):
        return Test(None, node.limit, _buffers_in(node.position))
    tested = node.operands[1:] if node.op in (Op.DIV, Op.REM) else node.operands
    return Test(node.op, None, _buffers_in(*tested))


def _buffers_in(*values: Expr) -> frozenset[Buffer]:
    return frozenset(access.buffer for access in accesses(*values))


def _spelled(source: Source) -> str:
    line = f" ({source.file}:{source.line})" if source.file and source.line else ""
    return f"{source.names[-1]!r}{line}"


def _listed(names: Iterable[str]) -> str:
    listed = list(names)
    if len(listed) > _MOST_NAMES:
        listed[_MOST_NAMES - 1 :] = [f"{len(listed) - _MOST_NAMES + 1} others"]
    return " or ".join(listed)
