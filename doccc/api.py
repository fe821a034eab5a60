"""`doccc.compile`: checks what the user asked for, and runs the compiler."""

import math
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, get_args

from doccc.codegen.names import check_name
from doccc.directives.reading import read_directives
from doccc.errors import InputError
from doccc.options import (
    QUANTIZED_PRECISIONS,
    ImportOptions,
    Options,
    Precision,
    Progress,
    SizeRange,
    TargetName,
    WeightType,
)
from doccc.report.remarks import RemarkFilter, remarks_of
from doccc.runtime.metadata import read_metadata
from doccc.runtime.model import Model
from doccc.runtime.scratch import Scratch
from doccc.samples import read_samples

if TYPE_CHECKING:
    from doccc.executors.interface import Executor

PathLike = str | os.PathLike[str]
T = TypeVar("T")

Finish = Callable[[Progress | None], None]
"""Writes a library and its header."""

Start = Callable[[Any, Any, Options, Path], Finish]
"""Takes a model, its example inputs, the options and the library's path."""


def compile(
    model: Any,
    example_inputs: Any = None,
    *,
    target: TargetName = "cpu",
    output: PathLike | None = None,
    precision: Precision | None = None,
    weights: WeightType | None = None,
    calibrate: PathLike | Iterable[Any] | None = None,
    arch: str | Sequence[str] | None = None,
    dims: Mapping[str, int | tuple[int, int] | tuple[int, int, int]] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    bounds: Mapping[str, int] | None = None,
    state: Mapping[str, str] | None = None,
    context: int | None = None,
    dynamic_shapes: Any = None,
    input_names: Sequence[str] | Mapping[str, Sequence[str]] | None = None,
    output_names: Sequence[str] | Mapping[str, Sequence[str]] | None = None,
    name: str | None = None,
    schedule: PathLike | Mapping[str, Any] | None = None,
    tune: float | None = None,
    tuner: str | None = None,
    cluster: str | None = None,
    remarks: bool = False,
    dump: PathLike | None = None,
    cache: bool = True,
    jobs: int | None = None,
    emit_source: PathLike | None = None,
) -> Model:
    """Compile a model to a shared library, and return it ready to call.

    `model` is the path of an .onnx or .pt2 file, "file.py:function", an ONNX ModelProto, an ExportedProgram,
    or a torch Module or a NumPy function with its `example_inputs`. The keywords are the options of `doccc
    compile`. With no `output`, the library is a temporary file. The device is first needed at the first call.

    A language model is "hf:NAME", a checkpoint's folder, or a transformers model with no examples.

    A dict of models, in which a module goes as `(module, example_inputs)`, gives a library with a function
    for each. `dynamic_shapes`, `input_names` and `output_names` are then dicts by function too.
    """
    options = Options(
        target=_choice("target", target, get_args(TargetName)),
        precision=None if precision is None else _choice("precision", precision, get_args(Precision)),
        weights=None if weights is None else _choice("weights", weights, get_args(WeightType)),
        archs=tuple(dict.fromkeys(_names("arch", arch) or ())),
        importing=ImportOptions(
            dims={key: _range(key, sizes) for key, sizes in _by_name("dims", dims).items()},
            shapes={key: _shape(key, sizes) for key, sizes in _by_name("shapes", shapes).items()},
            bounds=checked_bounds(bounds),
            state={key: _text(f"state[{key!r}]", name) for key, name in _by_name("state", state).items()},
            context=None if context is None else _integer("context", context, least=2),
            **_naming(
                model, dynamic_shapes=dynamic_shapes, input_names=input_names, output_names=output_names
            ),
        ),
        name=None if name is None else check_name(str(name)),
        dump=None if dump is None else _path("dump", dump),
        cache=bool(cache),
        jobs=None if jobs is None else _integer("jobs", jobs, least=1),
        directives=read_directives(schedule),
        samples=read_samples(calibrate),
        tune=tune,
        tuner=None if tuner is None else _text("tuner", tuner),
        cluster=None if cluster is None else _text("cluster", cluster),
        emit_source=None if emit_source is None else _path("emit_source", emit_source),
    )
    if output is None:
        scratch = Scratch()
        path = scratch.folder / "model.so"
    else:
        scratch, path = None, _path("output", output)
    build(model, example_inputs, options, path)
    for warning in warnings_of(path):
        warnings.warn(warning, stacklevel=2)
    if remarks:
        print_remarks(path, RemarkFilter())
    return Model(path, scratch=scratch)


