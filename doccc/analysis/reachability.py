"""Follows edges between buffers, which are known by their names."""

from collections.abc import Iterable, Mapping, Set


def reached(starts: Set[str], edges: Mapping[str, Iterable[str]]) -> set[str]:
    """What lies one edge or more from any of the starts. A loop's edges lead back to where they began."""
    found, frontier = set[str](), starts
    while frontier := {end for name in frontier for end in edges.get(name, ())} - found:
        found |= frontier
    return found
