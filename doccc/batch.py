"""Compiles whole models on a cluster's workers. Their files go there, and the libraries come back."""

import io
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from doccc.backends import backend_for
from doccc.codegen.library import write_library
from doccc.compiler import compile_model
from doccc.errors import CompileError, InputError
from doccc.executors.interface import Executor, Task
from doccc.frontend import files_of
from doccc.frontend.custom import OPERATORS
from doccc.options import Options
from doccc.tuner.store import Store


@dataclass(frozen=True)
class _Order:
    """`files` are named from the model's folder. `chips` tells whether a worker is like the client."""

    model: str
    files: Mapping[str, bytes]
    options: Options
    library: str
    archs: tuple[str, ...]
    chips: object
    store: bytes | None


def start_build(model: object, options: Options, output: Path, executor: Executor) -> Task[list[bytes]]:
    if not isinstance(model, str):
        raise InputError("only a model in a file can be compiled on a cluster; with tune=, any can use one")
    if OPERATORS:
        raise InputError(
            "a cluster's workers do not have the custom operators: compile without it, or with tune="
        )
    backend = backend_for(options)
    files = {name: path.read_bytes() for name, path in files_of(model).items()}
    if outside := [name for name in files if Path(name).is_absolute() or ".." in Path(name).parts]:
        raise InputError(f"to go to a cluster, {model} must name {outside[0]!r} from its own folder down")
    store = Store(options.store).copy()
    order = _Order(Path(model).name, files, options, output.name, backend.archs, _chips(options), store)
    return executor.start(_build, order, seconds=None)


def finish_build(task: Task[list[bytes]], output: Path) -> None:
    code, declarations = task.result()
    write_library(output, io.BytesIO(code), declarations)


def _chips(options: Options) -> object:
    backend = backend_for(options)
    return [(arch.chip, backend.device(arch.name)) for arch in backend.architectures]


def _build(order: _Order) -> list[bytes]:
    """Runs on a worker, in a process and a temporary folder that end with it."""
    folder = Path(tempfile.mkdtemp())
    for name, contents in order.files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents)
    os.chdir(folder)
    # With no --arch, the library is for the client's chip, which this worker may not have.
    options = (
        order.options if _chips(order.options) == order.chips else replace(order.options, archs=order.archs)
    )
    output = Path(tempfile.mkdtemp(), order.library)
    store = output.with_suffix(".sqlite")
    if order.store:
        store.write_bytes(order.store)
    try:
        compile_model(order.model, None, replace(options, cluster=None, store=store), output)
    except CompileError as error:
        raise CompileError(
            f"{str(error).splitlines()[0]}\nBuild it without --cluster to keep the log."
        ) from None
    return [output.read_bytes(), output.with_suffix(".h").read_bytes()]
