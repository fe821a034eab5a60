"""States a program as a request, which holds none of the model's names, paths or weights."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

from doccc.ir.addressing import extents, mean_stride, ravel, volume
from doccc.ir.expr import Buffer, Const, Expr, Load, const, load
from doccc.ir.fourier import ComplexValue, as_fourier, fourier_term
from doccc.ir.index import Dim, Index, upper
from doccc.ir.nests import Nest
from doccc.ir.parser import parse
from doccc.ir.printer import IR_VERSION, dim_declarations, region_text
from doccc.ir.program import Program, Region
from doccc.ir.signature import Signature
from doccc.ir.transform import anonymous, map_accesses, map_nests
from doccc.ir.traversal import rewrite
from doccc.options import TargetName
from doccc.report import work
from doccc.runtime.formulas import value_of
from doccc.schedule.bucket_defaults import dims_of
from doccc.tuner.messages import Chip, Request, Use

_PLAIN_NUMBERS = (0, 0.5, 1, 2)
_FLOOR = 3e38  # stands for the largest floats, which recipes look for


def request_for(program: Program, target: TargetName, chips: Sequence[Chip]) -> Request:
    """`program` holds canonical regions. Its loops and branches show only in how often each one runs."""
    signature = program.signature
    largest = {dim.name: dim.high for dim in signature.all_dims}
    texts: dict[str, int] = {}
    buffers: dict[str, int] = {}

    @cache
    def stated(region: Region) -> tuple[int, tuple[int, ...]]:
        dims = ordered_dims(region, signature)
        text = nameless_text(_without_numbers(_with_whole_outputs(region)), dims, signature.inner_dims)
        return texts.setdefault(text, len(texts)), tuple(map(signature.all_dims.index, dims))

    uses = []
    for region, runs in zip(program.regions, work.runs(program), strict=True):
        body, originals = anonymous(_with_roomy_caches(region, signature).body)
        number, dims = stated(Region(body))
        own = tuple(buffers.setdefault(buffer.name, len(buffers)) for buffer in originals.values())
        uses.append(Use(number, own, dims, 1 if runs is None else value_of(runs, largest)))
    return Request(target, tuple(chips), IR_VERSION, tuple(texts), tuple(uses))


def ordered_dims(region: Region, signature: Signature) -> tuple[Dim, ...]:
    """The region's dimensions, in the order in which its text declares them."""
    used = dims_of(region) if signature.all_dims else set()
    return tuple(dim for dim in signature.all_dims if dim in used)


def nameless_text(region: Region, dims: Sequence[Dim], inner: Sequence[Dim]) -> str:
    """The region's text, with its dimensions declared as d0, d1, ..."""
    if not dims:
        return region_text(region)
    declarations = dim_declarations([d for d in dims if d not in inner], [d for d in dims if d in inner])
    names = {dim.name: f"d{position}" for position, dim in enumerate(dims)}
    program = parse(with_dim_names("\n".join((*declarations, region_text(region))), names))
    # An index's terms are sorted by their names, so it takes a second printing to forget the old ones.
    declarations = dim_declarations(program.signature.dims, program.signature.inner_dims)
    return "\n".join((*declarations, region_text(*program.regions)))


def with_dim_names(text: str, names: Mapping[str, str]) -> str:
    """Renames dimensions in text that the printer wrote."""
    spelled = {f"dim({old!r}": f"dim({new!r}" for old, new in names.items()}
    return re.sub("|".join(map(re.escape, spelled)), lambda found: spelled[found[0]], text) if names else text


def _with_roomy_caches(region: Region, signature: Signature) -> Region:
    """The tuner knows no conditions, and runs a region at sizes that would overfill a cache."""
    accesses = (access for nest in region.nests for access in (nest, *nest.reads))
    sizes: dict[str, int] = {}
    for access in (access for access in accesses if signature.fits_in(access.buffer)):
        name, end = access.buffer.name, upper(ravel(access.indices, access.buffer.shape)) + 1
        sizes[name] = max(sizes.get(name, upper(access.buffer.size)), end)

    def roomy(buffer: Buffer, indices: tuple[Index, ...]) -> tuple[Buffer, tuple[Index, ...]]:
        return replace(buffer, shape=(sizes[buffer.name],)) if buffer.name in sizes else buffer, indices

    return Region(map_nests(region.body, lambda nest: map_accesses(nest, roomy))) if sizes else region


def _with_whole_outputs(region: Region) -> Region:
    """A product that writes one part of a concatenation is timed, and checked, with a buffer of its own."""
    if not region.contraction:
        return region

    def whole(nest: Nest) -> Nest:
        if nest.buffer.is_private or upper(volume(nest.axes)) >= upper(nest.buffer.size):
            return nest
        axes = sorted(nest.axes, key=lambda axis: -mean_stride(nest.indices[0], axis))
        return replace(
            nest, buffer=replace(nest.buffer, shape=(volume(axes),)), indices=(ravel(axes, extents(axes)),)
        )

    return Region(tuple(map(whole, region.nests)))


def _without_numbers(region: Region) -> Region:
    """A weight with one value has become a number in the region's text. No schedule depends on which."""

    def blank(number: Const) -> float:
        size = abs(number.value)
        if size in _PLAIN_NUMBERS or not math.isfinite(size):
            return number.value
        stand_in = (_FLOOR if size > _FLOOR / 3 else 0.75) if number.dtype.is_float else 3
        return stand_in if number.value > 0 else -stand_in

    def rule(node: Expr) -> Expr:
        if isinstance(node, Load) and node.guard:
            return load(node.buffer, node.indices, node.guard, blank(node.fill))
        return const(blank(node), node.dtype) if isinstance(node, Const) else node

    def blanked(nest: Nest) -> Nest:
        if transform := as_fourier(nest):  # Its length is a size, and must stay.
            sample = ComplexValue(*(rewrite(part, rule) for part in transform.sample))
            term = fourier_term(transform.part, sample, transform.frequency, transform.time, transform.length)
            return replace(nest, value=term)
        return replace(nest, value=rewrite(nest.value, rule))

    return Region(map_nests(region.body, blanked))
