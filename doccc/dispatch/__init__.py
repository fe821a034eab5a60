"""`doccc.jit`: compiles a Python function for the arguments that it is called with."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar, overload

from doccc.errors import InputError
from doccc.runtime.forks import Locking
from doccc.wrapped import with_source

if TYPE_CHECKING:
    from doccc.dispatch.specialization import Specialization
    from doccc.runtime.model import Model

P = ParamSpec("P")
R = TypeVar("R")

_MOST_SPECIALIZATIONS = 64  # that a function keeps loaded; the cache on disk has the others
_NOT_FOR_JIT = (
    "model",
    "example_inputs",
    "input_names",
    "output_names",
    "dims",
    "shapes",
    "state",
    "dynamic_shapes",
)


@overload
def jit(function: Callable[P, R], /, **options: Any) -> Jitted[P, R]: ...
@overload
def jit(**options: Any) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...
def jit(function: Any = None, /, **options: Any) -> Any:
    """Compile a function that uses NumPy, when it is first called with each kind of arguments.

    The keywords are those of `doccc.compile`. With no `target`, CuPy arrays make it run on the GPU.
    """
    if options:
        from doccc.api import compile

        for keyword in options:
            if keyword in _NOT_FOR_JIT or keyword not in inspect.signature(compile).parameters:
                raise InputError(f"doccc.jit has no keyword {keyword!r}")
    return functools.partial(Jitted, options=options) if function is None else Jitted(function, options)


class Jitted(Locking, Generic[P, R]):
    """A function from `doccc.jit`. `python_function` is the one that it stands for."""

    def __init__(self, function: Callable[P, R], options: dict[str, Any]) -> None:
        super().__init__()
        self.python_function, self._options = with_source(function), options
        functools.update_wrapper(self, self.python_function, updated=())
        self._newest_first: tuple[Specialization, ...] = ()
        self._last_used: Specialization | None = None

    @property
    def models(self) -> tuple[Model, ...]:
        """The libraries that it has loaded, the oldest first."""
        return tuple(specialization.model for specialization in reversed(self._newest_first))

    def __call__(self, /, *arguments: P.args, **keywords: P.kwargs) -> R:
        last = self._last_used
        if last is None or (result := last.call(arguments, keywords)) is NotImplemented:
            result = self._call_another(arguments, keywords, last)
        return result  # type: ignore[no-any-return]

    def _call_another(self, arguments: Any, keywords: Any, tried: Specialization | None) -> Any:
        for other in self._newest_first:
            if other is not tried and (result := other.call(arguments, keywords)) is not NotImplemented:
                self._last_used = other
                return result
        return self._compile(arguments, keywords).call(arguments, keywords, is_checked=False)

    def _compile(self, arguments: Any, keywords: Any) -> Specialization:
        from doccc.dispatch.specialization import specialize

        with self._lock:
            self._last_used = built = specialize(self.python_function, arguments, keywords, self._options)
            self._newest_first = (built, *self._newest_first)[:_MOST_SPECIALIZATIONS]
        return built

    def __get__(self, owner: object, kind: type | None = None) -> Any:
        return self if owner is None else MethodType(self, owner)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By its name, as a function is pickled, unless the name is still that of the plain function."""
        function = self.python_function
        if function.__globals__.get(function.__qualname__) is function:
            return Jitted, (function, self._options)
        return function.__qualname__

    def __repr__(self) -> str:
        return f"<doccc.jit of {self.python_function.__qualname__}>"
