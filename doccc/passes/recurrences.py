"""Moves a counted loop into one region, where the target gains by running all its steps in one kernel.

The loop's body must be a product of the state with weights and the maps after it, as a recurrent layer's is.
A map may read several of the product's columns, one for each gate. Each of those becomes a sum of its own, so
that whoever computes an element of the next state needs no one else's sums.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from doccc.analysis.axes import invert
from doccc.ir.addressing import dims_in, extents, stride, volume
from doccc.ir.control import Block, Branch, Repeat, Step, Stream, Subview, dims_set_by, map_blocks
from doccc.ir.expr import Buffer, Expr, Load
from doccc.ir.index import Atom, Axis, Index, axes_of, bounds, is_nonnegative, substitute
from doccc.ir.nests import Nest
from doccc.ir.program import Loop, LoopKind, Program, Region, Remark
from doccc.ir.transform import define, map_accesses, map_loads, may_fault, restate, result_of
from doccc.ir.traversal import map_indices, substitute_axes
from doccc.passes.fusion.group import Refusal


def form_recurrences(
    program: Program, pays: Callable[[Region], bool], is_directed: Callable[[Sequence[str]], bool]
) -> Program:
    """`program` is canonical. `is_directed` says whether directives count on some nodes' present regions."""
    uses = Counter(buffer.name for region in program.regions for buffer in region.parameters)
    uses.update([*program.signature.storages, *(subview.buffer.name for subview in program.subviews)])
    formed: dict[Block, Region] = {}
    remarks = []

    def changed(step: Step) -> Step:
        match step:
            case Repeat(body=(Block() as block,), condition=None) if not isinstance(step, Stream):
                regions = [program.regions[position] for position in block.regions]
                if not any(region.contraction for region in regions):
                    return step
                try:
                    if is_directed([name for region in regions for name in region.node_names]):
                        raise Refusal("a directive is about its regions")
                    if any(b.name in program.mutable for region in regions for b in region.outputs):
                        raise Refusal("it updates a buffer in place")
                    region = _recurrence(step, _one_step(regions, uses), program.subviews)
                    if not pays(region):
                        raise Refusal("its weights or its rows are too many for a few blocks to hold")
                except Refusal as refusal:
                    message = f"its loop launches kernels in each step: {refusal}"
                    remarks.append(Remark("analysis", "fuse", message, regions[0].source))
                    return step
                formed[block] = region
                return block
            case Repeat():
                return replace(step, body=tuple(map(changed, step.body)))
            case Branch(condition, then, otherwise):
                return Branch(condition, tuple(map(changed, then)), tuple(map(changed, otherwise)))
        return step

    control = tuple(map(changed, program.control))
    if not formed:
        return replace(program, remarks=(*program.remarks, *remarks))
    return _with_formed(replace(program, control=control), formed, remarks)


def _with_formed(program: Program, formed: Mapping[Block, Region], remarks: Iterable[Remark]) -> Program:
    """The program with one region for each of these blocks, and without their counters and subviews."""
    regions: list[Region] = []

    def renumbered(block: Block) -> Block:
        own = [formed[block]] if block in formed else [program.regions[n] for n in block.regions]
        regions.extend(own)
        return Block(range(len(regions) - len(own), len(regions)))

    control = map_blocks(program.control, renumbered)
    used = {buffer.name for region in regions for buffer in region.parameters}
    inner_dims = tuple(dim for dim in program.signature.inner_dims if dim in dims_set_by(control))
    return replace(
        program.with_regions(regions, remarks=remarks),
        signature=replace(program.signature, inner_dims=inner_dims),
        control=control,
        mutable=program.mutable | {buffer.name for region in formed.values() for buffer in region.outputs},
        subviews=tuple(subview for subview in program.subviews if subview.buffer.name in used),
    )


def _one_step(regions: Sequence[Region], uses: Mapping[str, int]) -> list[Nest]:
    """The regions' nests, over the axes of the last one. `uses` counts those who know of each buffer."""
    product, *others = regions
    nests = [nest for region in regions for nest in region.nests]
    is_plain = not any(may_fault(nest) or nest.update or nest.guard or nest.combiner for nest in nests[1:])
    if not (product.contraction and is_plain and len(others) <= 1) or may_fault(nests[0]):
        raise Refusal("its body is more than one product and the maps after it")
    if not others:
        return nests
    (maps,), stores = others, {nest.buffer.name: nest for nest in product.nests if not nest.buffer.is_private}
    reads = [read for nest in maps.nests for read in nest.reads if read.buffer.name in stores]
    if {read.buffer.name for read in reads} != set(stores) or any(uses[name] > 2 for name in stores):
        raise Refusal("it keeps the results of its product")
    gates: dict[Expr, list[Nest]] = {}
    for read in dict.fromkeys(reads):
        gates[read] = _at(read, product, stores[read.buffer.name], maps.nests[0].axes, f"gate{len(gates)}")

    def from_gate(read: Load) -> Expr:
        return result_of(gates[read][-1]) if read in gates else read

    sums = [nest for gate in gates.values() for nest in gate]
    return sums + [map_loads(nest, from_gate) for nest in maps.nests]


