"""Prints a group of nests as one set of loops."""

from collections.abc import Set
from dataclasses import dataclass, replace
from itertools import combinations

from doccc.backend_cpu.chip import Chip
from doccc.backend_cpu.emit.codes import print_codes, vectors_stored_together
from doccc.backend_cpu.emit.groups import Group
from doccc.backend_cpu.emit.prefetch import Place, new_places, print_gather_prefetches, print_prefetches
from doccc.backend_cpu.emit.scalars import element, narrowed, scalar
from doccc.backend_cpu.emit.scatters import print_scatter
from doccc.backend_cpu.emit.scope import Scope, loops
from doccc.backend_cpu.emit.stacks import STACKED_ROWS, add_stack, stacked_rows
from doccc.backend_cpu.emit.vectors import Vectors, function_for, splat
from doccc.backend_cpu.lanes import conditions_at, least, limits_of, short_factors
from doccc.codegen.c_text import C_TYPES, c_const
from doccc.ir.addressing import Guard, guard_of, is_multiple, stride, volume
from doccc.ir.expr import Const, Expr, Load, const, load
from doccc.ir.index import Axis, Index, axes_of, is_nonnegative, maximum, substitute, upper
from doccc.ir.nests import Nest
from doccc.ir.operations import Op, identity
from doccc.ir.products import factors_of
from doccc.ir.transform import map_loads, reindex, result_of
from doccc.ir.traversal import axes_in, rewrite, substitute_axes

_MOST_UNROLLED_POINTS = 9
_FEW_VECTORS = 4
_JAMMED_ROWS = 4
_USUAL_STRIDES = (1, 2)


