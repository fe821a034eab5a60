"""Decides what contractions multiply in, and which buffers between regions are stored narrow.

Sums stay in float32. So do inputs and outputs, row statistics, softmax logits, what is sorted or scanned, and
whatever lies upstream of every contraction without being one's operand: a mask of -1e12 must not become minus
infinity.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from doccc.ir.expr import Apply, Buffer, Const, Expr, Gather, Load, Space
from doccc.ir.index import upper
from doccc.ir.kinds import (
    Kind,
    as_contraction,
    as_sum_of_products,
    exponentiates,
    is_window,
)
from doccc.ir.nests import Nest
from doccc.ir.operations import ROUNDINGS, Op
from doccc.ir.program import Program, Region, Remark
from doccc.ir.quantized import as_quantized
from doccc.ir.stacks import as_stack
from doccc.ir.transform import replace_buffers, result_of
from doccc.ir.traversal import postorder
from doccc.ir.types import LARGEST_FLOAT8, DType

MULTIPLY: dict[str | None, DType] = {
    "fp32": DType.F32,
    "tf32": DType.TF32,
    "fp16": DType.F16,
    "bf16": DType.BF16,
}
"""What contractions round their factors to, by the name of the precision."""

_NAMES = {dtype: name for name, dtype in MULTIPLY.items() if name} | {DType.F64: "fp64"}
_HALVES = (DType.F16, DType.BF16)


def choose_multiply_types(program: Program, multiply: DType | None) -> Program:
    """Runs before fusion, because how much a recipe can fuse depends on the type that it multiplies in.

    `multiply` is what float32 sums of products may round their factors to. None follows PyTorch's defaults on
    a GPU, where a depthwise filter, which has no use for tensor cores, keeps float32.
    """
    return program.with_nests(_with_multiply(nest, multiply) for nest in program.nests)


def set_precision(
    program: Program,
    multiply: DType | None,
    chosen: Mapping[Region, DType] | None = None,
    rounds_rows: bool = False,
) -> Program:
    """Settles what depends on the regions: directives, factors that are stored narrow, and storage types.

    `chosen` gives some regions another type than `multiply`. A buffer is stored narrow only if all the
    regions that use it have that type. With `rounds_rows`, products that allow int8 rows get them, unless
    a directive chooses float32.
    """
    chosen = chosen or {}
    types = [chosen.get(region, multiply) for region in program.regions]
    pairs = list(zip(program.regions, types, strict=True))
    narrowed: dict[str, Buffer] = {}
    for half in (half for half in _HALVES if half in types):
        others = {buffer.name for region, own in pairs if own is not half for buffer in region.buffers}
        narrowed |= {name: buffer for name, buffer in _narrowed(program, half).items() if name not in others}
    regions = []
    for region, own in pairs:
        nests = [replace_buffers(nest, narrowed) for nest in region.nests]
        if own is not multiply:
            nests = [_with_multiply(nest, own) for nest in nests]
        if not rounds_rows or chosen.get(region) is DType.F32:
            nests = [replace(nest, allows_int8=False) for nest in nests]
        if _keeps_softmax_exact(region, own):
            nests = [replace(nest, multiply=None) for nest in nests]
        else:
            nests = [_following_storage(nest) for nest in nests]
        regions.append(Region(tuple(replace(_rounded_once(nest), allows_tf32=False) for nest in nests)))
    stores = {nest.buffer.name: nest for nest in program.nests if nest.buffer.name in narrowed}.values()
    return program.with_regions(regions, remarks=(_remark(n, narrowed[n.buffer.name]) for n in stores))


def precision_of(region: Region) -> str:
    """What the region's products multiply, or else the widest type that it computes with."""
    anchor = region.nests[0]
    if _multiplies(anchor) or anchor.multiplies_bytes:
        if anchor.allows_int8 or not anchor.value.dtype.is_float:
            return "int8"
        if all(read.buffer.dtype.is_float8 for read in anchor.reads):
            return "fp8"
        return _NAMES[anchor.multiply or anchor.value.dtype]
    types = {node.dtype for nest in region.nests for node in postorder(nest.value)}
    widest = max(types, key=lambda dtype: (dtype.is_float, dtype.size, dtype.value))
    return _NAMES.get(widest, widest.numpy.name)