def build(model: Any, example_inputs: Any, options: Options, output: Path) -> None:
    """Write the library `output` and its header."""
    with builder(options) as start:
        start(model, example_inputs, options, output)(None)


@contextmanager
def builder(options: Options) -> Iterator[Start]:
    """Gives a function that starts a build with these options, or with others that differ only in folders.

    On a cluster the builds that have been started run at once. Here, each runs when it is finished.
    """
    _check_tuning(options)
    _check_calibration(options)
    with ExitStack() as stack:
        executor = None
        if options.cluster and not options.tune:
            from doccc.executors import executor_for

            executor = stack.enter_context(executor_for(options.cluster))
        yield partial(_start, executor)


def _start(
    executor: "Executor | None", model: Any, example_inputs: Any, options: Options, output: Path
) -> Finish:
    """A bad path is refused before any work is done."""
    if isinstance(model, os.PathLike):
        model = os.fspath(model)
    if isinstance(model, Mapping):
        _check_functions(model, example_inputs, options)
    sources = model.values() if isinstance(model, Mapping) else [model]
    _prepare_output(output, [Path(source) for source in sources if isinstance(source, str | os.PathLike)])
    if executor:
        from doccc.batch import finish_build, start_build

        task = start_build(model, options, output, executor)
        return lambda progress: finish_build(task, output)

    from doccc.compiler import compile_model

    return partial(compile_model, model, example_inputs, options, output)


def warnings_of(library: Path) -> list[str]:
    """Of directives and of the tuner. They are read from the library, so one from the cache has them."""
    functions = read_metadata(library).of_each_function()
    found = {each.signature.function: each.report()["warnings"] for each in functions}
    return list(
        dict.fromkeys(
            warning
            if all(warning in other for other in found.values())
            else f"in function {name!r}: {warning}"
            for name, own in found.items()
            for warning in own
        )
    )


def print_remarks(library: Path, wanted: RemarkFilter) -> None:
    """They are read from the library, so one from the cache has them too."""
    for line in remarks_of(read_metadata(library).of_each_function(), wanted):
        print(line, file=sys.stderr)


def _check_functions(models: Mapping[Any, Any], example_inputs: Any, options: Options) -> None:
    if not models:
        raise InputError("a dict of functions needs at least one")
    for name, model in models.items():
        if hasattr(model, "dtype") and hasattr(model, "shape"):
            raise InputError("a state dict holds only weights: load it into its module, and compile that")
        if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
            raise InputError(f"a function's name has only letters, digits and _, unlike {name!r}")
        if isinstance(model, tuple) and len(model) != 2:
            raise InputError(f"the function {name!r} must be a model, or a module and its example inputs")
    if example_inputs is not None:
        raise InputError("in a dict of functions, each module goes with its own examples: (module, examples)")
    if options.samples and len(models) > 1:
        raise InputError("samples to calibrate on fit one function: compile it alone, or use weights=")


def _naming(model: Any, **keywords: Any) -> dict[str, Any]:
    """The import options that each of several functions has for itself."""

    def checked(keyword: str, value: Any) -> Any:
        return value if keyword == "dynamic_shapes" else _distinct(keyword, _names(keyword, value))

    if not isinstance(model, Mapping):
        return {keyword: checked(keyword, value) for keyword, value in keywords.items()}
    by_function: dict[str, dict[str, Any]] = {}
    for keyword, values in keywords.items():
        for function, value in _by_name(keyword, values).items():
            if function not in model:
                raise InputError(f"{keyword} goes by function here, and there is no function {function!r}")
            by_function.setdefault(function, {})[keyword] = checked(keyword, value)
    return {"by_function": by_function}


