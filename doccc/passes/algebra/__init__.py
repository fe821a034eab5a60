"""Algebraic rewrites."""

from doccc.ir.program import Program


def rewrite_algebra(program: Program) -> Program:
    return program
