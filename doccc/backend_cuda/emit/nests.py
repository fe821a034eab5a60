"""Prints a tile's nests as each thread's share of them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import compress

from doccc.backend_cuda.emit.values import BYTES, IN_FULL, ROLLED, Context, Values
from doccc.codegen.c_text import C_TYPES, c_const, c_quantize
from doccc.ir.addressing import guard_of, ravel, volume
from doccc.ir.expr import Load, Space, const
from doccc.ir.index import Axis, Symbolic, axes_of, ceil_div, upper
from doccc.ir.nests import Nest
from doccc.ir.operations import identity
from doccc.ir.threads import WARP, ThreadLayout
from doccc.ir.transform import reindex, result_of

_LONGEST_UNROLLED_LOOP = 64
_LOADS_IN_FLIGHT = 8  # a long innermost loop is unrolled this far
_COPY_BYTES = (16, 8, 4)
_WIDEST_VALUE = 8


def declare_local(context: Context, nest: Nest, is_aligned: bool = False) -> None:
    """Declares the registers of the local that `nest` fills."""
    sizes = "".join(f"[{context.layout.elements(axis)}]" for axis in nest.axes)
    context.out.line(f"{'alignas(16) ' * is_aligned}{C_TYPES[nest.buffer.dtype]} {nest.buffer.name}{sizes};")


def declare_vectors(context: Context, nest: Nest) -> None:
    """Declares the registers that `emit_load_once` fills."""
    (source,), layout = nest.reads, context.layout
    counts = "".join(f"[{layout.turns(axis)}]" for axis in nest.axes)
    context.out.line(
        f"doccc::Lanes<{C_TYPES[source.buffer.dtype]}, {layout.vector}> {nest.buffer.name}{counts};"
    )
    context.in_vectors.add(nest.buffer.name)


def emit_load_once(context: Context, nest: Nest) -> None:
    """Widening the elements would wait for their loads, and would take more registers."""
    out, target = context.out, context.vector_register(nest.buffer, nest.axes)
    with each_row(context, nest), each_vector(context, [nest]) as ((moved,), lane):
        source, values = moved.value, Values(context, lane, moved.guard)
        if isinstance(source, Load) and source.buffer.space is Space.SHARED:
            corner = ", ".join(map(values.first, source.indices))
            out.line(f"{target} = {source.buffer.name}.lanes<{lane.extent}>({corner});")
            return
        if isinstance(source, Load) and (vector := values.vector_load(source, "doccc::load_once")):
            out.line(f"{target} = {vector};")
            return
        values.declare_lanes(source)
        out.line(f"{target}.set(lanes);")


def emit_maps(context: Context, nests: Sequence[Nest]) -> None:
    """Maps over the same axes. Stores come last, since the compiler moves no load ahead of a store."""
    staged = [_in_registers(context, nest) for nest in nests]
    rounds_to_bytes = [_rounds_to_bytes(nest) for nest in nests]
    with context.out.block():
        for nest, computed in zip(nests, staged, strict=True):
            if computed is not nest:
                declare_local(context, computed, is_aligned=_rounds_to_bytes(nest))
        with _each_vector_of_each_row(context, staged, any(rounds_to_bytes)) as (moved, lane):
            _compute_vector(context, moved, lane, rounds_to_bytes)
        for nest, computed in zip(nests, staged, strict=True):
            if computed is not nest:
                _emit_store(context, replace(nest, value=result_of(computed)), _rounds_to_bytes(nest))


def _rounds_to_bytes(nest: Nest) -> bool:
    return (
        nest.buffer.dtype in BYTES and nest.buffer.space is not Space.LOCAL and bool(c_quantize(nest.value))
    )


@contextmanager
def _each_vector_of_each_row(
    context: Context, nests: Sequence[Nest], has_rows_inside: bool
) -> Iterator[tuple[Sequence[Nest], Axis]]:
    """With the rows inside, only one vector of each column's constants is in registers at a time."""
    with ExitStack() as loops:
        if not has_rows_inside:
            loops.enter_context(each_row(context, nests[0]))
        vector = loops.enter_context(each_vector(context, nests))
        if has_rows_inside:
            loops.enter_context(each_row(context, nests[0]))
        yield vector


def _compute_vector(
    context: Context, nests: Sequence[Nest], lane: Axis, rounds_to_bytes: Sequence[bool]
) -> None:
    """Bytes are rounded a whole vector at a time, which is cheaper and leaves them packed in words."""
    out, values = context.out, Values(context, lane, nests[0].guard)
    codes = {nest: c_quantize(nest.value) for nest in compress(nests, rounds_to_bytes)}
    values.prepare(*(nest.value for nest in nests))
    for nest in codes:
        out.line(f"float {nest.buffer.name}_steps[{lane.extent}];")
    with context.loop(lane):
        for nest in nests:
            if found := codes.get(nest):
                out.line(f"{nest.buffer.name}_steps[v] = {values.steps(found[1])};")
            else:
                out.line(f"{context.register(nest.buffer, nest.indices)} = {values.value(nest.value)};")
    for nest, found in codes.items():
        assert found
        target = context.register(nest.buffer, nest.indices, lane="0")
        out.line(f"doccc::store_codes<{lane.extent}, {found[0]}>(&{target}, {nest.buffer.name}_steps);")