def _check_tuning(options: Options) -> None:
    seconds = options.tune
    if seconds is not None and (
        isinstance(seconds, bool) or not isinstance(seconds, Real) or not 0 < seconds < math.inf
    ):
        raise InputError(f"tune must be a positive number of seconds, not {seconds!r}")
    if options.tuner is not None:
        from doccc.tuner.client import Client

        Client(options.tuner)
    if options.cluster is None:
        return
    if not options.cluster:
        raise InputError("the cluster's address is empty")
    if options.tuner:
        raise InputError(
            "a tuner's server does the measuring: give the cluster to `doccc tuner serve` instead"
        )
    if not options.tune and (options.dump or options.emit_source):
        raise InputError("a model that is compiled on a cluster cannot dump its stages or emit its sources")


def _check_calibration(options: Options) -> None:
    precisions = {options.precision, *(entry.precision for entry in options.directives)}
    if options.samples and precisions.isdisjoint(QUANTIZED_PRECISIONS):
        raise InputError(
            "samples to calibrate on need the precision int8 or fp8, from an option or a directive"
        )


def _prepare_output(output: Path, sources: Sequence[Path]) -> None:
    try:
        if output.is_dir():
            raise InputError(f"the output {output} is a folder: give the library's own path")
        if output.suffix in (".h", ".onnx", ".pt2", ".py"):
            raise InputError(f"the output {output} has the name of a source file: end it in .so")
        if output.exists() and not output.is_file():
            raise InputError(f"the output {output} is not an ordinary file")
        if output.exists() and any(source.exists() and output.samefile(source) for source in sources):
            raise InputError(f"the output {output} is the model itself")
        output.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {output}: {error.strerror}") from error
    if not os.access(output.parent, os.W_OK):
        raise InputError(f"cannot write {output}: its folder is read-only")


def _choice(keyword: str, value: T, choices: Sequence[str]) -> T:
    if value not in choices:
        raise InputError(f"{keyword} must be one of {', '.join(choices)}, not {value!r}")
    return value


def _integer(what: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{what} must be an integer of at least {least}, not {value!r}")
    return int(value)


def _path(keyword: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{keyword} must be a path, not {value!r}")
    return Path(value)


def _text(keyword: str, value: object) -> str:
    if not isinstance(value, str):
        raise InputError(f"{keyword} must be a string, not {value!r}")
    return value


def _names(keyword: str, value: object) -> tuple[str, ...] | None:
    if value is None:
        return None
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(name, str) and name for name in names):
        raise InputError(f"{keyword} must be a name or a list of names, not {value!r}")
    return tuple(map(str, names))


def _distinct(keyword: str, names: tuple[str, ...] | None) -> tuple[str, ...] | None:
    if names and len(set(names)) < len(names):
        raise InputError(f"{keyword} has the same name twice: {names}")
    return names


def _by_name(keyword: str, value: object) -> Mapping[str, object]:
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise InputError(f"{keyword} must be a dict with names as its keys, not {value!r}")
    return value


def _range(name: str, value: object) -> SizeRange:
    is_range = isinstance(value, tuple | list) and len(value) in (2, 3)
    low, high, step, *_ = (*value, 1) if is_range else (value, value, 1)  # type: ignore[misc]
    smallest = _integer(f"the size of dimension {name!r}", low, least=0)
    largest = _integer(f"the largest size of dimension {name!r}", high, least=smallest)
    return SizeRange(smallest, largest, _integer(f"the step of dimension {name!r}", step, least=1))


def checked_bounds(bounds: object) -> dict[str, int]:
    given = _by_name("bounds", bounds).items()
    return {name: _integer(f"the bound of {name!r}", most, least=1) for name, most in given}


def _shape(name: str, value: object) -> tuple[int, ...]:
    if not isinstance(value, tuple | list):
        raise InputError(f"the shape of input {name!r} must be a tuple of sizes, not {value!r}")
    return tuple(_integer(f"each size of input {name!r}", size, least=0) for size in value)
