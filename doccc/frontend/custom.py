"""`doccc.operator`: the operators that users define as NumPy functions."""

from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

from doccc.errors import InputError
from doccc.wrapped import with_source

F = TypeVar("F", bound=Callable[..., Any])

OPERATORS: dict[tuple[str, str], FunctionType] = {}
"""By their domain and their name. They come before doccc's own."""

_USUAL_DOMAINS = ("", "ai.onnx", "aten")


def operator(name: str) -> Callable[[F], F]:
    """Define an ONNX or a PyTorch operator, named as in "com.example::Swish", by a function that uses NumPy.

    The function takes the operator's inputs as arrays, and its attributes as keywords. It is compiled into
    each model that has the operator, and stays a plain function.
    """
    if not (isinstance(name, str) and name.rpartition("::")[2]):
        raise InputError('doccc.operator takes a name, as in @doccc.operator("com.example::Swish")')
    domain, _, own = name.rpartition("::")

    def register(function: F) -> F:
        OPERATORS[_key(domain, own)] = with_source(function)
        return function

    return register


def custom_operator(domain: str, name: str) -> FunctionType | None:
    return OPERATORS.get(_key(domain, name))


def _key(domain: str, name: str) -> tuple[str, str]:
    return "" if domain in _USUAL_DOMAINS else domain, name
