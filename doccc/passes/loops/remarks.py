"""Says at the line of each of the user's loops what became of it, and which dependence kept it serial."""

from collections.abc import Iterator, Mapping

from doccc.analysis.dependence import Access, Dependence, serializing
from doccc.analysis.liveness import Place
from doccc.ir.imperative import Body, For, If, walk
from doccc.ir.program import Remark
from doccc.ir.signature import Signature


def remarks_on_loops(written: Body, raised: Body, place: Place, signature: Signature) -> list[Remark]:
    names = {port.storage: port.name for port in (*signature.outputs, *signature.inputs)}
    remarks = list(dict.fromkeys(_on_remaining(raised, place, names)))
    remaining = {remark.source for remark in remarks}
    sources = dict.fromkeys(
        loop.source for loop in walk(written) if isinstance(loop, For) and loop.count != 1
    )
    message = "the loop is raised to an axis of its nests, which all cores and vector lanes share"
    return remarks + [Remark("passed", "loops", message, s) for s in sources if s and s not in remaining]


def _on_remaining(body: Body, place: Place, names: Mapping[str, str]) -> Iterator[Remark]:
    for statement, at in zip(body, place.of_each(body), strict=True):
        if isinstance(statement, If):
            yield from _on_remaining(statement.then, at.in_arm(statement, True), names)
            yield from _on_remaining(statement.otherwise, at.in_arm(statement, False), names)
        elif isinstance(statement, For):
            if statement.source:
                yield _on_loop(statement, at, names)
            yield from _on_remaining(statement.body, at.inside(statement), names)


def _on_loop(loop: For, place: Place, names: Mapping[str, str]) -> Remark:
    if loop.condition:
        reason = "each iteration decides whether another follows"
    elif found := _most_telling(serializing(loop, place)):
        reason = _described(found, names)
    else:
        return Remark("passed", "loops", "the loop is parallel: no iteration depends on another", loop.source)
    return Remark("missed", "loops", f"the loop stays serial: {reason}", loop.source)


def _most_telling(found: Iterator[Dependence]) -> Dependence | None:
    """A value that flows between iterations, since no copy could remove that."""
    first = None
    for dependence in found:
        if dependence.is_flow:
            return dependence
        first = first or dependence
    return first


def _described(dependence: Dependence, names: Mapping[str, str]) -> str:
    earlier, later = dependence.earlier, dependence.later
    name = names.get(earlier.buffer.name)
    thing = repr(name) if name else "an array" if earlier.buffer.shape else "a variable"
    thing = f"an element of {thing}" if earlier.buffer.shape else thing
    kind = "a flow" if dependence.is_flow else "an anti" if dependence.is_anti else "an output"
    first = f"{_place_of(later)} {'writes' if later.is_write else 'reads'} {thing}"
    second = f"{_place_of(earlier)} {'wrote' if earlier.is_write else 'read'} in an earlier iteration"
    return f"{first} that {second} ({kind} dependence)"


def _place_of(access: Access) -> str:
    source = access.source
    return f"line {source.line}" if source and source.line else "its body"
