"""Numbers and names as people read them."""

from collections.abc import Sequence

_NODES_SHOWN = 3
_PREFIXES = {"T": 1e12, "G": 1e9, "M": 1e6, "k": 1e3, "": 1, "m": 1e-3, "u": 1e-6, "n": 1e-9}


def quantity(value: float, unit: str) -> str:
    """Three digits and an SI prefix, as in "3.63 GFLOP" and "182 us"."""
    value = float(f"{value:.3g}")
    for prefix, scale in _PREFIXES.items():
        if value >= scale:
            return f"{value / scale:g} {prefix}{unit}"
    return f"{value:g} {unit}"


def printable(text: str) -> str:
    """A model's names must not be able to move the cursor, or to start a line."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def node_list(nodes: Sequence[str]) -> str:
    more = f" and {len(nodes) - _NODES_SHOWN} more" * (len(nodes) > _NODES_SHOWN)
    return ", ".join(nodes[:_NODES_SHOWN]) + more
