"""Prints a memory plan's slots as the doccc::ArenaPlan of doccc/arena.h."""

from itertools import accumulate

from doccc.codegen.c_index import c_index
from doccc.codegen.c_text import Writer
from doccc.codegen.memory import MemoryPlan
from doccc.ir.signature import Signature


def print_arena(out: Writer, name: str, memory: MemoryPlan, signature: Signature) -> str:
    """Prints what the plan points to, under symbols that start with `name`, and gives its initializer."""
    slots = memory.slots
    formulas = {size: number for number, size in enumerate(dict.fromkeys(slot.bytes for slot in slots))}
    with out.block(f"static int64_t {name}_slot_bytes(int size, const int64_t* dims)"):
        with out.block("switch (size)"):
            for size, number in formulas.items():
                value = c_index(size, lambda dim: f"dims[{signature.all_dims.index(dim)}]")
                out.line(f"case {number}: return {value};")
        out.line("return 0;")
    firsts = accumulate((len(slot.supports) for slot in slots), initial=0)
    with out.block(f"static const doccc::Slot {name}_slots[] =", "};"):
        for slot, first in zip(slots, firsts, strict=False):
            out.line(f"{{{formulas[slot.bytes]}, {slot.most_bytes}, {first}, {len(slot.supports)}}},")
        out.line("{},")  # C++ has no empty arrays
    supports = ", ".join(str(support) for slot in slots for support in slot.supports)
    out.line(f"static const int {name}_supports[] = {{{supports or 0}}};")
    is_fixed = "true" if all(isinstance(size, int) for size in formulas) else "false"
    tables = f"{name}_slots, {len(slots)}, {name}_supports, {name}_slot_bytes"
    return f"{{{tables}, {memory.arena_bytes}, {is_fixed}}}"
