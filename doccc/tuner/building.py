"""Builds the proxy benchmark with given schedules. An executor runs this in a process of its own."""

import tempfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from doccc.backends import backend_for
from doccc.codegen.backend import Backend, Objects
from doccc.codegen.cache import Cache
from doccc.codegen.library import Function, link_library
from doccc.codegen.toolchain import Built, Unit
from doccc.ir.addressing import evaluate
from doccc.ir.index import Atom
from doccc.ir.program import Region
from doccc.options import Options, TargetName
from doccc.runtime.metadata import MAIN
from doccc.schedule.packing import pack_constants
from doccc.schedule.plan import Plan
from doccc.schedule.scheduler import apply_choices
from doccc.schedule.selection import Choice
from doccc.tuner.messages import Part, Record
from doccc.tuner.proxy_benchmark import Instance, apart, benchmark_points, instance_program, joined_program
from doccc.tuner.space import schedule_of
from doccc.tuner.timing import Libraries, Library
from doccc.tuner.workload import sizes_of


@dataclass(frozen=True)
class BuildSpec:
    """What one build of the benchmark holds.

    `schedules` has, for each instance, a schedule for each part of its sizes. `checked` has the positions of
    the instances whose results will be compared with the baseline's.
    """

    target: TargetName
    arch: str
    instances: Sequence[Instance]
    schedules: Sequence[Sequence[tuple[Part, Record]]]
    checked: Collection[int]


def backend_of(target: TargetName, arch: str) -> Backend:
    """For this machine's own CPU it has the real caches and cores, as a build with no --arch would."""
    named = backend_for(Options(target, archs=(arch,)))
    own = backend_for(Options(target)) if named.device(arch) else named
    return own if own.archs == named.archs else named


def build(spec: BuildSpec, folder: Path | None, jobs: int, uses_cache: bool) -> Libraries:
    """The libraries are left in `folder`. With none, their contents are returned."""
    backend, store = backend_of(spec.target, spec.arch), Cache(enabled=uses_cache)
    (arch,) = backend.architectures
    program = joined_program(spec.instances)

    def choose(position: int, region: Region) -> Iterator[Choice]:
        instance = spec.instances[position]
        dims = instance_program(instance.text, instance.dims).signature.all_dims
        for part, record in spec.schedules[position]:
            yield Choice(sizes_of(part, dims), schedule_of(record, region, arch), "tuned")

    joined = pack_constants(apply_choices(program, arch, choose))
    plans = {
        "joined": joined,
        "apart": replace(joined, program=apart(program, joined.program, spec.checked)),
    }
    work = Path(tempfile.mkdtemp())  # the executor removes it when this process ends
    compiled: dict[Unit, Built] = {}

    def compile_units(units: Sequence[Unit]) -> list[Built]:
        """The two plans have the same kernels, which are compiled once even with no cache."""
        new = [unit for unit in units if unit not in compiled]
        compiled.update(zip(new, backend.toolchain.build(new, work, store, jobs=jobs), strict=True))
        return [compiled[unit] for unit in units]

    libraries = []
    for name, plan in plans.items():
        path = (folder or work) / f"{name}.so"
        _link(plan, backend.build([[plan]], compile_units), spec.target, backend, store, path)
        libraries.append(Library(path if folder else path.read_bytes(), _shapes(plan, spec.instances)))
    return Libraries(*libraries)


def _link(
    plan: Plan, objects: Objects, target: TargetName, backend: Backend, store: Cache, path: Path
) -> None:
    link_library(
        path,
        name=None,
        target=target,
        archs=backend.archs,
        functions={MAIN: Function(plan.program.signature, {"regions": [{}] * len(plan.program.regions)})},
        objects=objects.files,
        blobs=objects.blobs,
        toolchain=backend.toolchain,
        cache=store,
    )


def _shapes(plan: Plan, instances: Sequence[Instance]) -> list[list[tuple[int, ...]]]:
    inputs = plan.program.signature.inputs
    points: list[dict[Atom, int]] = [dict(sizes.items()) for sizes in benchmark_points(instances)]
    return [[tuple(int(evaluate(size, at)) for size in port.shape) for port in inputs] for at in points]