def weights_of(region: Region) -> str | None:
    """The type of the region's weights, or of the largest table that it gathers from, if it has either."""
    reads = region.nests[0].reads if _multiplies(region.nests[0]) or region.nests[0].multiplies_bytes else ()
    tables = (read for nest in region.nests for read in nest.reads if isinstance(read, Gather))
    constants = [read.buffer for read in (*reads, *tables) if read.buffer.space is Space.CONSTANT]
    if not constants:
        return None
    largest = max(constants, key=lambda buffer: upper(buffer.size))
    dtype = largest.dtype
    if any(_takes_nibble(node, largest) for node in postorder(*(nest.value for nest in region.nests))):
        return "int4"
    return f"int{dtype.bits}" if dtype.is_integer else "fp8" if dtype.is_float8 else _NAMES.get(dtype)


def _takes_nibble(node: Expr, table: Buffer) -> bool:
    """Whether the node takes half of a byte from the table, as it does once that is packed."""
    match node:
        case Apply(
            op=Op.AND, arguments=(Apply(op=Op.SHR, arguments=(Gather() as byte, _)), Const(value=0xF))
        ):
            return byte.buffer == table
    return False


def _rounded_once(nest: Nest) -> Nest:
    """Leaves the rounding to an 8-bit float to the store, now that no pass will remove that."""
    value, dtype = nest.value, nest.buffer.dtype
    if dtype.is_float8 and isinstance(value, Apply) and value.op is ROUNDINGS[dtype] and not nest.combiner:
        return replace(nest, value=value.arguments[0])
    return nest


def _remark(store: Nest, narrow: Buffer) -> Remark:
    saved = store.buffer.most_bytes - narrow.most_bytes
    message = f"stores its result as {narrow.dtype}, which saves {saved:,} bytes"
    return Remark("passed", "precision", message, store.source)


def _keeps_softmax_exact(region: Region, multiply: DType | None) -> bool:
    """Whether the region is attention over 16-bit values whose weights must not be rounded to that type.

    They must not be where the model widens its values to apply them, nor to float16 under `fp32`.
    """
    attention = region.attention
    if attention is None or (stored := _stored_type(attention.values.right)) not in _HALVES:
        return False
    values = attention.values.nest
    is_float32 = multiply is DType.F32 if multiply else not values.allows_tf32
    return is_float32 and (stored is DType.F16 or not values.allows_tf32)


def _multiply_type(nest: Nest, multiply: DType | None) -> DType:
    return multiply or (DType.TF32 if nest.allows_tf32 and as_contraction(nest) else DType.F32)


def _with_multiply(nest: Nest, multiply: DType | None) -> Nest:
    if not _multiplies(nest) or nest.value.dtype is not DType.F32:
        return nest
    dtype = _multiply_type(nest, multiply)
    return replace(nest, multiply=None if dtype is DType.F32 else dtype)


def _following_storage(nest: Nest) -> Nest:
    """Factors that are both stored in one 16-bit type lose nothing by being multiplied in it."""
    if not _multiplies(nest) or nest.value.dtype is not DType.F32:
        return nest
    # In a product of 16-bit tensors, weights that are dequantized as they are read follow the other factor.
    factors = [stack.weights if (stack := as_stack(each)) else each for each in nest.value.operands]
    factors = [each for each in factors if not (nest.allows_tf32 and as_quantized(each))]
    stored = {_stored_type(factor) for factor in factors} - {None}
    if stored and stored <= set(LARGEST_FLOAT8):
        return replace(nest, multiply=DType.BF16)  # which holds every 8-bit float
    return replace(nest, multiply=own) if len(stored) == 1 and (own := stored.pop()) in _HALVES else nest


def _stored_type(factor: Expr) -> DType | None:
    """None for a softmax's weights, which follow the values that they are applied to."""
    if not isinstance(factor, Load):
        return factor.dtype
    return None if factor.buffer.is_private else factor.buffer.dtype


