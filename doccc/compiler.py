"""The whole pipeline, from a model to a shared library."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from doccc.analysis.input_values import valid_values
from doccc.backends import backend_for
from doccc.codegen.backend import Backend, Emission
from doccc.codegen.cache import Cache, digest
from doccc.codegen.export import Export
from doccc.codegen.faults import FaultingNodes
from doccc.codegen.header import describe
from doccc.codegen.library import Function, link_library, restore_library
from doccc.codegen.state import shared_state
from doccc.codegen.toolchain import environment_digest, scratch_folder
from doccc.cores import usable_cores
from doccc.directives.entries import Ranges
from doccc.directives.functions import directives_by_function, warnings_by_function
from doccc.directives.matching import Directives
from doccc.errors import InputError
from doccc.frontend import fingerprint, import_model
from doccc.frontend.functions import Imported, blaming, import_functions
from doccc.frontend.language import import_language_model, is_language_model
from doccc.ir.phases import Phase
from doccc.ir.program import Program
from doccc.ir.types import Array
from doccc.ir.verifier import verify_phase
from doccc.options import ImportOptions, Options, Progress, Scheme
from doccc.passes.pipeline import Observer, optimize
from doccc.passes.quantizer import Quantizer
from doccc.report.dump import Dump
from doccc.report.regions import describe_build
from doccc.runtime.metadata import MAIN
from doccc.runtime.model import load
from doccc.samples import blamed_on, digest_of, fitted
from doccc.schedule.packed_tables import pack_tables
from doccc.schedule.packing import Packer
from doccc.schedule.plan import Plan
from doccc.schedule.scheduler import schedule
from doccc.schedule.shared_weights import packed_alike
from doccc.schedule.tied_tables import tie_tables
from doccc.tuner.budget import shares_of
from doccc.tuner.consult import Consultation, consult, store_state


def compile_model(
    model: Any, example_inputs: Any, options: Options, output: Path, progress: Progress | None = None
) -> None:
    """Writes the library `output` and its header. A model file that was built before comes from the cache.

    `model` may be several functions by name.
    """
    backend = backend_for(options)
    store = Cache(enabled=options.cache)
    key = _library_key(model, options, backend, output)
    if not (key and restore_library(output, store, key)):
        _build(model, example_inputs, options, backend, store, key, output, progress)


@dataclass(frozen=True)
class _Optimized:
    """One function in canonical regions. `title` is its name if the library has several."""

    title: str | None
    program: Program
    dump: Dump
    importing: ImportOptions
    directives: Directives
    schemes: dict[str, Scheme]
    faulting: FaultingNodes
    valid_values: dict[str, tuple[int, int]]
    tuner: Consultation = field(default_factory=Consultation)


def _build(
    model: Any,
    example_inputs: Any,
    options: Options,
    backend: Backend,
    store: Cache,
    key: str | None,
    output: Path,
    progress: Progress | None,
) -> None:
    dump, export = Dump(options.dump, progress), Export(options.emit_source, backend.toolchain)
    imported, sections = _imported(model, example_inputs, options, progress)
    shared_state({name: each.program.signature for name, each in imported.items()})  # refuses a mismatch
    directives = _directives(imported, options, backend)
    titles = {name: name if len(imported) > 1 else None for name in imported}
    functions = {
        name: _optimized(title, imported.pop(name), directives[name], options, backend, dump, progress)
        for name, title in titles.items()
    }
    functions = _tuned(functions, options, backend, progress)
    with scratch_folder() as folder:
        plans = _packed_plans(functions, backend, folder)
        for name, function in functions.items():  # frees the constants that were packed into others
            functions[name] = replace(function, program=replace(function.program, constants={}))
        jobs = options.jobs or usable_cores()
        build = partial(backend.toolchain.build, folder=folder, cache=store, jobs=jobs, progress=progress)
        objects = backend.build(
            [*plans.values()], lambda units: export.record(units, build(dump.sources(units)))
        )
        nodes = {name: function.program.node_names for name, function in functions.items()}
        warnings = warnings_by_function(directives, nodes)
        described = {
            name: _described(function, plans[name], emission, warnings[name], options, backend)
            for (name, function), emission in zip(functions.items(), objects.functions, strict=True)
        }
        link_library(
            output,
            name=options.name,
            target=options.target,
            archs=backend.archs,
            functions=described,
            objects=objects.files,
            blobs=objects.blobs,
            toolchain=backend.toolchain,
            cache=store,
            sections=sections,
            key=key,
            export=export,
        )


def _imported(
    model: Any, example_inputs: Any, options: Options, progress: Progress | None
) -> tuple[dict[str, Imported], dict[str, bytes]]:
    """The functions, and any ELF sections that the front end wants beside them."""
    importing = options.importing
    if is_language_model(model, example_inputs, importing):
        programs, record = import_language_model(model, options, progress)
        return {name: Imported(program, importing) for name, program in programs.items()}, record.sections()
    if importing.context is not None:
        raise InputError(
            "--context is for a language model: hf:NAME, its folder or ONNX file, or one with no examples"
        )
    if isinstance(model, Mapping):
        return import_functions(model, importing), {}
    program = model if isinstance(model, Program) else import_model(model, example_inputs, importing)
    return {MAIN: Imported(program, importing)}, {}


def _optimized(
    title: str | None,
    function: Imported,
    directives: Directives,
    options: Options,
    backend: Backend,
    dump: Dump,
    progress: Progress | None,
) -> _Optimized:
    dump = dump if title is None else dump.of_function(title)
    program, importing = function
    del function  # so that constants are freed as passes replace them
    with blaming(title):
        program = dump.stage("import", program)
        verify_phase(program, Phase.IMPORTED)
        faulting, values = FaultingNodes(program), valid_values(program)
        quantizer = _quantizer(program, options, progress)
        program = canonical_program(program, options, backend, directives, quantizer, dump.stage)
    return _Optimized(title, program, dump, importing, directives, quantizer.schemes, faulting, values)


def canonical_program(
    imported: Program,
    options: Options,
    backend: Backend,
    directives: Directives,
    quantizer: Quantizer,
    observe: Observer = lambda _, program: program,
) -> Program:
    """The passes, as a build with these options runs them."""
    return optimize(
        imported, backend.limits, backend.multiply, observe, directives, quantizer, options.weights
    )


def _tuned(
    functions: Mapping[str, _Optimized], options: Options, backend: Backend, progress: Progress | None
) -> dict[str, _Optimized]:
    programs, tuned = {name: function.program for name, function in functions.items()}, {}
    seconds = shares_of(options.tune, programs) if options.tune else {}
    for name, function in functions.items():
        each = replace(options, tune=seconds.get(name))
        others = [other.program for other in functions.values() if other is not function]
        program = pack_tables(function.program, backend.architectures[0].packed_strip, others)
        tuned[name] = replace(function, program=program, tuner=consult(program, backend, each, progress))
    return tuned


def _packed_plans(
    functions: Mapping[str, _Optimized], backend: Backend, folder: Path
) -> dict[str, list[Plan]]:
    """Each function's plan for each architecture."""
    packer = Packer(folder, len(functions) * len(backend.architectures))
    plans: dict[str, list[Plan]] = {name: [] for name in functions}
    for arch in backend.architectures:
        alike = packed_alike({name: function.program for name, function in functions.items()}, arch)
        scheduled = {}
        for name, function in functions.items():
            tuned = {**alike[name], **{key: own for key, own in function.tuner.schedules.items() if own}}
            with blaming(function.title):
                scheduled[name] = schedule(function.program, arch, function.directives, tuned)
        for name, function in functions.items():
            others = [plan for other, plan in scheduled.items() if other != name]
            plan = function.dump.plan("schedule", tie_tables(scheduled[name], others))
            verify_phase(plan.program, Phase.SCHEDULED)
            plans[name].append(function.dump.plan("pack", packer.packed(plan, arch)))
    return plans


