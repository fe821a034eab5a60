"""Writes a small function of straight-line Python, since a loop over a call's arguments would take too long.

Every value reaches the text as a name that is made here, so nothing of the user's is ever read as code.
"""

from collections.abc import Callable, Iterable
from itertools import count
from typing import Any


class Script:
    def __init__(self, *parameters: str) -> None:
        self._lines = [f"def function({', '.join(parameters)}):"]
        self._scope: dict[str, Any] = {}
        self._numbers = count()

    def constant(self, value: object) -> str:
        self._scope[name := f"constant{next(self._numbers)}"] = value
        return name

    def unpacked(self, iterable: str, length: int) -> list[str]:
        """New variables for its items."""
        names = [f"item{next(self._numbers)}" for _ in range(length)]
        if names:
            self.add(f"{in_tuple(names)} = {iterable}")
        return names

    def add(self, statement: str) -> None:
        self._lines.append(f"    {statement}")

    def returning(self, expression: str) -> Callable[..., Any]:
        self.add(f"return {expression}")
        exec(compile("\n".join(self._lines), "<doccc.jit>", "exec"), self._scope)
        function: Callable[..., Any] = self._scope.pop("function")
        return function


def in_tuple(expressions: Iterable[str]) -> str:
    return f"({''.join(f'{expression}, ' for expression in expressions)})"
