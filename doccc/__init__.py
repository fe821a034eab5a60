"""Compile ONNX and PyTorch models and NumPy functions to fast shared libraries, and call them.

The names here are the whole public interface; every other submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from doccc.errors import CompileError, DeviceError, Error, InputError
from doccc.version import VERSION

if TYPE_CHECKING:
    from doccc import onnx_backend
    from doccc.api import compile
    from doccc.dispatch import jit
    from doccc.frontend.custom import operator
    from doccc.runtime.model import Model, load
    from doccc.runtime.state import State

__version__ = VERSION
__all__ = [
    "CompileError",
    "DeviceError",
    "Error",
    "InputError",
    "Model",
    "State",
    "compile",
    "jit",
    "load",
    "onnx_backend",
    "operator",
]

# Imported on first use, so that loading a library never imports the compiler.
_HOMES = {
    "compile": "doccc.api",
    "jit": "doccc.dispatch",
    "load": "doccc.runtime.model",
    "operator": "doccc.frontend.custom",
    "Model": "doccc.runtime.model",
    "State": "doccc.runtime.state",
}


def __getattr__(name: str) -> object:
    if name == "onnx_backend":
        return import_module("doccc.onnx_backend")
    if name not in _HOMES:
        raise AttributeError(f"module 'doccc' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
