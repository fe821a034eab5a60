"""Traces a `for` or a `while` into a loop of the IR.

The body is traced until the forms of the variables that it carries have settled, as when a sum starts at the
int 0 and then becomes a float. Arrays that only trade names are not copied: the body is repeated until each
has its own name again. If a variable changes its kind, the first iteration is traced apart (it is peeled).
Other arrays pass through slots, unless that copy would show: see states.py.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial

from doccc.errors import InputError
from doccc.frontend.numpy.assumptions import RetryError
from doccc.frontend.numpy.builder import Builder, PathEndsError
from doccc.frontend.numpy.frames import Block, Flow
from doccc.frontend.numpy.joins import Edge, References, ambiguous_write, freeze
from doccc.frontend.numpy.liveness import flag_of, names_assigned, names_reshaped
from doccc.frontend.numpy.places import OpenFor, OpenIf
from doccc.frontend.numpy.series import MOST_UNROLLED, Series, unrolled_count
from doccc.frontend.numpy.slots import (
    UNDEFINED,
    ArraySlot,
    Form,
    NumberSlot,
    Slot,
    copies_in,
    form_of,
    single_slots,
    slot_for,
)
from doccc.frontend.numpy.states import States
from doccc.frontend.numpy.values import BOOL, Array, Either, Scalar, Value, are_same, described, leaves
from doccc.frontend.ops import scalar
from doccc.ir.expr import Const, Expr, holds
from doccc.ir.imperative import UNBOUNDED
from doccc.ir.index import Index, upper

_MOST_PASSES = 8
_LONGEST_PERIOD = 6


@dataclass(frozen=True)
class Parts:
    """How to trace a loop. A `while` has a `test`, and a `for` has a `series` and a target to `bind`."""

    body: Callable[[], None]
    otherwise: Callable[[], None]
    test: Callable[[], Expr] | None = None
    series: Series | None = None
    bind: Callable[[Value], None] = lambda _: None


@dataclass(frozen=True)
class _Pass:
    """One trace of a loop's body, from the time `entered`. It lacks the stores to the slots at its `ends`."""

    slots: Mapping[str, Slot]
    states: States | None
    entered: int
    ends: list[Edge] = field(default_factory=list)


