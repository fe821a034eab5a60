"""Plain text for people."""

from collections.abc import Iterable, Sequence


def quantity(value: float, unit: str) -> str:
    """Three digits and an SI prefix, as in "3.63 GFLOP" and "182 us"."""
    value = float(f"{value:.3g}")
    for prefix, scale in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3), ("", 1), ("m", 1e-3), ("u", 1e-6)):
        if value >= scale:
            return f"{value / scale:.3g} {prefix}{unit}"
    return f"{value:g} {unit}"


def print_table(rows: Iterable[Sequence[object]]) -> None:
    cells = [[_printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _printable(text: str) -> str:
    """A model's names must not be able to move the cursor."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