def _at(read: Expr, product: Region, store: Nest, axes: Sequence[Axis], name: str) -> list[Nest]:
    """The product's nests at the elements that `read` takes from `store`. The last one has their values."""
    is_plain = isinstance(read, Load) and not read.guard and axes_of(read.address) == set(axes)
    mapping = isinstance(read, Load) and invert(store.indices[0], store.buffer.size, read.address)
    if not (is_plain and mapping and set(mapping) == set(store.axes)):
        raise Refusal("its maps do not read the product element by element")

    def own(buffer: Buffer, indices: tuple[Index, ...]) -> tuple[Buffer, tuple[Index, ...]]:
        if not buffer.is_private:
            return buffer, indices
        return replace(buffer, name=f"{name}_{buffer.name}", shape=extents(axes)), tuple(axes)

    needed = [nest for nest in product.nests if nest.buffer.is_private]
    needed.append(define("stored", store.axes, store.value))
    return [
        map_accesses(replace(nest, axes=tuple(axes), value=substitute_axes(nest.value, mapping)), own)
        for nest in needed
    ]


def _recurrence(loop: Repeat, step: Sequence[Nest], subviews: Iterable[Subview]) -> Region:
    product = Region(tuple(step)).contraction
    if not product or product.batch or len(product.rows) > 1 or len({nest.axes for nest in step}) > 1:
        raise Refusal("its product is not one of the state's rows with weights that they share")
    if loop.counter in dims_in(*extents(product.nest.all_axes)):
        raise Refusal("its sizes change from step to step")
    row, time = Axis("row", volume(product.rows)), Axis("time", loop.count)
    position = row if product.rows else 0
    order = (*product.columns, *product.depth)
    step = [restate(nest, dict.fromkeys(product.rows, position), order) for nest in step]

    by_name = {subview.buffer.name: subview for subview in subviews}
    if product.rows and not _are_independent(row, step, by_name):
        raise Refusal("its rows depend on each other")
    nests = tuple(_at_time(nest, by_name, {loop.counter: time}) for nest in step)
    return Region((Loop(row, LoopKind.PARALLEL, (Loop(time, LoopKind.RECURRENT, nests),)),))


def _are_independent(row: Axis, step: Sequence[Nest], subviews: Mapping[str, Subview]) -> bool:
    """Whether each row keeps to its own run of elements, in all the memory that the loop writes."""

    def base(access: Load | Nest) -> str:
        name = access.buffer.name
        return subviews[name].base.name if name in subviews else name

    def accesses() -> Iterator[Load | Nest]:
        touched = (access for nest in step for access in (nest, *nest.reads))
        return (access for access in touched if isinstance(access, Load | Nest))

    pitches = {base(nest): stride(nest.indices[0], row) for nest in step if not nest.buffer.is_private}
    for access in (access for access in accesses() if base(access) in pitches):
        pitch = pitches[base(access)]
        if pitch is None:
            return False
        offset = access.indices[0] - row * pitch
        if bounds(offset)[0] < 0 or not is_nonnegative(pitch - 1 - offset):
            return False
    return True


def _at_time(nest: Nest, subviews: Mapping[str, Subview], counter: Mapping[Atom, Index]) -> Nest:
    """The nest with an axis in place of the loop's counter, and with each subview's base in its place."""

    def in_base(buffer: Buffer, indices: tuple[Index, ...]) -> tuple[Buffer, tuple[Index, ...]]:
        if subview := subviews.get(buffer.name):
            return replace(subview.base, shape=(subview.base.size,)), (subview.offset + indices[0],)
        return buffer, indices

    nest = map_accesses(nest, in_base)
    return replace(
        nest,
        indices=tuple(substitute(index, counter) for index in nest.indices),
        value=map_indices(nest.value, lambda index: substitute(index, counter)),
    )