def _narrowed(program: Program, dtype: DType) -> dict[str, Buffer]:
    factors: dict[str, Buffer] = {}
    downstream: dict[str, Buffer] = {}
    wide = {*program.signature.storages, *_logits(program), *_matched(program)}
    wide.update(buffer.name for region in program.regions if region.rows for buffer in region.buffers)
    wide |= _reaching(program, lambda region: region.kind is Kind.SORT)  # Rounding would make ties.
    wide |= {nest.buffer.name for nest in program.nests if nest.scatter and nest.scatter.combiner}
    sums: set[str] = set()
    for region in program.regions:
        if region.fourier:  # Its results are sums, and may be on their way to another transform.
            sums.update(buffer.name for buffer in region.outputs)
        products = [nest for nest in region.nests if _multiplies(nest)]
        operands = {access.buffer.name: access.buffer for nest in products for access in nest.reads}
        factors.update(operands)
        if products or any(buffer.name in downstream for buffer in region.inputs):
            largest = max(upper(buffer.size) for buffer in region.buffers if buffer not in region.inputs)
            is_pool = any(nest.combiner and is_window(nest.value) for nest in region.nests)
            for buffer in region.outputs:
                downstream[buffer.name] = buffer
                if region.row_axes and upper(buffer.size) < largest and not region.attention:
                    wide.add(buffer.name)
                elif not (products or is_pool or region.row_axes) and region.nests[0].combiner:
                    sums.add(buffer.name)
    wide |= sums - set(factors)  # a plain sum can outgrow a narrow type, but a factor is rounded anyway
    unscaled = set(_float8_sums(program))
    return {
        name: replace(buffer, dtype=DType.BF16 if name in unscaled else dtype)
        for name, buffer in (factors | downstream).items()
        if buffer.space is Space.GLOBAL and buffer.dtype is DType.F32 and name not in wide
    }


def _float8_sums(program: Program) -> Iterator[str]:
    """Sums of 8-bit floats' products whose scales a later region applies. They outgrow float16."""
    for region in program.regions:
        product = region.nests[0]
        if product.sums_products and precision_of(region) == "fp8":
            copies = (nest for nest in region.nests if nest is product or nest.value is result_of(product))
            yield from (nest.buffer.name for nest in copies)


def _matched(program: Program) -> Iterator[str]:
    """The buffers whose elements are tested for equality. An argmax must find its maximum among its terms."""
    for nest in program.nests:
        for node in postorder(nest.value):
            match node:
                case Apply(Op.EQ, (Load() as left, Load() as right)) if left is not right:
                    yield from (left.buffer.name, right.buffer.name)


def _logits(program: Program) -> set[str]:
    """The buffers that reach a softmax other than as a contraction's factors. Any of them may hold a mask."""
    exponents = _reaching(program, _exponentiates)

    def takes_softmax(region: Region) -> bool:
        """A softmax over long or strided rows finds their maxima in a region of its own, as a pool does."""
        finds_maxima = any(nest.combiner is Op.MAX and not is_window(nest.value) for nest in region.nests)
        return finds_maxima and (_exponentiates(region) or any(b.name in exponents for b in region.outputs))

    return _reaching(program, takes_softmax)


def _reaching(program: Program, is_goal: Callable[[Region], bool]) -> set[str]:
    """The buffers whose values reach such a region without being multiplied in a contraction."""
    found: set[str] = set()
    for region in reversed(program.regions):
        if is_goal(region) or any(buffer.name in found for buffer in region.outputs):
            factors = {read.buffer.name for nest in region.nests if _multiplies(nest) for read in nest.reads}
            found.update(buffer.name for buffer in region.inputs if buffer.name not in factors)
    return found


def _multiplies(nest: Nest) -> bool:
    """Whether the nest is a contraction or a filter, rather than a sum of squares or a dot product."""
    products = as_sum_of_products(nest)
    return bool(products and (products.rows or products.columns))


def _exponentiates(region: Region) -> bool:
    return any(map(exponentiates, region.nests))
