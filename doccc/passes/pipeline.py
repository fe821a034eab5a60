"""The mid-end, from top to bottom."""

from collections.abc import Callable
from functools import cache, partial

from doccc.directives.matching import NO_DIRECTIVES, Directives
from doccc.errors import InputError
from doccc.ir.nests import Source
from doccc.ir.phases import Phase
from doccc.ir.program import Program, Region
from doccc.ir.types import DType
from doccc.ir.verifier import verify_phase
from doccc.options import QUANTIZED_PRECISIONS
from doccc.passes.algebra import rewrite_algebra
from doccc.passes.barriers import place_barriers
from doccc.passes.blocks import in_each_block
from doccc.passes.canonical import canonicalize
from doccc.passes.concatenation import write_in_parts
from doccc.passes.copies import bypass_copies
from doccc.passes.fusion import FusionLimits, fuse
from doccc.passes.inline import inline
from doccc.passes.layout import choose_layouts
from doccc.passes.loops import lower_loops
from doccc.passes.masks import normalize_masks
from doccc.passes.masks.sinks import plain_softmaxes
from doccc.passes.precision import MULTIPLY, choose_multiply_types, set_precision
from doccc.passes.quantization import rewrite_quantized
from doccc.passes.quantization.stored_sums import store_sums_as_floats
from doccc.passes.quantizer import Directed, Quantizer, quantize
from doccc.passes.recurrences import form_recurrences
from doccc.passes.rounding import keep_visible_roundings
from doccc.passes.simplify import simplify
from doccc.passes.state import write_back
from doccc.passes.storage import assign_storage
from doccc.passes.stream_directives import find_cuts
from doccc.passes.stream_loops import form_stream_loops
from doccc.passes.tables import gather_before_dequantizing
from doccc.passes.unread import mask_unread
from doccc.passes.unrolled import join_unrolled_steps
from doccc.passes.updates import isolate_updates, simplify_updates
from doccc.passes.weights.balancing import store_balanced_rows
from doccc.passes.weights.nibbles import narrow_codes
from doccc.passes.weights.quantizer import quantize_weights

Observer = Callable[[str, Program], Program]
"""Is shown the program after each stage, under that stage's name, and hands it back."""


def normalize(program: Program) -> Program:
    """Simplifies and inlines until neither changes anything, since each opens the way for the other."""
    while True:
        result = gather_before_dequantizing(inline(simplify(program)))
        if result.nests == program.nests:
            return result
        program = result


def _normalize_with_masks(program: Program) -> Program:
    """Attention shows only once views are inlined, and its new logits leave more to fold and to drop."""
    program = normalize(program)
    while (plain := plain_softmaxes(program)) is not program:
        program = normalize(plain)
    masked = normalize_masks(program)
    return program if masked.nests == program.nests else normalize(masked)