class Loop:
    """`errors` is the trace's list, from which those of a pass that is given up are taken out again."""

    def __init__(self, flow: Flow, node: ast.For | ast.While, parts: Parts, errors: list[str]) -> None:
        self._flow, self._b, self._frame = flow, flow.b, flow.frame
        self._node, self._parts, self._errors = node, parts, errors
        self._live = self._frame.liveness.at_head[node]
        assigned = names_assigned(node)
        flags = {flag for flag in map(flag_of, assigned) if self._frame.variables.get(flag) is not True}
        self._carried = sorted((assigned | flags | names_reshaped(node)) & self._live)
        self._exit = Block(self._frame.liveness.after[node])
        self._exhausted = Block(self._live) if node.orelse else self._exit

    def trace(self) -> None:
        homes, flow = self._frame.homes, self._flow
        try:
            with flow.inside(self._exit):
                with flow.inside(self._exhausted) if self._node.orelse else nullcontext():
                    self._iterations()
                self._parts.otherwise()
        finally:
            self._frame.homes = homes

    def _iterations(self) -> None:
        series, assumptions = self._parts.series, self._b.assumptions
        count = series.count if series else UNBOUNDED
        if series and (self._node in assumptions.unrolled or series.is_listed or count == 1):
            for number in range(unrolled_count(self._b, series)):
                self._iteration(number)
                series.check_lengths()
        elif self._node in assumptions.unrolled:
            for number in range(MOST_UNROLLED + 1):
                self._iteration(number)
            raise InputError(
                f"this loop must be unrolled, but has more than the limit of {MOST_UNROLLED} steps"
            )
        elif self._node in assumptions.peeled:
            self._b.assume(count - 1)
            self._iteration_if_left(0, count)
            self._rolled(1, count)
        else:
            self._rolled(0, count)

    def _iteration(self, number: Index) -> None:
        flow, parts = self._flow, self._parts
        if parts.test:
            goes_on = parts.test()
            if self._node in self._b.assumptions.unrolled and not isinstance(goes_on, Const):
                self._b.need_known(
                    Scalar(goes_on, BOOL), "this loop decides a shape or a list, so its length"
                )
            self._leave_unless(goes_on)
        with flow.inside(Block(self._live)) as continued:
            self._frame.loops.append((self._exit, continued))
            try:
                if parts.series:
                    parts.bind(parts.series.item(number))
                parts.body()
            finally:
                self._frame.loops.pop()

    def _iteration_if_left(self, number: Index, count: Index) -> None:
        if not self._b.facts.proves(count - 1 - number):
            self._leave_unless(holds([count - 1 - number]))
        self._iteration(number)

    def _leave_unless(self, condition: Expr) -> None:
        leave = partial(self._flow.jump, self._exhausted)
        self._flow.branch(condition, lambda: None, leave, frozenset(self._frame.variables))

    def _rolled(self, first: int, count: Index) -> None:
        """The iterations from `first` on."""
        b, frame = self._b, self._frame
        if b.facts.proves(first - count):
            return
        before = frame.variables
        is_tracked = self._node in b.assumptions.tracked
        tracked = [name for name in self._carried if is_tracked and _has_arrays(before.get(name))]
        seen = {name: [before.get(name, UNDEFINED)] for name in self._carried if name not in tracked}
        forms, period = self._forms(seen), 1
        for attempt in range(_MOST_PASSES):
            undo = self._checkpoint()
            steps = (count - first) // period if self._parts.series else UNBOUNDED
            done = self._trace_pass(forms, tracked, steps, first, period)
            if not (attempt or tracked) and done.ends:
                period = _period(before, done.ends[0].variables, self._carried)
            if attempt or period == 1:
                for name, values in seen.items():
                    values += (end.variables.get(name, UNDEFINED) for end in done.ends)
                forms, earlier = self._forms(seen), forms
                if forms == earlier:
                    break
            undo()
        else:
            growing = next(name for name in forms if forms[name] != earlier[name])
            b.assumptions.make_known([self._node] if self._parts.series else [])
            raise InputError(f"{growing!r} grows in each iteration: make it at its full size, and fill it")
        self._close(done, before, is_last=period == 1)
        for left in range(period - 1):
            if not b.facts.proves(count - first):
                self._leave_unless(holds([count - first]))
            self._iteration_if_left(first + steps * period + left, count)

    def _checkpoint(self) -> Callable[[], None]:
        """The result takes back whatever has been traced since."""
        b, frame = self._b, self._frame
        start, variables, homes = b.place, dict(frame.variables), frame.homes
        position, error_count, time = len(start.statements), len(self._errors), b.now()

        def undo() -> None:
            del start.statements[position:], self._errors[error_count:]
            self._flow.forget_jumps_since(time)
            b.place, frame.variables, frame.homes = start, variables, homes
            self._forget_contents()

        return undo

    def _forms(self, seen: Mapping[str, list[Value]]) -> dict[str, Form]:
        forms = {}
        for name, values in seen.items():
            form = form_of(values, self._b.place.dims, keeps_numbers=False)
            if form is None and self._node not in self._b.assumptions.peeled:
                self._b.assumptions.peeled.add(self._node)
                raise RetryError
            if form is None:
                kinds = dict.fromkeys(described(value) for value in values if value is not UNDEFINED)
                raise InputError(f"{name!r} changes between {' and '.join(kinds)} in this loop")
            forms[name] = form
        return forms

    def _on_write_to_copy(self) -> Exception:
        """Mostly an array has a second name only at first. If peeling does not help, states are tracked."""
        assumptions = self._b.assumptions
        if self._node in assumptions.tracked:
            return ambiguous_write()
        if self._node in assumptions.peeled:
            assumptions.tracked.add(self._node)
        assumptions.peeled ^= {self._node}
        return RetryError()

    def _trace_pass(
        self, forms: Mapping[str, Form], tracked: list[str], steps: Index, first: int, period: int
    ) -> _Pass:
        """It leaves the builder after the loop."""
        b, frame = self._b, self._frame
        slots = {name: _slot_for(b, form, frame.homes.get(name), self._node) for name, form in forms.items()}
        frame.homes = frame.homes | {name: s for name, s in slots.items() if isinstance(s, NumberSlot)}
        self._store(slots, b.now())
        if states := States(b, tracked) if tracked else None:
            states.store(frame.variables)
        done, start = _Pass(slots, states, b.now()), b.place
        counter = b.new_dim("step", 0, max(upper(steps) - 1, 0), [self._node])
        b.place = start.loop_body(counter, steps)
        start.statements.append(OpenFor(counter, steps, b.place.statements, b.source))
        self._forget_contents()
        self._load(slots)
        for _ in self._in_each_state(states) if states else [None]:
            with suppress(PathEndsError):
                for number in range(period):
                    self._iteration(first + counter * period + number)
                if states:
                    states.store(frame.variables)
                done.ends.append(self._flow.edge(self._live))
        b.place = start
        return done

    def _in_each_state(self, states: States) -> Iterator[None]:
        b, head = self._b, self._frame.variables
        choice, start = states.current(), b.place
        for number, state in enumerate(states.found):  # The list grows meanwhile.
            b.place, self._frame.variables = start.arm(), head | state
            start.statements.append(OpenIf(scalar.equal(choice, number), b.place.statements, [], b.source))
            self._forget_contents()
            yield

    def _close(self, done: _Pass, before: dict[str, Value], is_last: bool) -> None:
        """Adds the stores at the body's ends, and the loads after the loop."""
        b, frame, after = self._b, self._frame, self._b.place
        for end in done.ends:
            b.place, frame.variables = end.place, end.variables
            if done.states:
                self._forget_contents()
            self._store(done.slots, done.entered)
        b.place, frame.variables = after, before
        if not self._parts.series:
            raise PathEndsError
        self._load(done.slots, is_joined_next=is_last and bool(self._exit.jumps) and not self._node.orelse)
        frame.variables |= done.states.variables() if done.states else {}

    def _forget_contents(self) -> None:
        for home in self._frame.homes.values():
            home.holding = None

    def _load(self, slots: Mapping[str, Slot], is_joined_next: bool = False) -> None:
        """A join stores each number in its home, so one that lies there need not be taken out first."""
        variables = dict(self._frame.variables)
        for name, slot in slots.items():
            variables[name] = (
                slot.contents if is_joined_next and isinstance(slot, NumberSlot) else slot.load(self._b)
            )
        self._frame.variables = {name: value for name, value in variables.items() if value is not UNDEFINED}

    def _store(self, slots: Mapping[str, Slot], since: int) -> None:
        """Stores all the variables at once. Writes after the time `since` also run after these copies."""
        b = self._b
        values = self._flow.edge(self._live).variables
        references = References([*values.values(), *self._flow.outer_values])
        for name, own in slots.items():
            for slot, original in copies_in(own, values.get(name)):
                if references.is_only(original) and not original.storage.on_write:
                    continue
                if (
                    slot.array.storage.written > since
                    or original.storage.created < since < original.storage.written
                ):
                    raise self._on_write_to_copy()
                freeze(slot, original, self._on_write_to_copy)
        _store_together(b, slots, values)


