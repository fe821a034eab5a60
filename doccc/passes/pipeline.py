"""The mid-end, from top to bottom."""

from collections.abc import Callable

from doccc.ir.program import Program
from doccc.ir.types import DType
from doccc.passes.algebra import rewrite_algebra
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
    program = observe("simplify", simplify(program))
    program = observe("normalize", normalize(program))
    program = observe("algebra", rewrite_algebra(program))
    program = observe("fuse", fuse(program, limits))
    program = observe("precision", set_precision(program, multiply))
    program = observe("layout", choose_layouts(program))
    return observe("canonical", canonicalize(program))
