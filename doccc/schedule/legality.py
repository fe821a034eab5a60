"""The words in which recipes refuse a schedule."""

from collections.abc import Sequence


class Illegal(Exception):
    """A recipe or a record does not suit a region. The text says why, to a user."""


def require(condition: object, cause: str) -> None:
    if not condition:
        raise Illegal(cause)


def within(name: str, value: int, least: int, most: int) -> None:
    allowed = least if least == most else f"from {least} to {most}"
    require(least <= value <= most, f"{name} must be {allowed}, not {value}")


def one_of(name: str, value: int, choices: Sequence[int]) -> None:
    allowed = f"{'one of ' * (len(choices) > 1)}{', '.join(map(str, choices))}"
    require(value in choices, f"{name} must be {allowed}, not {value}")


def multiple(name: str, value: int, unit: int, most: int) -> None:
    is_legal = 0 < value <= most and value % unit == 0
    require(is_legal, f"{name} must be a multiple of {unit} up to {most}, not {value}")
