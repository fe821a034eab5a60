import re
from dataclasses import dataclass, replace

import pytest

from doccc.ir.expr import Space
from doccc.ir.nests import Source
from doccc.ir.printer import region_text
from doccc.ir.program import Program
from doccc.passes.algebra import rewrite_algebra
from doccc.passes.pipeline import normalize
from tests.support.programs import assert_equivalent, program_of


@dataclass
class Rewrite:
    before: Program
    after: Program

    @property
    def values(self):
        """Each nest's value without its indices, with `C` for any constant and `t` for any temporary."""
        ports = self.after.signature.storages
        texts = []
        for region in self.after.regions:
            names = {b.name: "C" if b.space is Space.CONSTANT else "t" for b in region.buffers}
            names |= {name: name for name in ports}
            lines = [line.strip() for line in region_text(region).splitlines() if line.startswith(" " * 8)]
            text = re.sub(r", over=\[.*?\]", "", "; ".join(lines))
            text = re.sub(r"(\w+)\[.*?\]", lambda found, names=names: names[found[1]], text)
            texts.append(re.sub(r"\b\w+ = (?=[^;]*$)", "", text))
        return texts

    @property
    def is_unchanged(self):
        return self.after.nests == self.before.nests

    def said(self, kind, words):
        return any(remark.kind == kind and words in remark.message for remark in self.after.remarks)

    def refused(self, words):
        return self.is_unchanged and self.said("missed", words)


@pytest.fixture
def rewritten():
    """Rewrites a program, and checks what every rule promises: equal values, and no source lost."""

    def rewrite(text, tolerance=1e-5, allows_fp16=False, **constants):
        program = program_of(text, **constants)
        named = (replace(nest, sources=(Source(nest.buffer.name),)) for nest in program.nests)
        before = normalize(program.with_nests(named))
        after = rewrite_algebra(before, allows_fp16)
        assert_equivalent(program, after, tolerance)
        kept, given = ({source for nest in p.nests for source in nest.sources} for p in (after, before))
        assert kept == given
        assert normalize(after).nests == after.nests
        return Rewrite(before, after)

    return rewrite