def emit_reduction(context: Context, nest: Nest) -> None:
    """Each thread runs the plain loops. If a bound axis is reduced too, the threads along it then combine."""
    assert nest.combiner
    out, combine, c_type = context.out, f"doccc::{nest.combiner.value}", C_TYPES[nest.value.dtype]
    neutral = c_const(const(identity(nest.combiner, nest.value.dtype), nest.value.dtype))
    target = context.register(nest.buffer, nest.indices)
    function = f"[]({c_type} a, {c_type} b) {{ return {combine}(a, b); }}"
    if _reduces_columns(context.layout, nest):
        assert not nest.accumulates
        with each_vector(context, [nest]) as (_, lane), context.loop(lane):
            out.line(f"{target} = {neutral};")
        with each_row(context, nest), each_vector(context, [nest]) as ((moved,), lane):
            _accumulate(context, moved, lane, target, is_masked=bool(nest.guard))
        shape = f"{context.layout.threads}, {context.layout.per_row}"
        out.line(f"doccc::reduce_columns<{shape}>({nest.buffer.name}, {function});")
        return
    if any(map(context.layout.is_row, nest.over)):
        # A flag. Each thread combines only its own rows, and skips what those do not need.
        assert not identity(nest.combiner, nest.value.dtype), "a thread with no rows must find its flag clear"
        out.line(f"{target} = {neutral};")
        with each_row(context, nest), each_vector(context, [nest]) as (_, lane):
            _accumulate(context, nest, lane, target, is_masked=bool(nest.guard))
        return
    if not any(map(context.layout.is_column, nest.over)):
        with each_row(context, nest), each_vector(context, [nest]) as ((moved,), lane):
            if not nest.accumulates:
                with context.loop(lane):
                    out.line(f"{target} = {neutral};")
            skips_terms = not axes_of(*nest.guard).isdisjoint(nest.over)
            with _plain_loops(context, nest):
                _accumulate(context, moved, lane, target, is_masked=skips_terms)
        return
    with each_row(context, nest):
        out.line(f"{c_type} partial = {neutral};")
        with _plain_loops(context, nest), each_vector(context, [nest]) as ((moved,), lane):
            _accumulate(context, moved, lane, "partial", is_masked=bool(nest.guard))
        out.line(f"partial = doccc::reduce_row<{context.layout.per_row}>(partial, {function});")
        out.line(f"{target} = {f'{combine}({target}, partial)' if nest.accumulates else 'partial'};")


def _reduces_columns(layout: ThreadLayout, nest: Nest) -> bool:
    return any(map(layout.is_row, nest.over)) and any(map(layout.is_column, nest.axes))


def exchanged_bytes(layout: ThreadLayout, nests: Iterable[Nest]) -> int:
    """The shared memory through which warps pass their partial results. It lies at the start."""
    warps = layout.threads // WARP
    if warps > 1 and any(_reduces_columns(layout, nest) for nest in nests):
        return warps * layout.per_row * layout.vector * _WIDEST_VALUE
    return warps * _WIDEST_VALUE if layout.per_row > WARP else 0


