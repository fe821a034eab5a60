"""Prints a store at a position from data."""

from doccc.backend_cpu.emit.scalars import gather_offset, narrowed, scalar
from doccc.backend_cpu.emit.scope import Scope
from doccc.backend_cpu.emit.vectors import Vectors
from doccc.ir.addressing import guard_of
from doccc.ir.expr import Const, Gather, Update


def print_scatter(scope: Scope, stores: Update, vectors: Vectors | None) -> None:
    """With `vectors`, the lanes share one position and one mask, and lie side by side."""
    target = stores.old
    assert isinstance(target, Gather)
    assert not stores.combiner, "the recipe spells out how an element is combined"
    offset = scope.define(gather_offset(scope, target, scalar(scope, target.position)))
    value = vectors.value(scope, stores.new) if vectors else scalar(scope, stores.new)

    # An empty table has no element to stand in for a bad position.
    tests = [scope.guard(has_rows) for has_rows in [guard_of([target.limit - 1])] if has_rows]
    if not (isinstance(stores.mask, Const) and stores.mask.value):
        tests.append(scalar(scope, stores.mask))
    name = target.buffer.name
    if vectors:
        store = f"simd::store({name} + {offset}, {value}, {vectors.active_lanes(scope)});"
    else:
        store = f"{name}[{offset}] = {narrowed(value, target.buffer.dtype)};"
    scope.line(f"if ({' && '.join(tests)}) {store}" if tests else store)
