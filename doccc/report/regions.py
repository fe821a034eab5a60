"""The report that a library carries, and its appendix."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from doccc.codegen.backend import Account, Emission
from doccc.codegen.launches import Kernel
from doccc.codegen.memory import MemoryPlan
from doccc.directives.matching import Directives
from doccc.ir.buckets import name_of
from doccc.ir.control import streams_in
from doccc.ir.expr import Apply, Buffer, Expr, Load
from doccc.ir.kinds import Kind, is_constant
from doccc.ir.printer import region_text
from doccc.ir.program import Program, Region, Remark
from doccc.ir.quantized import holds_codes, quantized_weights
from doccc.ir.traversal import accesses
from doccc.options import QUANTIZED_PRECISIONS, Options, Scheme
from doccc.passes.canonical import region_hash
from doccc.passes.precision import precision_of, weights_of
from doccc.report import work
from doccc.report.appendix import APPENDIX_VERSION, Appendix, KernelListing, RegionListing
from doccc.report.cliffs import cliffs_of
from doccc.report.text import node_list
from doccc.runtime.formulas import value_of
from doccc.schedule.legality import Illegal
from doccc.schedule.packed_weights import PackedProblem
from doccc.schedule.plan import Plan, Variant

REPORT_VERSION = 1


@dataclass(frozen=True)
class _Variant(Variant):
    arch: str
    accounts: Sequence[Account]


@dataclass(frozen=True)
class _Entry:
    """A canonical region, and what became of it on each architecture."""

    id: int
    region: Region
    kind: Kind
    variants: Sequence[_Variant]

    @property
    def nodes(self) -> list[str]:
        """The node that stands for the region comes first, ahead of the views that it reads through."""
        sources = (self.region.source, *self.region.sources)
        return list(dict.fromkeys(source.name for source in sources if source))


def describe_build(
    program: Program,
    plans: Sequence[Plan],
    emission: Emission,
    directives: Directives,
    options: Options,
    tuner: Mapping[str, Any],
    warnings: Sequence[str],
    schemes: dict[str, Scheme],
) -> tuple[dict[str, Any], bytes]:
    """The report and the packed appendix. `program` holds the canonical regions.

    `tuner` is the tuner's own account, and `warnings` are its and the directives'.
    """
    entries = _entries(program, plans, emission.accounts)
    appendix = _appendix(entries, program, emission.memory, options, schemes)
    dims = {dim.name: [dim.low, dim.high] for dim in program.signature.dims}
    report = {
        "version": REPORT_VERSION,
        "regions": [_region(*pair, dims) for pair in zip(entries, appendix.regions, strict=True)],
        "remarks": _remarks(entries, program.remarks),
        "directives": [entry.table for entry in directives.entries],
        "warnings": [*warnings, *_unmet(options, program)],
        "tuner": tuner,
        "workspace_bytes": emission.workspace_bytes,
    }
    return report, appendix.packed()


def _unmet(options: Options, program: Program) -> Iterator[str]:
    precision = options.precision
    if precision in QUANTIZED_PRECISIONS and precision not in map(precision_of, program.regions):
        needs = "only products with constant weights can, and convolutions need --calibrate"
        yield f"no layer runs in {precision}: {needs}. --remark-pass precision has the reasons"


def _entries(program: Program, plans: Sequence[Plan], accounts: Sequence[Account]) -> list[_Entry]:
    found = defaultdict(list)
    for account in accounts:
        found[account.arch, account.launch.region, account.launch.sizes].append(account)

    def variants(n: int) -> list[_Variant]:
        pairs = ((plan.arch, variant) for plan in plans for variant in plan.variants[n])
        return [_Variant(**vars(v), arch=arch, accounts=found[arch, n, v.sizes]) for arch, v in pairs]

    return [_Entry(n, region, region.kind, variants(n)) for n, region in enumerate(program.regions)]


def _region(entry: _Entry, listing: RegionListing, dims: Mapping[str, list[int]]) -> dict[str, Any]:
    largest = {name: high for name, (_, high) in dims.items()}
    return {
        "id": entry.id,
        "hash": region_hash(entry.region),
        "kind": entry.kind.value,
        "precision": precision_of(entry.region),
        "weights": weights_of(entry.region),
        "nodes": entry.nodes,
        "flops": value_of(listing.flops, largest),
        "bytes": value_of(listing.bytes, largest),
        "variants": [
            {
                "arch": variant.arch,
                "dims": {**dims, **{name_of(measure): [low, high] for measure, low, high in variant.sizes}},
                "recipe": variant.schedule.recipe,
                "parameters": variant.schedule.parameters,
                "max_registers": variant.schedule.max_registers or None,
                "source": variant.source,
                **variant.evidence,
                **({} if variant.merged_into is None else {"merged_into": variant.merged_into}),
                **({} if variant.is_stored else {"stored": False}),
                "registers": max((a.registers for a in variant.accounts if a.registers), default=None),
            }
            for variant in entry.variants
        ],
    }


def _appendix(
    entries: Sequence[_Entry],
    program: Program,
    memory: Sequence[MemoryPlan],
    options: Options,
    schemes: dict[str, Scheme],
) -> Appendix:
    dims, runs, loops = program.signature.dims, work.runs(program), streams_in(program.steps)
    positions: dict[tuple[str, str], int] = {}
    kernels: list[KernelListing] = []

    @cache
    def scheduled(kernel: Kernel) -> str:
        return region_text(kernel.region)

    def position_of(account: Account) -> int:
        key = account.arch, account.launch.kernel.name
        if key not in positions:
            positions[key] = len(kernels)
            kernels.append(KernelListing(*key, scheduled(account.launch.kernel), account.code))
        return positions[key]

    regions = [
        RegionListing(
            canonical=region_text(entry.region),
            kernels=[position_of(account) for variant in entry.variants for account in variant.accounts],
            arithmetic=str(work.arithmetic(entry.region, entry.kind)),
            flops=work.over_chunks(partial(work.operations, entry.region), dims, loops.get(entry.id)),
            bytes=work.over_chunks(
                partial(work.traffic, entry.region, entry.kind), dims, loops.get(entry.id)
            ),
            places=[[_place(plan, buffer) for plan in memory] for buffer in entry.region.outputs],
            runs=runs[entry.id],
        )
        for entry in entries
    ]
    return Appendix(APPENDIX_VERSION, regions, kernels, options, schemes)


def _place(memory: MemoryPlan, buffer: Buffer) -> tuple[str, int]:
    place = memory.places.get(buffer.name)
    return (place.home, place.offset) if place else ("none", 0)


def _remarks(entries: Sequence[_Entry], of_passes: Sequence[Remark]) -> list[dict[str, Any]]:
    """In the order of the regions, after those about nodes that left no region."""
    # A node may be spread over several regions. The one that it stands for has the best claim.
    homes = {source: entry.id for entry in entries for source in entry.region.sources}
    homes |= {entry.region.source: entry.id for entry in entries if entry.region.source}
    placed: list[tuple[Remark, int | None, str | None]] = [
        (remark, homes.get(remark.source) if remark.source else None, None) for remark in of_passes
    ]
    for entry in entries:
        placed += [(remark, entry.id, None) for remark in _of_region(entry)]
        placed += [
            (r, entry.id, variant.arch) for variant in entry.variants for r in _of_variant(entry, variant)
        ]

    records = []
    for remark, region, arch in sorted(dict.fromkeys(placed), key=lambda p: -1 if p[1] is None else p[1]):
        source = remark.source or (None if region is None else entries[region].region.source)
        records.append(
            {
                "kind": remark.kind,
                "pass": remark.origin,
                "region": region,
                "arch": arch,
                "node": source and source.name,
                "file": source and source.file,
                "line": source and source.line,
                "message": remark.message,
            }
        )
    return records


def _of_region(entry: _Entry) -> Iterator[Remark]:
    nodes = entry.nodes
    if len(nodes) > 1:
        names = node_list([repr(node) for node in nodes])
        kind = "kernel of loops" if entry.region.loops else entry.kind.value
        yield Remark("passed", "fuse", f"fused {len(nodes)} nodes into one {kind}: {names}", None)
    is_copy = all(isinstance(nest.value, Load) and not nest.combiner for nest in entry.region.nests)
    if is_copy and not entry.region.loops:
        size = sum(buffer.most_bytes for buffer in entry.region.outputs)
        yield Remark("analysis", "layout", f"a kernel of its own only moves data ({size:,} bytes)", None)


def _of_variant(entry: _Entry, variant: _Variant) -> Iterator[Remark]:
    parameters = ", ".join(f"{name}={value}" for name, value in variant.schedule.parameters.items())
    message = f"its {variant.source} schedule is {variant.schedule.recipe}({parameters})"
    message += "".join(f", for {name_of(m)} from {low} to {high}" for m, low, high in variant.sizes)
    if limit := variant.schedule.max_registers:
        message += f", within {limit} registers"
    if "neighbour" in variant.evidence:
        message += ", from the region {neighbour} at a distance of {distance}".format_map(variant.evidence)
    if "gain" in variant.evidence:
        message += ", measured at {gain} times the default's speed".format_map(variant.evidence)
    yield Remark("analysis", "schedule", message, None)
    if variant.merged_into is not None:
        message = f"for one row, it runs in the kernel of region {variant.merged_into}"
        yield Remark("passed", "fuse", message, None)
        return
    if entry.region.rows and len(variant.accounts) > 1:
        yield Remark("analysis", "schedule", f"takes {len(variant.accounts)} kernels", None)
    for account in () if entry.region.rows else variant.accounts[:-1]:
        size = sum(buffer.most_bytes for buffer in account.launch.kernel.region.outputs)
        message = f"a kernel of its own first pads, packs or converts an operand ({size:,} bytes)"
        yield Remark("analysis", "layout", message, None)
    if not variant.schedule.keeps_weights_packed:
        yield from _of_widened_weights(entry.region, variant.schedule.recipe)
    yield from cliffs_of(entry.region, variant, variant.accounts)
    yield from (remark for account in variant.accounts for remark in account.remarks)


def _of_widened_weights(region: Region, recipe: str) -> Iterator[Remark]:
    contraction = region.contraction
    if not (contraction and quantized_weights(contraction)):
        weights = contraction and contraction.right
        if weights and _computes_floats_from_codes(weights):
            cause = "they are not of the form (code - zero) * scale"
            yield Remark("missed", "layout", f"its quantized weights are not kept packed: {cause}", None)
        return
    try:
        PackedProblem.of(region, None)
    except Illegal as cause:
        yield Remark("missed", "layout", f"its quantized weights are not kept packed: {cause}", None)
    else:
        yield Remark("analysis", "layout", f"its quantized weights are not kept packed by `{recipe}`", None)


def _computes_floats_from_codes(weights: Expr) -> bool:
    is_computed = isinstance(weights, Apply) and weights.dtype.is_float and is_constant(weights)
    return is_computed and any(holds_codes(read.buffer) for read in accesses(weights))
