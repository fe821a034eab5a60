"""The mid-end, from top to bottom."""

from collections.abc import Callable
from functools import partial

from doccc.ir.program import Program
from doccc.ir.types import DType
from doccc.passes.algebra import rewrite_algebra
from doccc.passes.blocks import in_each_block
from doccc.passes.canonical import canonicalize
from doccc.passes.fuse import FusionLimits, fuse
from doccc.passes.inline import inline
from doccc.passes.layout import choose_layouts
from doccc.passes.precision import set_precision
from doccc.passes.simplify import simplify

Observer = Callable[[str, Program], Program]
"""Is shown the program after each stage, under that stage's name, and hands it back."""


def normalize(program: Program) -> Program:
    """Simplifies and inlines until neither changes anything, since each opens the way for the other."""
    while True:
        result = inline(simplify(program))
        if result.nests == program.nests:
            return result
        program = result


def optimize(
    program: Program, limits: FusionLimits, multiply: DType, observe: Observer = lambda _, program: program
) -> Program:
    """From a front end's nests to canonical regions."""
    stages: dict[str, Callable[[Program], Program]] = {
        "simplify": simplify,
        "normalize": normalize,
        "algebra": rewrite_algebra,
        "fuse": partial(fuse, limits=limits),
        "precision": partial(set_precision, multiply=multiply),
        "layout": choose_layouts,
        "canonical": canonicalize,
    }
    for name, stage in stages.items():
        program = observe(name, in_each_block(program, stage))
    return program
