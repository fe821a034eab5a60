"""The tables of the functions that a trace can call, by the objects that users know them as."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from doccc.frontend.numpy.values import Value

F = TypeVar("F", bound=Callable[..., Any])

TRANSLATIONS: dict[Any, Callable[..., Value]] = {}
"""Each takes the builder, and then the function's own arguments."""

PYTHON_VERSIONS: dict[Any, Any] = {}
"""Each is written in the language that this front end takes, and is traced like a function of the user's."""

FOLDED: set[Any] = set()
"""Those that are simply called, if their arguments are constants."""


@dataclass(frozen=True, eq=False)
class Method:
    function: Any
    owner: Value


def translates(*functions: Any, folds: bool = False) -> Callable[[F], F]:
    def register(translation: F) -> F:
        TRANSLATIONS.update(dict.fromkeys(functions, translation))
        FOLDED.update(functions if folds else ())
        return translation

    return register


def intrinsic(translation: Callable[..., Value]) -> Callable[..., Value]:
    """A translation with no counterpart in NumPy. Traced code calls it without the builder."""
    TRANSLATIONS[translation] = translation
    return translation


def stands_for(*functions: Any) -> Callable[[F], F]:
    def register(version: F) -> F:
        PYTHON_VERSIONS.update(dict.fromkeys(functions, version))
        return version

    return register


def helper(function: F) -> F:
    """Traced code that only the library calls."""
    return stands_for(function)(function)
