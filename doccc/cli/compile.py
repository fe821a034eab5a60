"""`doccc compile`."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from doccc.cli.failures import report_failure
from doccc.cli.parsing import parse_bounds, parse_dims, parse_functions, parse_shapes, parse_state
from doccc.cli.reporting import RemarkKindOption, RemarkPassOption, RemarksOption, remark_filter
from doccc.errors import InputError
from doccc.options import ImportOptions, Options, Precision, Progress, TargetName, WeightType
from doccc.report.text import quantity


def compile(
    invocation: typer.Context,
    models: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL",
            help="x.onnx, hf:NAME, a checkpoint's folder, or trusted code: x.pt2 or file.py:function. "
            "NAME=MODEL makes it a function.",
        ),
    ],
    target: Annotated[TargetName, typer.Option(help="What the library runs on.")] = "cpu",
    output: Annotated[
        str | None,
        typer.Option("-o", "--output", metavar="PATH", help="The library or, for several models, a folder."),
    ] = None,
    precision: Annotated[Precision | None, typer.Option(help="The type to compute in.")] = None,
    weights: Annotated[WeightType | None, typer.Option(help="Quantize the weights to this type.")] = None,
    calibrate: Annotated[
        Path | None,
        typer.Option(metavar="SAMPLES", help="An .npz of inputs, or a folder of them, for int8 or fp8."),
    ] = None,
    arch: Annotated[
        list[str] | None, typer.Option("--arch", metavar="ARCH", help="A chip to build for, if not this one.")
    ] = None,
    dim: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=N|MIN..MAX[:STEP]", help="The size or range of a dimension."),
    ] = None,
    bound: Annotated[
        list[str] | None,
        typer.Option(metavar="NODE=N", help="The most that the data may make a node's size."),
    ] = None,
    shape: Annotated[
        list[str] | None, typer.Option(metavar="INPUT=1x3x224x224", help="The shape of an input.")
    ] = None,
    state: Annotated[
        list[str] | None,
        typer.Option(metavar="OUTPUT=INPUT", help="An ONNX output that feeds an input of the next call."),
    ] = None,
    context: Annotated[
        int | None, typer.Option(min=2, metavar="N", help="The most tokens that a language model holds.")
    ] = None,
    operators: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE.py", help="Trusted code that defines operators with @doccc.operator."),
    ] = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="What every C symbol starts with.")
    ] = None,
    schedule: Annotated[
        Path | None, typer.Option(metavar="FILE.toml", help="Directives that steer the schedule.")
    ] = None,
    tune: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Search this long for faster schedules.")
    ] = None,
    tuner: Annotated[
        str | None, typer.Option(metavar="URL", help="A server that has schedules, and measures with --tune.")
    ] = None,
    cluster: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="A Dask scheduler, whose workers tune or compile.")
    ] = None,
    remarks: RemarksOption = False,
    remark_kind: RemarkKindOption = None,
    remark_pass: RemarkPassOption = None,
    dump: Annotated[Path | None, typer.Option(metavar="DIR", help="Write each stage's program here.")] = None,
    emit_source: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write sources, weights and a Makefile here.")
    ] = None,
    no_cache: Annotated[bool, typer.Option("--no-cache", help="Neither read nor write the cache.")] = False,
    jobs: Annotated[
        int | None, typer.Option("-j", "--jobs", min=1, metavar="N", help="How many compilers run at once.")
    ] = None,
) -> None:
    """Compile each model to a shared library and a C header."""
    from doccc.api import builder, print_remarks, warnings_of
    from doccc.codegen.names import check_name
    from doccc.directives.reading import read_directives
    from doccc.frontend.model_files import checked
    from doccc.frontend.scripts import run_file
    from doccc.samples import read_samples

    for file in operators or ():
        run_file(checked(file))
    wanted = remark_filter(remarks, remark_kind, remark_pass)
    functions = parse_functions(models)
    several = len(models) > 1 and not functions
    if several and name is not None:
        raise InputError("--name is for one model, because libraries with one name cannot be linked together")
    options = Options(
        target=target,
        precision=precision,
        weights=weights,
        archs=tuple(dict.fromkeys(arch or ())),
        importing=ImportOptions(
            dims=parse_dims(dim),
            shapes=parse_shapes(shape),
            bounds=parse_bounds(bound),
            state=parse_state(state),
            context=context,
        ),
        name=None if name is None else check_name(name),
        dump=dump,
        cache=not no_cache,
        jobs=jobs,
        directives=read_directives(schedule),
        samples=read_samples(calibrate),
        emit_source=emit_source,
        tune=tune,
        tuner=tuner,
        cluster=cluster,
    )

    if functions and not _is_file(output):
        raise InputError("a library of functions needs a name: give its path with -o")
    destinations, statuses = _destinations(models[:1] if functions else models, output), set()

    @contextmanager
    def reporting(model: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            statuses.add(
                report_failure(error, debug=bool(invocation.obj), subject=model if several else None)
            )

    with builder(options) as start:
        started = {}
        for library, model in destinations.items():
            with reporting(model):
                own = _with_own_folders(options, library.stem) if several else options
                started[library] = start(functions or model, None, own, library)
        for position, (library, finish) in enumerate(started.items(), start=1):
            model, beginning = destinations[library], time.perf_counter()
            with reporting(model):
                with _progress_bar(f"[{position}/{len(started)}] " * several + library.name) as progress:
                    finish(progress)
                for warning in warnings_of(library):
                    print(f"warning: {f'{model}: ' * several}{warning}", file=sys.stderr)
                if wanted:
                    print_remarks(library, wanted)
                size, seconds = quantity(library.stat().st_size, "B"), time.perf_counter() - beginning
                print(f"{library}: {size}, built for {target} in {seconds:.1f} s", flush=True)
    # The status blames the input only if every failure does.
    raise typer.Exit(min(statuses, default=0))


def _with_own_folders(options: Options, name: str) -> Options:
    """Each of several models dumps and emits into a folder of its own."""
    dump, sources = options.dump, options.emit_source
    return replace(options, dump=dump and dump / name, emit_source=sources and sources / name)


def _is_file(output: str | None) -> bool:
    return bool(output and not output.endswith("/") and not Path(output).is_dir())


def _destinations(models: Sequence[str], output: str | None) -> dict[Path, str]:
    """Each library's path, and the model that it is compiled from."""
    folder = Path(output or ".")
    if output and len(models) == 1 and _is_file(output):
        return {Path(output): models[0]}
    destinations: dict[Path, str] = {}
    for model in models:
        library = folder / f"{_stem_for(model)}.so"
        if library in destinations:
            raise InputError(f"{destinations[library]} and {model} would both be written to {library}")
        destinations[library] = model
    return destinations


def _stem_for(model: str) -> str:
    """A checkpoint's name may have dots, and has no suffix."""
    from doccc.frontend.language import HUB_PREFIX, is_checkpoint

    if is_checkpoint(model):
        return Path(model.removeprefix(HUB_PREFIX).partition("@")[0]).resolve().name
    file, _, function = model.rpartition(":")
    return function if file.endswith(".py") else Path(model).stem


@contextmanager
def _progress_bar(title: str) -> Iterator[Progress | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from tqdm import tqdm

    with tqdm(desc=title, total=1, leave=False, bar_format="{desc} |{bar}| {n}/{total} {elapsed}") as bar:

        def show(stage: str, done: int, total: int) -> None:
            bar.total, bar.n = total, done
            bar.set_description_str(f"{title}: {stage}")

        yield show
