"""The statements of a trace while they may still grow, and the places at which the next one can go."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from doccc.analysis.facts import Facts
from doccc.ir.expr import Expr
from doccc.ir.imperative import Body, Break, For, If, Let, Statement, walk
from doccc.ir.index import Dim, Index
from doccc.ir.nests import Nest, Source


@dataclass(eq=False)
class OpenIf:
    condition: Expr
    then: list[Draft]
    otherwise: list[Draft]
    source: Source | None


@dataclass(eq=False)
class OpenFor:
    counter: Dim
    count: Index
    body: list[Draft]
    source: Source | None


@dataclass(eq=False)
class OpenBlock:
    """Statements that a `Break` with this label leaves. With no label, it only keeps a place for some."""

    body: list[Draft]
    label: Dim | None = None


Draft: TypeAlias = Nest | Let | Break | OpenIf | OpenFor | OpenBlock


@dataclass(frozen=True)
class Place:
    """The end of a list of statements, and what is known there.

    `dims` are those that have values, and `loops` the counters of the loops around it. `found` holds what has
    been computed on every path to it, so that it need not be computed again.
    """

    statements: list[Draft]
    facts: Facts = field(default_factory=Facts)
    dims: frozenset[Dim] = frozenset()
    loops: tuple[Dim, ...] = ()
    found: Mapping[Hashable, Any] = field(default_factory=dict)

    def arm(self, *facts: Index) -> Place:
        return replace(self, statements=[], facts=self.facts.given(*facts))

    def loop_body(self, counter: Dim, count: Index) -> Place:
        """Memory may change from one iteration to the next, so nothing that was found is kept."""
        facts = self.facts.given(count - 1 - counter)
        return Place([], facts, self.dims | {counter}, (*self.loops, counter))


def finished(drafts: list[Draft], exits: Mapping[Dim, Dim | None] | None = None) -> Body:
    """The statements, with no more jumps than they need.

    `exits` has the blocks that end where these statements do. Each is left by falling off their end if its
    value is None, and otherwise by leaving that loop.
    """
    exits = exits or {}
    inner = {block: loop for block, loop in exits.items() if loop}
    last = len(drafts) - 1
    return tuple(
        done for n, draft in enumerate(drafts) for done in _finished(draft, exits if n == last else inner)
    )


def _finished(draft: Draft, exits: Mapping[Dim, Dim | None]) -> Iterator[Statement]:
    if isinstance(draft, Break):
        if target := exits.get(draft.counter, draft.counter):
            yield Break(target)
    elif isinstance(draft, OpenIf):
        then, otherwise = finished(draft.then, exits), finished(draft.otherwise, exits)
        if then or otherwise:
            yield If(draft.condition, then, otherwise, draft.source)
    elif isinstance(draft, OpenFor):
        body = finished(draft.body, {block: loop or draft.counter for block, loop in exits.items()})
        yield For(draft.counter, draft.count, body, source=draft.source)
    elif not isinstance(draft, OpenBlock):
        yield draft
    elif draft.label is None:
        yield from finished(draft.body, exits)
    else:
        body = finished(draft.body, {**exits, draft.label: None})
        is_left = any(isinstance(each, Break) and each.counter is draft.label for each in walk(body))
        yield from [For(draft.label, 1, body)] if is_left else body


def list_ending_in(last: Draft, drafts: list[Draft]) -> list[Draft] | None:
    """The list that `last` ends, if nothing in `drafts` would run after it."""
    if drafts and drafts[-1] is last:
        return drafts
    if drafts and isinstance(branch := drafts[-1], OpenIf):
        return list_ending_in(last, branch.then) or list_ending_in(last, branch.otherwise)
    return None
