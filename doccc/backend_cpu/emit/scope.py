"""Nested C++ blocks that stay open to their inner ones, so that values can be hoisted."""

import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager

from doccc.backend_cpu.lanes import conditions_at, least, limits_of
from doccc.codegen.c_index import c_index
from doccc.codegen.faults import FaultWords
from doccc.ir.addressing import Guard
from doccc.ir.index import Axis, Binary, Dim, Index, terms_of


class Scope:
    """A block's text joins its parent's when it closes. Until then, lines given to the parent go before it.

    `known` names what has been computed here. Nothing that reads memory may move out of a `fence`.
    """

    def __init__(
        self,
        dims: Mapping[Dim, int],
        parent: "Scope | None" = None,
        axes: Iterable[Axis] = (),
        fence: bool = True,
    ) -> None:
        self.dims = dims
        self.parent = parent
        self.axes = frozenset(axes)
        self.fence = fence
        self.lines: list[str] = []
        self.known: dict[Hashable, str] = {}
        self.fault_words: FaultWords = parent.fault_words if parent else FaultWords()
        self._counter: Iterator[int] = parent._counter if parent else itertools.count()

    def line(self, text: str) -> None:
        self.lines.append(text)

    def fresh(self) -> str:
        return f"t{next(self._counter)}"

    def define(self, text: str, c_type: str = "const auto") -> str:
        name = self.fresh()
        self.line(f"{c_type} {name} = {text};")
        return name

    @contextmanager
    def block(
        self, head: str, axes: Iterable[Axis] = (), fence: bool = True, end: str = "}"
    ) -> Iterator["Scope"]:
        inner = Scope(self.dims, self, axes, fence)
        yield inner
        self.lines += [*f"{head} {{".lstrip().split("\n"), *(f"  {line}" for line in inner.lines), end]

    @contextmanager
    def provided(self, guard: Guard) -> Iterator["Scope"]:
        if not guard:
            yield self
            return
        with self.block(f"if ({self.guard(guard)})") as inner:
            yield inner

    @contextmanager
    def loop(
        self, axis: Axis, end: Index, step: int = 1, fence: bool = True, unroll: int = 0, start: Index = 0
    ) -> Iterator["Scope"]:
        name = self.name_of(axis)
        advance = f"++{name}" if step == 1 else f"{name} += {step}"
        head = f"for (int64_t {name} = {self.index(start)}; {name} < {self.index(end)}; {advance})"
        with self.block(f"#pragma GCC unroll {unroll}\n{head}" if unroll else head, [axis], fence) as inner:
            yield inner

    def home(self, axes: Set[Axis], reads_memory: bool = True) -> "Scope":
        """The outermost block in which something that depends on `axes` can be computed."""
        scope = self
        while scope.parent and not (scope.axes & axes or (scope.fence and reads_memory)):
            scope = scope.parent
        return scope

    def name_of(self, atom: Axis | Dim) -> str:
        return f"dims[{self.dims[atom]}]" if isinstance(atom, Dim) else atom.name

    def index(self, index: Index) -> str:
        """Its quotients, remainders and extremes become variables."""
        text = ""
        for monomial, coefficient in terms_of(index).items():
            factors = [
                self._variable(a) if isinstance(a, Binary) else c_index(a, self.name_of) for a in monomial
            ]
            if abs(coefficient) != 1 or not factors:
                factors.append(str(abs(coefficient)))
            text += (" - " if coefficient < 0 else " + ") + " * ".join(factors)
        return "-" + text[3:] if text.startswith(" - ") else text[3:] or "0"

    def guard(self, guard: Iterable[Index]) -> str:
        return " && ".join(f"{self.index(condition)} >= 0" for condition in guard) or "true"

    def _variable(self, atom: Binary) -> str:
        home = self.home(atom.axes, reads_memory=False)
        if atom not in home.known:
            home.known[atom] = home.define(c_index(atom, self.name_of), "const int64_t")
        return home.known[atom]


@contextmanager
def loops(
    scope: Scope, axes: Sequence[Axis], guard: Guard, inner: Sequence[Axis] = (), unroll: int = 0
) -> Iterator[Scope]:
    """Scalar loops over the points of `axes` at which the guard holds. The caller opens the `inner` loops.

    Loops with a fixed extent of at most `unroll` are unrolled.
    """
    if not axes:
        yield scope
        return
    axis, *rest = axes
    ends, others = limits_of(axis, conditions_at(axis, (*rest, *inner), guard))
    end = least(ends)
    times = end if isinstance(end, int) and end <= unroll else 0
    with (
        scope.loop(axis, end, fence=len(ends) > 1, unroll=times) as body,
        body.provided(others) as body,
        loops(body, rest, guard, inner, unroll) as body,
    ):
        yield body
