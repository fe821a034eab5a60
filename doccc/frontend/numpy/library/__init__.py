"""The parts of NumPy, `math` and Python's builtins that a compiled function may call.

Importing its modules fills the tables in registry.py.
"""

import inspect
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from doccc.errors import InputError
from doccc.frontend.numpy.builder import Builder
from doccc.frontend.numpy.library import (  # noqa: F401
    algorithms,
    conveniences,
    creation,
    linear_algebra,
    products,
    python,
    reductions,
    searching,
    shapes,
    ufuncs,
)
from doccc.frontend.numpy.library.attributes import attribute_of, item_of
from doccc.frontend.numpy.library.registry import FOLDED, PYTHON_VERSIONS, TRANSLATIONS, Method
from doccc.frontend.numpy.values import UNKNOWN, Value, described, is_constant, is_unknown
from doccc.frontend.sizes import require

__all__ = ["Method", "attribute_of", "call", "item_of", "name_of", "python_version", "supports"]


def python_version(function: object, given: Value) -> Any:
    """None if it has none, or if the function itself can be called with what it is given."""
    if not isinstance(function, Hashable) or (function in FOLDED and is_constant(given)):
        return None
    return PYTHON_VERSIONS.get(function)


def supports(function: object) -> bool:
    return isinstance(function, Hashable) and (function in TRANSLATIONS or function in FOLDED)


def name_of(function: Any) -> str:
    """As users spell it."""
    name = getattr(function, "__name__", None) or described(function)
    owner = getattr(function, "__self__", None)  # as for the functions of numpy.random
    module = getattr(function, "__module__", None) or type(owner).__module__
    public = ".".join(part for part in module.split(".") if not part.startswith("_") and part != "mtrand")
    return name.lstrip("_") if public.startswith(("builtins", "doccc")) else f"{public}.{name}".lstrip(".")


def call(b: Builder, function: Any, arguments: Sequence[Value], keywords: dict[str, Value]) -> Value:
    given = (arguments, keywords)
    if is_constant(given) and (isinstance(function, np.ufunc) or (supports(function) and function in FOLDED)):
        with np.errstate(all="ignore"):
            return function(*arguments, **keywords)
    require(callable(function), f"it calls {described(function)}")
    require(supports(function), f"{name_of(function)} is not supported")
    if is_unknown(given):
        return UNKNOWN
    if function not in TRANSLATIONS:
        b.need_known(given, f"what {name_of(function)} takes")
    translation = TRANSLATIONS[function]
    try:
        inspect.signature(translation).bind(b, *arguments, **keywords)
    except TypeError as error:
        raise InputError(f"{name_of(function)} is not supported with these arguments: {error}") from error
    return translation(b, *arguments, **keywords)
