"""Prints the user's own loops as scalar code.

All of a block's threads follow the same path, and each has its own copy of the locals. They share out the
points of a nest that stores to memory, or the terms of a reduction, or the steps of a shared loop. Inside
such a loop a thread is on its own. A barrier goes between two accesses to a buffer if either is a store.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from doccc.backend_cuda.emit.values import Context, Values
from doccc.codegen.c_text import C_TYPES, c_const
from doccc.ir.addressing import ravel, volume
from doccc.ir.expr import Buffer, Expr, Space, const
from doccc.ir.index import Axis, ceil_div, upper
from doccc.ir.nests import Nest
from doccc.ir.operations import Op, identity
from doccc.ir.program import Loop, LoopKind, Region, Stmt, nests_in
from doccc.ir.threads import WARP
from doccc.ir.transform import flag_test, map_accesses, may_fault
from doccc.ir.types import DType

_WIDEST_VALUE = 8
_LONGEST_UNROLLED = 16
_LOADS_IN_FLIGHT = 4
_SHARED_ALIGNMENT = 16
_LONGEST_FLOAT32_CHAIN = 1 << 10


class LoopPrinter:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.shared_bytes = ceil_div(context.layout.threads, WARP) * _WIDEST_VALUE  # for reductions
        self._threads = context.layout.threads  # that are following this path together
        self._read: set[str] = set()  # since the last barrier
        self._written: set[str] = set()

    def emit_kernel(self, body: Sequence[Stmt]) -> None:
        out = self.context.out
        for buffer in Region(tuple(body)).buffers:
            c_type = C_TYPES[buffer.dtype]
            if buffer.space is Space.LOCAL:
                out.line(f"{c_type} {buffer.name}[{upper(buffer.size)}] = {{}};")
            elif buffer.space is Space.SHARED:
                start = ceil_div(self.shared_bytes, _SHARED_ALIGNMENT) * _SHARED_ALIGNMENT
                address = f"reinterpret_cast<{c_type}*>(doccc::shared_memory() + {start})"
                out.line(f"{c_type}* const {buffer.name} = {address};")
                self.shared_bytes = start + buffer.most_bytes
        out.line("launch.wait_for_inputs();")
        self._emit(body)
        out.line("launch.finish_in_last_block();")

    def _emit(self, body: Iterable[Stmt]) -> None:
        for statement in body:
            if isinstance(statement, Loop) and (statement.kind is not LoopKind.SHARED or self._threads == 1):
                self._loop(statement)
                continue
            self._make_way(list(nests_in([statement])))
            if isinstance(statement, Loop):
                with self._shared_out([statement.axis]):
                    self._emit(statement.body)
            elif isinstance(statement, Nest):
                self._nest(statement)

    def _make_way(self, nests: Sequence[Nest]) -> None:
        read = {r.buffer.name for nest in nests for r in nest.reads if r.buffer.space is not Space.LOCAL}
        written = {nest.buffer.name for nest in nests if nest.buffer.space is not Space.LOCAL}
        if self._threads > 1:
            if (read | written) & self._written or written & self._read:
                self._barrier()
            self._read |= read
            self._written |= written

    def _barrier(self) -> None:
        if self._threads > 1 and (self._read or self._written):
            self.context.out.line("doccc::sync_block();")
            self._read, self._written = set(), set()

    def _loop(self, loop: Loop) -> None:
        """No access is pending where the threads enter or leave it, so its steps need not know each other."""
        context, out = self.context, self.context.out
        self._barrier()
        flag = loop.only_if if loop.kind is LoopKind.SERIAL else None
        with out.block(f"if ({flag.buffer.name}[0])" if flag else ""), ExitStack() as inside:
            if loop.kind is LoopKind.CHOSEN and loop.only_if:
                context.bind(loop.axis, self._value(loop.only_if))
            else:
                inside.enter_context(self._serial([loop.axis], 1 if _has_loops(loop) else _LOADS_IN_FLIGHT))
            if loop.kind is LoopKind.CONDITIONAL and loop.only_if:
                out.line(f"const bool goes_on = {self._value(loop.only_if)};")
                self._make_way([flag_test(loop.only_if)])
                self._barrier()
                out.line("if (!goes_on) break;")
            self._emit(loop.body)
            self._barrier()
            if loop.kind is LoopKind.CONDITIONAL and any(map(may_fault, nests_in(loop.body))):
                faulted = f"int(doccc::has_faulted(fault, {len(context.fault_words.tests)}))"
                out.line(
                    f"if (doccc::is_time_to_poll({loop.axis}) && {self._combined(faulted, Op.MAX)}) break;"
                )

    def _nest(self, nest: Nest) -> None:
        results, terms = upper(volume(nest.axes)), upper(volume(nest.over))
        is_own = nest.buffer.space is Space.LOCAL
        shares_terms = (
            self._threads > 1 and nest.over and (is_own or WARP * results <= min(terms, self._threads))
        )
        with (
            self.context.out.block(),
            (self._serial if is_own or shares_terms else self._shared_out)(nest.axes),
        ):
            value = self._reduced(nest) if nest.combiner else self._value(nest.value)
            address = self.context.index(ravel(nest.indices, nest.buffer.shape))
            self.context.out.line(f"const {C_TYPES[nest.value.dtype]} result = {value};")
            store = f"doccc::store<1>({nest.buffer.name} + ({address}), &result);"
            self.context.out.line(f"if (thread == 0) {store}" if shares_terms and not is_own else store)

    def _reduced(self, nest: Nest) -> str:
        """A thread's long sum of float32 terms is kept in float64."""
        assert nest.combiner
        dtype, out = nest.value.dtype, self.context.out
        is_long = upper(volume(nest.over)) > _LONGEST_FLOAT32_CHAIN * self._threads
        dtype = DType.F64 if is_long and dtype.is_float and nest.combiner is Op.ADD else dtype
        out.line(f"{C_TYPES[dtype]} total = {c_const(const(identity(nest.combiner, dtype), dtype))};")
        with self._shared_out(nest.over):
            term = f"{C_TYPES[dtype]}({self._value(nest.value)})"
            out.line(f"total = doccc::{nest.combiner.value}(total, {term});")
        return self._combined("total", nest.combiner)

    def _combined(self, value: str, combiner: Op) -> str:
        """Over all the threads on this path."""
        function = f"[](auto a, auto b) {{ return doccc::{combiner.value}(a, b); }}"
        return value if self._threads == 1 else f"doccc::reduce_row<{self._threads}>({value}, {function})"

    @contextmanager
    def _serial(self, axes: Sequence[Axis], unroll: int = _LOADS_IN_FLIGHT) -> Iterator[None]:
        context = self.context
        with ExitStack() as loops:
            for axis in axes:
                if upper(axis.extent) > _LONGEST_UNROLLED:  # nvcc would write it out, and spill
                    context.out.line(f"#pragma unroll {unroll}")
                head = (
                    f"for ({context.index_type} {axis} = 0; {axis} < {context.index(axis.extent)}; {axis}++)"
                )
                loops.enter_context(context.out.block(head))
            yield

    @contextmanager
    def _shared_out(self, axes: Sequence[Axis]) -> Iterator[None]:
        context, threads = self.context, self._threads
        if threads == 1:
            with self._serial(axes):
                yield
            return
        count = context.index(volume(axes))
        with context.out.block(
            f"for ({context.index_type} point = thread; point < {count}; point += {threads})"
        ):
            rest = "point"
            for axis in reversed(axes):
                extent = f"{context.index_type}({context.index(axis.extent)})"
                context.bind(axis, rest if axis is axes[0] else f"doccc::remainder({rest}, {extent})")
                rest = f"doccc::quotient({rest}, {extent})"
            self._threads = 1
            yield
            self._threads = threads

    def _value(self, value: Expr) -> str:
        """A local is an array like any other here, and not a tile's registers."""
        holder = Nest((), Buffer("value", (), value.dtype), (), value)
        in_memory = map_accesses(holder, lambda buffer, at: (replace(buffer, space=Space.GLOBAL), at))
        return Values(self.context, Axis("v", 1), ()).value(in_memory.value)


def _has_loops(loop: Loop) -> bool:
    return any(not isinstance(statement, Nest) or statement.all_axes for statement in loop.body)
