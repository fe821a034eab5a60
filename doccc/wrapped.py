"""The Python functions behind what users hand to `doccc.jit`, `doccc.operator` and `doccc.compile`."""

import linecache
from types import FunctionType, MethodType
from typing import Any

from doccc.errors import InputError


def unwrapped(function: Any) -> Any:
    """The function behind one from `doccc.jit`. A wrapper or a method stays, though it has that attribute."""
    is_plain = isinstance(function, FunctionType | MethodType)
    return function if is_plain else getattr(function, "python_function", function)


def with_source(function: Any) -> FunctionType:
    """The plain function. Its file is read now, before it can be edited."""
    plain = unwrapped(function)
    if not isinstance(plain, FunctionType):
        raise InputError(f"doccc compiles a function that is written in Python, not {type(plain).__name__}")
    linecache.getlines(plain.__code__.co_filename, plain.__globals__)
    return plain