def optimize(
    program: Program,
    limits: FusionLimits,
    multiply: DType | None,
    observe: Observer = lambda _, program: program,
    directives: Directives = NO_DIRECTIVES,
    quantizer: Quantizer | None = None,
    weights: str | None = None,
) -> Program:
    """From a front end's nests to canonical regions."""

    def stage(name: str, program: Program, run: Callable[[Program], Program]) -> Program:
        return observe(name, in_each_block(program, run))

    if program.is_imperative:
        if quantizer and quantizer.run_samples:
            raise InputError("a function with loops or stores in place cannot be calibrated")
        run = partial(
            optimize,
            limits=limits,
            multiply=multiply,
            directives=directives,
            quantizer=quantizer,
            weights=weights,
        )
        return lower_loops(program, limits, run, partial(run, observe=observe), observe)

    imported = program
    program = stage("simplify", program, simplify)
    program = keep_visible_roundings(simplify_updates(program))
    apart = cache(directives.keeps_apart)
    program = place_barriers(program, apart)
    program = stage("normalize", program, _normalize_with_masks)
    in_bytes = partial(rewrite_quantized, prefers_unsigned=limits.prefers_unsigned)
    program = stage("integers", program, in_bytes)
    program = narrow_codes(program)
    fusion = partial(fuse, limits=limits, apart=apart)
    if weights or any(entry.weights for entry in directives.entries):
        directed_weights = _directed_weights(program, directives, multiply, fusion)
        program = observe("weights", quantize_weights(program, weights, directed_weights))
        program = in_each_block(program, store_balanced_rows)
    allows_fp16 = multiply is DType.F16 or directives.asks_for_precision("fp16")
    algebra = partial(rewrite_algebra, allows_fp16=allows_fp16, stacks_vectors=limits.stacks_vectors)
    program = stage("algebra", program, algebra)
    if program.tables:
        program = stage("copies", program, bypass_copies)
    if quantizer and any(
        quantizer.precision == p or directives.asks_for_precision(p) for p in QUANTIZED_PRECISIONS
    ):
        directed = _directed(program, directives, multiply, fusion)
        program = observe("quantize", quantize(program, quantizer, directed, limits.prefers_unsigned))
        program = stage("codes", program, lambda block: in_bytes(normalize(block)))
    program = stage("updates", program, partial(_ready_for_storage, limits=limits, directives=directives))
    program = stage("multiply", program, partial(choose_multiply_types, multiply=multiply))
    program = stage("fuse", program, fusion)
    program = observe("storage", assign_storage(program))
    verify_phase(program, Phase.FUSED)
    if limits.skips_unread:
        program = stage("unread", program, mask_unread)
    if multiply and multiply.is_half:
        program = in_each_block(program, store_sums_as_floats)
    chosen = _precisions(program, directives, multiply)
    rounds_rows = limits.rounds_rows and not (quantizer and quantizer.precision == "fp32")
    settle = partial(set_precision, multiply=multiply, chosen=chosen, rounds_rows=rounds_rows)
    program = stage("precision", program, settle)
    if program.signature.results != program.signature.outputs:
        program = observe("state", write_back(program))
    program, cuts = find_cuts(program, imported, directives)
    program = stage("layout", program, choose_layouts)
    if any(cuts):
        program = observe("stream", form_stream_loops(program, cuts))
    else:
        program = _with_joined_steps(program, limits, directives, observe)
    program = stage("canonical", program, canonicalize)
    if limits.runs_recurrences and program.control:
        program = form_recurrences(program, limits.gains_by_recurrence, directives.counts_on_regions)
        program = observe("recurrences", program)
    verify_phase(program, Phase.CANONICAL)
    return program


def _ready_for_storage(program: Program, limits: FusionLimits, directives: Directives) -> Program:
    """A region that writes a part of a buffer cannot be streamed, so a concatenation then stays one map."""
    if not directives.asks_for_streams:
        program = write_in_parts(program, limits.launch_cost)
    return isolate_updates(program)


def _with_joined_steps(
    program: Program, limits: FusionLimits, directives: Directives, observe: Observer
) -> Program:
    is_directed = directives.counts_on_regions
    join = partial(join_unrolled_steps, launch_cost=limits.launch_cost, is_directed=is_directed)
    program = in_each_block(program, join)
    return observe("unrolled", program) if any(region.loops for region in program.regions) else program


def _precisions(program: Program, directives: Directives, multiply: DType | None) -> dict[Region, DType]:
    """The types that directives give to regions."""
    names = directives.precisions(program.node_names, is_open=multiply is None)
    pairs = zip(program.regions, names, strict=True)
    return {region: MULTIPLY[name] for region, name in pairs if name in MULTIPLY}


def _directed(
    program: Program, directives: Directives, multiply: DType | None, fuse: Callable[[Program], Program]
) -> Directed:
    if not any(entry.precision for entry in directives.entries):
        return {}
    fused = _trial_fusion(program, multiply, fuse)
    pairs = zip(fused.regions, directives.precisions(fused.node_names, is_open=False), strict=True)
    return {
        nest.sources: name for region, name in pairs if name for nest in region.nests if nest.sums_products
    }


def _directed_weights(
    program: Program, directives: Directives, multiply: DType | None, fuse: Callable[[Program], Program]
) -> dict[Source, str]:
    """The weights that directives give to regions, by the nodes that their nests stand for."""
    if not any(entry.weights for entry in directives.entries):
        return {}
    fused = _trial_fusion(program, multiply, fuse)
    directed: dict[Source, str] = {}
    for region, entry in zip(fused.regions, directives.deciding("weights", fused.node_names), strict=True):
        if entry and entry.weights:
            directed |= {nest.source: entry.weights for nest in region.nests if nest.source}
    return directed


def _trial_fusion(program: Program, multiply: DType | None, fuse: Callable[[Program], Program]) -> Program:
    """Directives select regions, and quantization comes before fusion."""
    return in_each_block(program, lambda block: fuse(choose_multiply_types(block, multiply)))