@dataclass(frozen=True)
class GroupPrinter:
    """`stored` names the buffers that must reach memory. The others are passed on in registers.

    The first `jammed` members are neighbouring windows, unrolled and jammed to share their loads.
    Their loads need not test what follows from the `facts`.
    The places `ahead` are prefetched in the innermost loop.
    """

    group: Group
    stored: Set[str]
    chip: Chip
    jammed: int = 0
    ahead: tuple[Place, ...] = ()
    facts: Guard = ()

    def print(self, scope: Scope) -> None:
        axes, guard = self.group.axes, self.group.guard
        reductions = [nest for nest in self.group.nests if self.group.reduces_across(nest)]
        depth = len(reductions[0].axes) if reductions else max(len(axes) - 1, 0)
        outside = tuple(condition for condition in guard if axes_of(condition).isdisjoint(axes))
        head = f"if ({scope.guard(outside)})" if outside else ""
        if self.group.run > 1:
            with scope.block(head) as body, loops(body, axes[:-2], guard, axes[-2:]) as body:
                self._in_runs(body)
            return
        if self.group.jams_rows:
            with scope.block(head) as body, loops(body, axes[:-2], guard, axes[-2:]) as body:
                self._in_jammed_rows(body)
            return
        with scope.block(head) as body, loops(body, axes[:depth], guard, axes[depth:]) as body:
            totals = {nest: body.define(self._identities(nest), "auto") for nest in reductions}
            with loops(body, axes[depth:-1], guard, axes[-1:]) as inner:
                if axes:
                    self._innermost(inner, totals)
                else:
                    self._points(inner, self.group.nests, None, totals)
            for nest, total in totals.items():
                assert nest.combiner
                dtype = nest.value.dtype
                combine = f"[](auto a, auto b) {{ return {function_for(nest.combiner, dtype)}(a, b); }}"
                result = body.define(f"simd::reduce({total}, {combine})", f"const {C_TYPES[dtype]}")
                self._store(body, nest, result, None)

    def _in_jammed_rows(self, scope: Scope) -> None:
        """Reduces several rows at a time, since memory is faster in several streams than in one."""
        (nest,), (row, column) = self.group.nests, self.group.axes[-2:]
        ends, _ = limits_of(row, conditions_at(row, (column,), self.group.guard))
        end, guard = least(ends), tuple(c for c in self.group.guard if column in axes_of(c))
        whole = maximum(end, 0) // _JAMMED_ROWS * _JAMMED_ROWS
        for start, stop, count in ((0, whole, _JAMMED_ROWS), (whole, end, 1)):
            rows = [reindex(replace(nest, guard=guard), {row: row + n}, (), nest.over) for n in range(count)]
            group = Group((column,), guard, self.group.dtype, rows, self.group.accumulators)
            if start != stop:
                with scope.loop(row, stop, count, start=start) as body:
                    replace(self, group=group).print(body)

    def _identities(self, nest: Nest) -> str:
        assert self.group.dtype
        return splat(c_const(_identity(nest)), nest.value.dtype, self.group.dtype)

    def _in_runs(self, scope: Scope) -> None:
        """The last two loops, with a copy of each member for each point of a run."""
        group, length = self.group, self.group.run
        *outer, pixel, last = group.axes
        ends, _ = limits_of(pixel, conditions_at(pixel, (), group.guard))
        end, run = least(ends), Axis(f"{pixel.name}_run", pixel.extent // length)
        axes, guard = (*outer, run, last), tuple(c for c in group.guard if pixel not in axes_of(c))
        copies = [
            reindex(replace(nest, guard=guard), {pixel: run * length + offset}, axes, nest.over)
            for nest in group.nests
            for offset in range(length)
        ]
        is_whole = tuple(each - (run + 1) * length for each in ends)
        ahead = tuple(
            (buffer, substitute(address, {pixel: (run + 1) * length + offset}))
            for buffer, address in new_places(group.nests, pixel, self.chip)
            for offset in range(length)
        )
        runs = Group(axes, guard, group.dtype, copies)
        printer = replace(self, group=runs, jammed=length, ahead=ahead, facts=is_whole)
        with scope.loop(run, end // length) as body:
            printer._innermost(body, {})
        if not all(is_multiple(e, length) for e in ends):
            with scope.loop(pixel, end, start=maximum(end // length * length, 0)) as body:
                self._innermost(body, {})

    def _innermost(self, scope: Scope, totals: dict[Nest, str]) -> None:
        """What does not vary in this loop is computed before it, once it is known not to be empty."""
        axis, dtype = self.group.axes[-1], self.group.dtype
        ends, others = limits_of(axis, conditions_at(axis, (), self.group.guard))
        end = least(ends)
        lanes = self.chip.lanes(dtype) if dtype else 1
        if dtype and not others and (width := self.group.row_width(end, lanes)) > 1:
            with scope.loop(axis, end, lanes * width, fence=False) as body:
                self._gathered_rows(body, Vectors(axis, dtype, lanes, None), width)
            return
        first: Index = 0
        if dtype and not others:
            first = self._in_chains(scope, totals, end) if totals else self._in_wide_stores(scope, end)
            if first == end != 0:
                return
        # Each part is a range and whether its last vector can be partial. Only a long loop is worth two.
        parts: list[tuple[Index, Index, bool]] = [(first, end, not all(is_multiple(e, lanes) for e in ends))]
        if parts[0][2] and upper(end) > _FEW_VECTORS * lanes:
            whole = end // lanes * lanes
            parts = [(first, whole, False), (whole, end, True)]

        def print_loop(head: str, nests: list[Nest]) -> None:
            """The `nests` are the group's, or versions of them in the same order."""
            pairs = zip(self.group.nests, nests, strict=True)
            own_totals = {version: totals[nest] for nest, version in pairs if nest in totals}
            with scope.block(head) as before:
                for start, stop, is_ragged in parts:
                    vectors = Vectors(axis, dtype, lanes, end if is_ragged else None) if dtype else None
                    with (
                        before.loop(axis, stop, lanes, fence=False, start=start) as body,
                        body.provided(others) as body,
                    ):
                        print_prefetches(body, self.ahead)
                        self._points(body, nests, vectors, own_totals)

        has_points = guard_of([end - 1])
        interior = () if self.jammed else self._interior()
        tests = [f"if ({scope.guard((*has_points, *interior))})", f"if ({scope.guard(has_points)})"]
        if interior:
            print_loop(tests[0], [map_loads(nest, self._unguarded) for nest in self.group.nests])
        print_loop(f"{'else ' if interior else ''}{tests[1] if has_points else ''}", self.group.nests)

    def _in_chains(self, scope: Scope, totals: dict[Nest, str], end: Index) -> Index:
        """Reduces most terms in several chains, whose additions overlap in time. Gives where it ends."""
        axis, dtype, count = (
            self.group.axes[-1],
            self.group.dtype,
            self.group.accumulators // max(len(totals), 1),
        )
        assert dtype
        vectors = Vectors(axis, dtype, self.chip.lanes(dtype), None)
        step = count * vectors.lanes
        if count < 2 or len(totals) < len(self.group.nests) or upper(end) < _FEW_VECTORS * step:
            return 0
        with scope.block(f"if ({scope.index(end)} >= {step})") as long:
            chains = {
                nest: [long.define(self._identities(nest), "auto") for _ in range(count)] for nest in totals
            }
            with long.loop(axis, end // step * step, step, fence=False) as body:
                for nest, own in chains.items():
                    for number, chain in enumerate(own):
                        term = substitute_axes(nest.value, {axis: axis + number * vectors.lanes})
                        _add_term(body, nest, chain, term, vectors)
            for nest, own in chains.items():
                for chain in own:
                    long.line(f"{totals[nest]} = {_combined(nest, totals[nest], chain, vectors)};")
        return end // step * step

    def _in_wide_stores(self, scope: Scope, end: Index) -> Index:
        """Takes several vectors at a time, whose codes the last member stores as one. Gives where it ends."""
        axis, dtype, (*earlier, last) = self.group.axes[-1], self.group.dtype, self.group.nests
        count = vectors_stored_together(self.group, end, self.chip)
        if count == 1 or last.buffer.name not in self.stored or self._interior():
            return 0
        assert dtype
        vectors = Vectors(axis, dtype, self.chip.lanes(dtype), None)
        step = count * vectors.lanes
        moves = [{axis: axis + offset} for offset in range(0, step, vectors.lanes)]
        copies = [reindex(nest, move, nest.axes, ()) for nest in earlier for move in moves]
        with (
            scope.block(f"if ({scope.index(end)} >= {step})") as long,
            long.loop(axis, end // step * step, step, fence=False) as body,
        ):
            self._points(body, copies, vectors, {})
            print_codes(body, last, moves, vectors)
        return end // step * step

    def _gathered_rows(self, scope: Scope, vectors: Vectors, width: int) -> None:
        """Reduces `width` vectors side by side, so that each row's position is read and checked once."""
        (nest,), axis = self.group.nests, vectors.axis
        copies = [reindex(nest, {axis: axis + n * vectors.lanes}, nest.axes, nest.over) for n in range(width)]
        totals = {copy: scope.define(_value(scope, _identity(nest), vectors), "auto") for copy in copies}
        with loops(scope, nest.over, nest.guard) as body:
            print_gather_prefetches(body, nest, axis, self.chip, width * vectors.lanes)
            for copy, total in totals.items():
                _add_term(body, copy, total, copy.value, vectors)
        for copy, total in totals.items():
            self._store(scope, copy, total, vectors)

    def _interior(self) -> Guard:
        """Where no load in the innermost loop meets padding, if a second version of the loop would pay."""
        conditions = []
        for nest in self.group.nests:
            for read in (read for read in nest.reads if isinstance(read, Load)):
                conditions += [_at_worst(c, nest) for c in read.guard if self._is_invariant(c)]
        known = [condition for condition in conditions if condition is not None]
        is_many = len(known) >= 4 or any(nest.over for nest in self.group.nests)
        if len(known) < len(conditions) or not is_many:
            return ()
        guard = guard_of(known)
        is_never = guard == (-1,) or any(is_nonnegative(-1 - a - b) for a, b in combinations(guard, 2))
        return () if is_never else guard

    def _is_invariant(self, condition: Index) -> bool:
        return self.group.axes[-1] not in axes_of(condition)

    def _unguarded(self, read: Load) -> Expr:
        return load(
            read.buffer, read.indices, [c for c in read.guard if not self._is_invariant(c)], read.fill.value
        )

    def _points(
        self, scope: Scope, nests: list[Nest], vectors: Vectors | None, totals: dict[Nest, str]
    ) -> None:
        windows = self._reduced_jammed(scope, nests[: self.jammed], vectors) if self.jammed else {}
        for nest in nests:
            if vectors and not nest.over:
                print_gather_prefetches(scope, nest, vectors.axis, self.chip)
            if nest in totals:
                assert vectors
                if vectors.end is None:
                    _add_term(scope, nest, totals[nest], nest.value, vectors)
                    continue
                value = vectors.only_active(scope, vectors.value(scope, nest.value), _identity(nest))
                scope.line(f"{totals[nest]} = {_combined(nest, totals[nest], value, vectors)};")
            elif nest.scatter:
                print_scatter(scope, nest.scatter, vectors)
            elif not vectors and isinstance(read := nest.value, Load) and _is_narrow_copy(nest, read):
                source = element(scope, read.buffer, read.indices)
                source = f"{scope.guard(read.guard)} ? {source} : {C_TYPES[read.buffer.dtype]}{{}}"
                scope.line(f"{element(scope, nest.buffer, nest.indices)} = {source};")
            else:
                value = windows.get(nest) or (
                    self._reduced(scope, nest, vectors) if nest.over else _value(scope, nest.value, vectors)
                )
                value = value if value.isidentifier() else scope.define(value)
                self._store(scope, nest, value, vectors)
                if self.group.passes_on(nest):
                    scope.known[(vectors, result_of(nest)) if vectors else result_of(nest)] = value

    def _reduced(self, scope: Scope, nest: Nest, vectors: Vectors | None) -> str:
        total = scope.define(_value(scope, _identity(nest), vectors), "auto")
        unroll = _MOST_UNROLLED_POINTS if vectors and upper(volume(nest.over)) <= _MOST_UNROLLED_POINTS else 0
        with loops(scope, nest.over, nest.guard, unroll=unroll) as body:
            if vectors:
                print_gather_prefetches(body, nest, vectors.axis, self.chip)
            _add_term(body, nest, total, nest.value, vectors)
        return total

    def _reduced_jammed(self, scope: Scope, nests: list[Nest], vectors: Vectors | None) -> dict[Nest, str]:
        """The last reduced axis is written out, so that what several windows load is loaded once."""
        assert vectors
        totals = {nest: scope.define(_value(scope, _identity(nest), vectors), "auto") for nest in nests}
        *outer, tap = nests[0].over
        rest: dict[Axis, Index] = {}
        if count := min(stacked_rows(nest, vectors, self.chip) for nest in nests):
            self._in_stacks(scope, totals, count, vectors)
            row = outer.pop()
            if row.extent == count:
                return totals
            outer.append(Axis(f"{row.name}_rest", row.extent - count))
            rest[row] = outer[-1] + count
        with loops(scope, outer, ()) as body:
            for position in range(upper(tap.extent)):
                for nest, total in totals.items():
                    term = substitute_axes(nest.value, {**rest, tap: position})
                    _add_term(body, nest, total, _given(term, self.facts), vectors)
        return totals

    def _in_stacks(self, scope: Scope, totals: dict[Nest, str], count: int, vectors: Vectors) -> None:
        """Adds the first `count` rows of the windows. One window at a time leaves the fewest inputs live."""
        *outer, row, tap = next(iter(totals)).over
        stack = Axis(f"{row.name}_stack", count // STACKED_ROWS)
        rows = [stack * STACKED_ROWS + n for n in range(STACKED_ROWS)]
        with loops(scope, (*outer, stack), ()) as body:
            for nest, total in totals.items():
                factors = factors_of(nest.value)
                assert factors
                for position in range(upper(tap.extent)):
                    points = [{row: each, tap: position} for each in rows]
                    stacks = [
                        tuple(_given(substitute_axes(factor, point), self.facts) for point in points)
                        for factor in factors
                    ]
                    add_stack(body, total, stacks, vectors)

    def _store(self, scope: Scope, nest: Nest, value: str, vectors: Vectors | None) -> None:
        if nest.accumulates:
            value = scope.define(_combined(nest, _value(scope, result_of(nest), vectors), value, vectors))
        if nest.buffer.name not in self.stored:
            return
        if vectors:
            vectors.store(scope, nest.buffer, nest.indices, value)
        else:
            scope.line(f"{element(scope, nest.buffer, nest.indices)} = {narrowed(value, nest.buffer.dtype)};")


def _given(value: Expr, facts: Guard) -> Expr:
    """`value` without the conditions of its loads that follow from one of the `facts`."""

    def follows(condition: Index) -> bool:
        return any(is_nonnegative(condition - fact * times) for fact in facts for times in _USUAL_STRIDES)

    def with_fewer_tests(node: Expr) -> Expr:
        if not isinstance(node, Load):
            return node
        return load(node.buffer, node.indices, [c for c in node.guard if not follows(c)], node.fill.value)

    return rewrite(value, with_fewer_tests)


def _add_term(scope: Scope, nest: Nest, total: str, term: Expr, vectors: Vectors | None) -> None:
    if vectors and nest.combiner is Op.ADD and (factors := short_factors(term)):
        # The second factor may have to be masked, which costs least for the one that more results share.
        ordered = sorted(factors, key=lambda factor: -len(axes_in(factor)))
        types = ", ".join(C_TYPES[factor.dtype] for factor in ordered)
        operands = ", ".join(vectors.value(scope, factor) for factor in ordered)
        scope.line(f"{total} = simd::integer::add_product<{types}>({total}, {operands});")
    else:
        scope.line(f"{total} = {_combined(nest, total, _value(scope, term, vectors), vectors)};")


def _value(scope: Scope, value: Expr, vectors: Vectors | None) -> str:
    return vectors.value(scope, value) if vectors else scalar(scope, value)


def _identity(nest: Nest) -> Const:
    assert nest.combiner
    return const(identity(nest.combiner, nest.value.dtype), nest.value.dtype)


def _combined(nest: Nest, total: str, value: str, vectors: Vectors | None) -> str:
    assert nest.combiner
    function = function_for(nest.combiner, nest.value.dtype) if vectors else f"doccc::{nest.combiner.value}"
    return f"{function}({total}, {value})"


def _is_narrow_copy(nest: Nest, read: Load) -> bool:
    """Whether the nest moves 16-bit floats or zeros, which need not be widened and rounded again."""
    dtype = nest.buffer.dtype
    is_copy = read.buffer.dtype is dtype and repr(read.fill.value) == "0.0"
    return is_copy and not nest.combiner and dtype is not dtype.value_type


def _at_worst(condition: Index, nest: Nest) -> Index | None:
    """The condition's least value along the nest's reduced axes, if it is affine in them."""
    for axis in nest.over:
        step = stride(condition, axis)
        if not isinstance(step, int):
            return None
        condition = substitute(condition, {axis: 0 if step >= 0 else axis.extent - 1})
    return condition
