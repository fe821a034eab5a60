"""The front ends: a model in, a program of one nest for each primitive out."""

import hashlib
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from types import FunctionType
from typing import Any

from doccc.errors import InputError
from doccc.frontend.custom import OPERATORS
from doccc.frontend.language import is_checkpoint
from doccc.frontend.model_files import ONNX_SUFFIXES, checked, unknown_kind
from doccc.frontend.scripts import call_function, needs_torch
from doccc.ir.printer import program_text
from doccc.ir.program import Program
from doccc.options import ImportOptions
from doccc.wrapped import unwrapped

_FUNCTION = re.compile(r"(.+\.py):([^:/]+)", re.DOTALL)


def import_model(model: Any, example_inputs: Any, options: ImportOptions) -> Program:
    """`model` is a path, `file.py:function`, a ModelProto, an ExportedProgram, or a module or a function."""
    loaded = load_model(model, example_inputs, options)
    if isinstance(loaded, Program):
        return loaded
    if is_exported(loaded):
        from doccc.frontend.torch.importer import import_exported

        return import_exported(loaded, options)
    from doccc.frontend.onnx.importer import import_onnx

    return import_onnx(loaded, options)


def load_model(model: Any, example_inputs: Any, options: ImportOptions) -> Any:
    """The model as an ExportedProgram, a ModelProto, the path of an ONNX file, or a function's program."""
    if is_checkpoint(model) and example_inputs is None:
        raise InputError(f"{model} is a language model's checkpoint, which makes a library by itself")
    if example_inputs is None and (script := _FUNCTION.fullmatch(str(_path_of(model)))):
        model, example_inputs = _made_by(Path(script[1]), script[2])
    if _is_function(model):
        from doccc.frontend.numpy.importer import import_function

        return import_function(model, example_inputs, options)
    path = _path_of(model)
    is_module = _is_instance(model, "torch.nn", "Module")
    if example_inputs is not None and not is_module:
        raise InputError("example inputs go only with a torch.nn.Module or a function")
    if options.dynamic_shapes is not None and not is_module:
        raise InputError("dynamic_shapes goes only with a torch.nn.Module; for any other model, give dims")
    if _is_instance(model, "onnx", "ModelProto") or (path and path.suffix.lower() in ONNX_SUFFIXES):
        return checked(path) if path else model
    if path and checked(path).suffix.lower() != ".pt2":
        raise unknown_kind(path)
    if not (path or is_module or is_exported(model)):
        what = "a state dict holds only weights" if isinstance(model, dict) else f"not {type(model).__name__}"
        raise InputError(
            "a model is a path, an onnx.ModelProto, a torch.nn.Module, an ExportedProgram or a function; "
            + what
        )
    try:
        from doccc.frontend.torch import exporting
    except ModuleNotFoundError as error:
        raise needs_torch(error) from error
    return exporting.exported(exporting.load(path) if path else model, example_inputs, options)


def _made_by(file: Path, name: str) -> tuple[Any, Any]:
    """The model and the examples that the user's function gives."""
    result = call_function(checked(file), name)
    if is_exported(result):
        return result, None
    model, examples = result if isinstance(result, tuple | list) and len(result) == 2 else (None, None)
    if not (_is_function(model) or _is_instance(model, "torch.nn", "Module")):
        raise InputError(f"{file}:{name} must return (module, example_inputs) or (function, example_inputs)")
    return model, examples


def _is_function(model: Any) -> bool:
    return isinstance(unwrapped(model), FunctionType)


def is_exported(model: Any) -> bool:
    return _is_instance(model, "torch.export", "ExportedProgram")


def files_of(model: str | Path) -> dict[str, Path]:
    """A model's own file and those of its external data, by their names in its folder."""
    if is_checkpoint(model):
        raise InputError(f"{model} is a language model's checkpoint, which cannot be sent to a cluster")
    function = _FUNCTION.fullmatch(str(model))
    path = checked(Path(function[1] if function else model))
    if path.suffix.lower() not in ONNX_SUFFIXES:
        return {path.name: path}
    from doccc.frontend.onnx.loading import data_files

    return {path.name: path, **data_files(path)}


def fingerprint(model: Any) -> str | None:
    """A hash of all that a model's files hold, or of a function's program. None for any other model."""
    if isinstance(model, Program) and model.is_imperative:
        return _digest_of(model)
    if OPERATORS:  # Only an import tells what they read of their surroundings.
        return None
    if isinstance(model, Mapping):
        each = {name: fingerprint(function) for name, function in model.items()}
        return repr(each) if all(each.values()) else None
    path = _path_of(model)
    if path is None or is_checkpoint(path) or path.suffix.lower() not in (*ONNX_SUFFIXES, ".pt2"):
        return None
    digest = hashlib.sha256()
    for file in files_of(path).values():
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()


def _digest_of(program: Program) -> str:
    """Remarks and faults name the user's lines, so those are part of it."""
    digest = hashlib.sha256(f"{program_text(program)}{[nest.sources for nest in program.nests]}".encode())
    for array in program.constants.values():
        digest.update(array.tobytes())
    return digest.hexdigest()


def _path_of(model: Any) -> Path | None:
    return Path(model) if isinstance(model, str | os.PathLike) else None


def _is_instance(model: Any, module: str, name: str) -> bool:
    """An object of a framework's class implies that the framework is loaded, so this imports nothing."""
    return module in sys.modules and isinstance(model, getattr(sys.modules[module], name))
