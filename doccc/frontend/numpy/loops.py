"""Traces a `for` or a `while` into a loop of the IR.

The body is traced until the forms of the variables that it carries have settled, as when a sum starts at the
int 0 and then becomes a float. Arrays that only trade names are not copied: the body is repeated until each
has its own name again. If a variable changes its kind, the first iteration is traced apart (it is peeled).
"""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial

from doccc.errors import InputError
from doccc.frontend.numpy.assumptions import RetryError
from doccc.frontend.numpy.builder import Builder, PathEndsError
from doccc.frontend.numpy.frames import Block, Flow
from doccc.frontend.numpy.joins import References, ambiguous_write, freeze
from doccc.frontend.numpy.liveness import names_assigned, names_reshaped
from doccc.frontend.numpy.places import OpenFor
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
from doccc.frontend.numpy.values import BOOL, Array, Either, Scalar, Value, are_same, described, leaves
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


class Loop:
    """`errors` is the trace's list, from which those of a pass that is given up are taken out again."""

    def __init__(self, flow: Flow, node: ast.For | ast.While, parts: Parts, errors: list[str]) -> None:
        self._flow, self._b, self._frame = flow, flow.b, flow.frame
        self._node, self._parts, self._errors = node, parts, errors
        self._live = self._frame.liveness.at_head[node]
        self._carried = sorted((names_assigned(node) | names_reshaped(node)) & self._live)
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
        start, before, homes = b.place, dict(frame.variables), frame.homes
        position, error_count, time = len(start.statements), len(self._errors), b.now()
        seen = {name: [before.get(name, UNDEFINED)] for name in self._carried}
        forms, period = self._forms(seen), 1
        for attempt in range(_MOST_PASSES):
            steps = (count - first) // period if self._parts.series else UNBOUNDED
            slots, entered = self._filled_slots(forms), b.now()
            ends = self._trace_body(slots, steps, lambda k: [first + k * period + n for n in range(period)])  # noqa: B023
            if ends is not None and not attempt and (found := _period(before, ends, self._carried)) > 1:
                period = found
            else:
                for name in self._carried if ends is not None else ():
                    seen[name].append((ends or {}).get(name, UNDEFINED))
                inner, b.place = b.place, start
                forms, earlier = self._forms(seen), forms
                if forms == earlier:
                    b.place = inner
                    break
            del start.statements[position:], self._errors[error_count:]
            self._flow.forget_jumps_since(time)
            b.place, frame.variables, frame.homes = start, dict(before), homes
            self._forget_contents()
        else:
            growing = next(name for name in forms if forms[name] != earlier[name])
            b.assumptions.make_known([self._node] if self._parts.series else [])
            raise InputError(f"{growing!r} grows in each iteration: make it at its full size, and fill it")
        if ends is not None:
            self._store(slots, entered)
        b.place = start
        if not self._parts.series:
            raise PathEndsError
        is_joined_next = bool(self._exit.jumps) and not self._node.orelse and period == 1
        frame.variables = before
        self._load(slots, is_joined_next)
        for left in range(period - 1):
            self._remaining_iteration(first + steps * period + left, first, count)

    def _remaining_iteration(self, number: Index, first: int, count: Index) -> None:
        """One of those that do not make up a whole period."""
        if not self._b.facts.proves(count - first):
            self._leave_unless(holds([count - first]))
        self._iteration_if_left(number, count)

    def _forms(self, seen: Mapping[str, list[Value]]) -> dict[str, Form]:
        forms = {}
        for name, values in seen.items():
            form = form_of(values, self._b.place.dims, keeps_numbers=False)
            if form is None:
                kinds = dict.fromkeys(described(value) for value in values if value is not UNDEFINED)
                raise self._peeling(
                    InputError(f"{name!r} changes between {' and '.join(kinds)} in this loop")
                )
            forms[name] = form
        return forms

    def _peeling(self, otherwise: Exception) -> Exception:
        peeled = self._b.assumptions.peeled
        if self._node in peeled:
            return otherwise
        peeled.add(self._node)
        return RetryError()

    def _filled_slots(self, forms: Mapping[str, Form]) -> dict[str, Slot]:
        slots: dict[str, Slot] = {}
        for name, form in forms.items():
            home = self._frame.homes.get(name)
            slots[name] = home if home and home.form == form else slot_for(self._b, form, {self._node})
        self._frame.homes = self._frame.homes | {n: s for n, s in slots.items() if isinstance(s, NumberSlot)}
        self._store(slots, self._b.now())
        return slots

    def _trace_body(
        self, slots: Mapping[str, Slot], steps: Index, numbers: Callable[[Index], list[Index]]
    ) -> dict[str, Value] | None:
        """The variables at the end of the body, if any path gets there."""
        b = self._b
        counter = b.new_dim("step", 0, max(upper(steps) - 1, 0), [self._node])
        body = b.place.loop_body(counter, steps)
        b.add(OpenFor(counter, steps, body.statements, b.source))
        b.place = body
        self._forget_contents()
        self._load(slots)
        with suppress(PathEndsError):
            for number in numbers(counter):
                self._iteration(number)
            return self._frame.variables
        return None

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
                    raise self._peeling(ambiguous_write())
                freeze(slot, original, lambda: self._peeling(ambiguous_write()))
        _store_together(b, slots, values)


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