def _slot_for(b: Builder, form: Form, home: NumberSlot | None, loop: ast.AST) -> Slot:
    return home if home and home.form == form else slot_for(b, form, {loop})


def _has_arrays(value: Value) -> bool:
    return any(isinstance(leaf, Array) for leaf in leaves(value))


def _store_together(b: Builder, slots: Mapping[str, Slot], values: Mapping[str, Value]) -> None:
    """No slot is overwritten while another must still copy from it. A cycle is broken by one more copy."""
    pending = [
        copy for name, slot in slots.items() for copy in single_slots(slot, values.get(name, UNDEFINED))
    ]

    def is_needed(slot: Slot) -> bool:
        sources = (x for other, value in pending if other is not slot for x in leaves(value))
        return isinstance(slot, ArraySlot) and any(
            isinstance(x, Array) and x.storage is slot.array.storage for x in sources
        )

    while pending:
        free = next((n for n, (slot, _) in enumerate(pending) if not is_needed(slot)), None)
        if free is None:
            pending = [(slot, _copied(b, value)) for slot, value in pending]
        else:
            slot, value = pending.pop(free)
            slot.store(b, value)


def _copied(b: Builder, value: Value) -> Value:
    if isinstance(value, Either):
        return Either(value.choice, tuple(_copied(b, option) for option in value.options))
    return b.copy(value) if isinstance(value, Array) else value


def _period(before: Mapping[str, Value], after: Mapping[str, Value], names: list[str]) -> int:
    """After how many iterations the arrays have their own names again, if they trade them; or else 1."""
    arrays = [name for name in names if isinstance(before.get(name), Array)]
    sources = {
        name: next((n for n in arrays if are_same(after.get(name), before[n])), None) for name in arrays
    }
    period = 1
    for name in (name for name in arrays if sources[name]):
        chain = [name]
        while (source := sources[chain[-1]]) and source not in chain:
            chain.append(source)
        if source != name:
            return 1
        period = math.lcm(period, len(chain))
    return period if period <= _LONGEST_PERIOD else 1
