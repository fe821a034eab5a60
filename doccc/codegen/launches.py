"""A plan as a list of kernel launches. Launches that differ only in their buffers share a kernel."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from doccc.codegen.c_index import fits_int32
from doccc.ir.addressing import dims_in, extents
from doccc.ir.buckets import ShapeBucket
from doccc.ir.expr import Buffer
from doccc.ir.index import Dim, Index
from doccc.ir.printer import region_text
from doccc.ir.program import Loop, Region, Stmt
from doccc.ir.transform import anonymous, flatten_accesses, indices_of
from doccc.schedule.plan import Plan
from doccc.schedule.recipe import Schedule


@dataclass(frozen=True)
class Kernel:
    """One parallel loop over buffers that are named p0, p1, ..."""

    loop: Loop
    schedule: Schedule[Any]

    @cached_property
    def region(self) -> Region:
        return Region((self.loop,))

    @cached_property
    def name(self) -> str:
        limit = self.schedule.max_registers or ""
        key = hashlib.sha256(f"{region_text(self.region)}{self.schedule}{limit}".encode()).hexdigest()
        return f"{self.schedule.recipe}_{key[:12]}"

    @cached_property
    def parameters(self) -> tuple[Buffer, ...]:
        return self.region.parameters

    @cached_property
    def dims(self) -> frozenset[Dim]:
        return frozenset(dims_in(*self._indices))

    @cached_property
    def index_type(self) -> str:
        return "int" if fits_int32(self._indices) else "int64_t"

    @cached_property
    def _indices(self) -> set[Index]:
        flat = (flatten_accesses(nest, lambda _: True) for nest in self.region.nests)
        inner = {index for nest in flat for index in (*indices_of(nest), *extents(nest.all_axes))}
        return inner | {buffer.size for buffer in self.parameters} | set(_loop_extents((self.loop,)))


def _loop_extents(body: tuple[Stmt, ...]) -> list[Index]:
    loops = (statement for statement in body if isinstance(statement, Loop))
    return [extent for loop in loops for extent in (loop.axis.extent, *_loop_extents(loop.body))]


@dataclass(frozen=True)
class Launch:
    """It is made only while the dimensions lie within `sizes`."""

    kernel: Kernel
    arguments: tuple[Buffer, ...]
    region: int
    sizes: ShapeBucket = ()
    has_empty_sibling: bool = False  # whether its region launches nothing at some other sizes

    @property
    def written(self) -> set[str]:
        pairs = zip(self.kernel.parameters, self.arguments, strict=True)
        return {argument.name for parameter, argument in pairs if parameter in self.kernel.region.outputs}


def launches_of(plan: Plan) -> list[Launch]:
    kernels: dict[Kernel, Kernel] = {}
    launches = []
    for position, (region, variants) in enumerate(zip(plan.program.regions, plan.variants, strict=True)):
        owners = (variant for variant in variants for _ in range(variant.loops))
        has_empty = not all(variant.loops for variant in variants)
        for statement, variant in zip(region.body, owners, strict=True):
            (loop,), originals = anonymous([statement])
            assert isinstance(loop, Loop), "constants are packed before kernels are made"
            kernel = kernels.setdefault(Kernel(loop, variant.schedule), Kernel(loop, variant.schedule))
            arguments = tuple(originals[parameter.name] for parameter in kernel.parameters)
            launches.append(Launch(kernel, arguments, position, variant.sizes, has_empty))
    return launches