def _described(
    function: _Optimized,
    plans: Sequence[Plan],
    emission: Emission,
    warnings: Sequence[str],
    options: Options,
    backend: Backend,
) -> Function:
    program, tuner = function.program, function.tuner
    importing = replace(function.importing, dynamic_shapes=None)  # which holds PyTorch's own objects
    recorded = Options(options.target, options.precision, backend.archs, importing, weights=options.weights)
    report, appendix = describe_build(
        program,
        plans,
        emission,
        function.directives,
        recorded,
        tuner.account,
        [*warnings, *tuner.warnings],
        function.schemes,
    )
    places = [function.faulting.place_of(check, program) for check in emission.checks]
    return Function(program.signature, report, appendix, places, function.valid_values)


def _quantizer(program: Program, options: Options, progress: Progress | None) -> Quantizer:
    """Samples that do not fit are refused before any work is done."""
    if not options.samples:
        return Quantizer(options.precision)
    samples = list(fitted(options.samples, describe(program.signature, "model", "cpu", "", ())))

    def run_samples(tapped: Program) -> Iterator[Sequence[Array]]:
        """In a float32 library for this machine's CPU, whatever the target."""
        with scratch_folder() as folder:
            compile_model(tapped, None, Options(cache=options.cache, jobs=options.jobs), folder / "float.so")
            with load(folder / "float.so") as library:
                names = [tensor.name for tensor in library.inputs]
                for done, sample in enumerate(samples):
                    if progress:
                        progress("calibrate", done, len(samples))
                    with blamed_on(sample):
                        outputs = library.run(dict(zip(names, sample.arrays, strict=True)), seed=done)
                    yield list(outputs.values())

    return Quantizer(options.precision, run_samples)


def directives_for(program: Program, options: Options, backend: Backend) -> Directives:
    return Directives(options.directives, options.target, backend.archs, _ranges(program, options.importing))


def _directives(
    functions: Mapping[str, Imported], options: Options, backend: Backend
) -> dict[str, Directives]:
    ranges = {name: _ranges(*function) for name, function in functions.items()}
    return directives_by_function(options.directives, options.target, backend.archs, ranges)


def _ranges(program: Program, options: ImportOptions) -> Ranges:
    ranges = {name: (low, high) for name, (low, high, *_) in options.dims.items()}
    return ranges | {dim.name: (dim.low, dim.high) for dim in program.signature.dims}


def _library_key(model: Any, options: Options, backend: Backend, output: Path) -> str | None:
    """None where the stages must run: to write their files, to tune, or unless the model is just a file."""
    writes_stages = options.dump is not None or options.emit_source is not None
    tuned = store_state(options, backend) if options.cache and not writes_stages else None
    contents = tuned and not is_language_model(model, None, options.importing) and fingerprint(model)
    if not (tuned and contents):
        return None
    choices = repr(
        (options.target, options.precision, options.weights, options.importing, options.name, output.name)
    )
    tools = digest(backend.key, environment_digest(), _compiler_digest())
    return digest(contents, choices, repr(options.directives), digest_of(options.samples), tuned, tools)


@cache
def _compiler_digest() -> str:
    files = sorted(p for p in Path(__file__).parent.rglob("*") if p.suffix in (".py", ".h", ".cuh", ".cc"))
    return digest(*(path.read_bytes() for path in files))
