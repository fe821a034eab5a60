"""Algebraic rewrites, which do less arithmetic or run fewer kernels than the model as written.

They take and give normalized programs. Each rule's module states the condition under which it keeps the
answer, and the rule leaves a `missed` remark where that alone stops it.
"""

from collections.abc import Callable

from doccc.ir.nests import Nest
from doccc.ir.program import Program
from doccc.passes.algebra.compose import compose
from doccc.passes.algebra.concatenation import split_concatenation
from doccc.passes.algebra.gates import split_gated
from doccc.passes.algebra.graph import Graph
from doccc.passes.algebra.hoist import hoist_factors
from doccc.passes.algebra.horizontal_fusion import fuse_horizontally
from doccc.passes.algebra.logarithms import keep_small_terms
from doccc.passes.algebra.long_rows import split_long_rows
from doccc.passes.algebra.partial_sums import split_long_reduction
from doccc.passes.algebra.pooling import pool_first
from doccc.passes.algebra.resampling import move_before_resampling
from doccc.passes.algebra.scales import fold_scale
from doccc.passes.algebra.shifts import merge_shifts
from doccc.passes.algebra.sink import sink_scale
from doccc.passes.algebra.stacked_vectors import read_conjugates_in_place, stack_vectors
from doccc.passes.algebra.tile_reductions import reduce_within_tiles
from doccc.passes.algebra.variances import correct_variance
from doccc.passes.inline import inline
from doccc.passes.simplify import simplify


def rewrite_algebra(program: Program, allows_fp16: bool = False, stacks_vectors: bool = False) -> Program:
    """`allows_fp16` says that an option or a directive lets float32 values be rounded to float16 later.

    `stacks_vectors` says that the target multiplies a matrix by a few vectors in about the time of one.
    """
    graph = Graph(program, allows_fp16)
    _sweep(graph, sink_scale)
    # In one sweep, so that a scale goes into the weights before it, if it can, and else into those after it.
    _sweep(graph, _place_scales)
    _sweep(graph, split_concatenation)
    _sweep(graph, move_before_resampling)
    _sweep(graph, compose)
    _sweep(graph, merge_shifts)
    fuse_horizontally(graph)
    if stacks_vectors:
        stack_vectors(graph)
        _sweep(graph, read_conjugates_in_place)
    _sweep(graph, split_gated)
    _sweep(graph, pool_first)
    _sweep(graph, keep_small_terms)
    _sweep(graph, correct_variance)
    _sweep(graph, split_long_rows)
    _sweep(graph, reduce_within_tiles)
    _sweep(graph, split_long_reduction)
    result = graph.program()
    return result if result.nests == program.nests else inline(simplify(result))


def _place_scales(graph: Graph, nest: Nest) -> None:
    if not hoist_factors(graph, nest):
        fold_scale(graph, nest)


def _sweep(graph: Graph, rule: Callable[[Graph, Nest], None]) -> None:
    for nest in graph.sweep():
        rule(graph, nest)
