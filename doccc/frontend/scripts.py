"""Runs the Python files that a user names: `file.py:function` for a model, or a file of custom operators."""

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from doccc.errors import InputError
from doccc.frontend.sizes import require


def run_file(file: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"doccc_model_{file.stem}", file)
    if not (spec and spec.loader):
        raise InputError(f"{file} is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with _running(file, str(file)):
        spec.loader.exec_module(module)
    return module


def call_function(file: Path, name: str) -> Any:
    function: Any = getattr(run_file(file), name, None)
    require(callable(function), f"{file} has no function {name!r}")
    with _running(file, f"{file}:{name}"):
        return function()


def needs_torch(error: ModuleNotFoundError) -> InputError:
    return InputError(f"this model needs PyTorch: pip install 'doccc[torch]' ({error})")


@contextmanager
def _running(file: Path, what: str) -> Iterator[None]:
    """The user's code may import its neighbours, and may raise anything."""
    folder = str(file.parent.resolve())
    sys.path.insert(0, folder)
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name in ("torch", None):
            raise needs_torch(error) from error
        summary = str(error).strip().partition("\n")[0]
        raise InputError(f"{what} failed: {type(error).__name__}: {summary}") from error
    finally:
        sys.path.remove(folder)