def copy_lanes(context: Context, nest: Nest) -> int:
    """How many of a shared tile's elements a thread moves at once: 16 bytes, unless fewer lie together."""
    size = nest.buffer.dtype.size
    widths = [count // size for count in _COPY_BYTES if count > size and _is_raw_copy(nest)]
    return next((n for n in widths if _is_whole(context, _in_chunks(nest, n))), _COPY_BYTES[0] // size)


def emit_copy(context: Context, nest: Nest) -> None:
    """Fills a shared tile a chunk at a time, asynchronously if each chunk lies together in memory."""
    out, threads, width = context.out, context.layout.threads, copy_lanes(context, nest)
    moved = _in_chunks(nest, width)
    (row, chunk, lane), source = moved.axes, moved.value
    values, is_whole = Values(context, lane, ()), _is_whole(context, moved)
    chunks = upper(row.extent * chunk.extent)
    turn = Axis("turn", ceil_div(chunks, threads))
    number = turn * threads + _thread(context)
    with context.loop(turn):
        if chunks % threads:
            out.line(f"if ({context.index(number)} >= {chunks}) break;")
        # Scattered elements are more often neighbours from row to row.
        context.bind(row, context.index(number // chunk.extent if is_whole else number % row.extent))
        context.bind(chunk, context.index(number % chunk.extent if is_whole else number // row.extent))
        target = f"{nest.buffer.name}.at({row}, chunk * {width})"
        if is_whole and isinstance(source, Load) and _is_raw_copy(nest):
            pointer = f"{source.buffer.name} + (wanted ? {values.first(source.address)} : 0)"
            out.line(f"const bool wanted = {values.common_guard(source.guard)};")
            out.line(f"doccc::copy_async<{width * nest.buffer.dtype.size}>({target}, {pointer}, wanted);")
            return
        values.declare_lanes(source)
        out.line(f"doccc::store<{width}>({target}, lanes);")


def _in_chunks(copy: Nest, width: int) -> Nest:
    row, column = copy.axes
    chunk, lane = Axis("chunk", column.extent // width), Axis("v", width)
    return reindex(copy, {column: chunk * width + lane}, (row, chunk, lane), ())


def _is_whole(context: Context, chunks: Nest) -> bool:
    source = chunks.value
    values = Values(context, chunks.axes[-1], ())
    return isinstance(source, Load) and values.is_whole(source.address, source.guard)


def _is_raw_copy(copy: Nest) -> bool:
    source = copy.value
    return isinstance(source, Load) and source.buffer.dtype is copy.buffer.dtype and source.fill.value == 0


def _in_registers(context: Context, nest: Nest) -> Nest:
    if nest.buffer.space is Space.LOCAL:
        return nest
    name, shape = f"stored{next(context.numbers)}", tuple(axis.extent for axis in nest.axes)
    buffer = replace(nest.buffer, name=name, shape=shape, dtype=nest.value.dtype, space=Space.LOCAL)
    return replace(nest, buffer=buffer, indices=nest.axes)


def _emit_store(context: Context, nest: Nest, is_packed: bool) -> None:
    assert isinstance(nest.value, Load)
    out, source = context.out, context.register(nest.value.buffer, nest.value.indices)
    function = "doccc::store_packed" if is_packed else "doccc::store"
    with each_row(context, nest), each_vector(context, [nest]) as ((moved,), lane):
        address, guard = ravel(moved.indices, moved.buffer.shape), moved.guard
        if not any(map(context.layout.is_column, nest.axes)):  # all of the row's threads have the value
            guard = guard_of((*guard, -(_thread(context) % context.layout.per_row)))
        if context.layout.rows and not any(map(context.layout.is_row, nest.axes)):  # and so for a column
            guard = guard_of((*guard, context.layout.per_row - 1 - _thread(context)))
        values, name = Values(context, lane, guard), nest.buffer.name
        if values.is_whole(address, guard):
            store = f"{function}<{lane.extent}>({name} + ({values.first(address)}), &{source});"
            out.line("constexpr int v = 0;")
            out.line(f"if ({values.common_guard(guard)}) {store}" if guard else store)
            return
        with context.loop(lane):
            store = f"doccc::store<1>({name} + ({context.index(address)}), &{source});"
            out.line(f"if ({context.guard(guard)}) {store}" if guard else store)


def _accumulate(context: Context, nest: Nest, lane: Axis, target: str, is_masked: bool) -> None:
    assert nest.combiner
    values = Values(context, lane, nest.guard)
    values.prepare(nest.value)
    with context.loop(lane):
        update = f"{target} = doccc::{nest.combiner.value}({target}, {values.value(nest.value)});"
        context.out.line(f"if ({context.guard(nest.guard)}) {update}" if is_masked else update)


def _thread(context: Context) -> Axis:
    return Axis("thread", context.layout.threads)


@contextmanager
def each_row(context: Context, nest: Nest) -> Iterator[None]:
    row = next(filter(context.layout.is_row, nest.all_axes), None)
    if row is None:
        with context.out.block():
            yield
        return
    turn = Axis("r", context.layout.turns(row))
    with context.loop(turn):
        context.bind(row, context.index(context.layout.row(_thread(context), turn, context.rank)))
        yield


@contextmanager
def each_vector(context: Context, nests: Sequence[Nest]) -> Iterator[tuple[Sequence[Nest], Axis]]:
    """Gives the nests with their column written as a vector's number and a lane, and that lane."""
    layout = context.layout
    column = next(filter(layout.is_column, nests[0].all_axes), None)
    if column is None:
        yield nests, Axis("v", 1)
        return
    vector, lane = Axis("vector", column.extent // layout.vector), Axis("v", layout.vector)
    with context.loop(Axis("c", layout.turns(column))):
        context.bind(vector, f"c * {layout.per_row} + {context.index(_thread(context) % layout.per_row)}")
        mapping = {column: vector * layout.vector + lane if layout.vector > 1 else vector}
        yield [reindex(nest, mapping, nest.axes, nest.over) for nest in nests], lane


@contextmanager
def _plain_loops(context: Context, nest: Nest) -> Iterator[None]:
    axes = [axis for axis in nest.over if not context.layout.is_column(axis)]
    with ExitStack() as loops:
        for depth, axis in enumerate(axes):
            inside = volume(axes[depth:])
            if not isinstance(inside, Symbolic) and inside <= _LONGEST_UNROLLED_LOOP:
                unroll = IN_FULL
            elif axis is axes[-1]:
                unroll = str(_LOADS_IN_FLIGHT)
            else:
                unroll = ROLLED
            loops.enter_context(context.loop(axis, unroll))
        yield
