"""Markdown tables, a line at a time, so that rows can be printed as they come."""

from collections.abc import Sequence


def header(titles: Sequence[str]) -> str:
    return f"{row(titles)}\n|{'---|' * len(titles)}"


def row(cells: Sequence[object]) -> str:
    return "| " + " | ".join(str(cell).replace("|", "\\|") for cell in cells) + " |"
