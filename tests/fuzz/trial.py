"""Builds, calls and judges the graphs of some seeds."""

from dataclasses import dataclass

import torch

import doccc
from tests.fuzz.generator import kind_of, random_graph
from tests.fuzz.judge import complaints
from tests.fuzz.routes import ExportError, check_import, compiled_outputs

FAILURES = ("wrong", "crashed")


@dataclass(frozen=True)
class Verdict:
    """`outcome` is right, wrong, crashed, refused (by doccc, with an InputError) or unexported."""

    seed: int
    outcome: str
    reason: str = ""

    def __str__(self):
        return f"seed {self.seed} ({kind_of(self.seed)}) {self.outcome}: {self.reason}"


def verdicts(seeds, target, **options):
    """The seeds must be of one kind."""
    (kind,) = set(map(kind_of, seeds))
    with torch.no_grad():
        return _verdicts([random_graph(seed) for seed in seeds], kind.route, target, options)


def _verdicts(graphs, route, target, options):
    try:
        results = compiled_outputs(graphs, route, target=target, **options)
    except Exception as error:
        if len(graphs) == 1:
            return [_of_error(graphs[0], error)]
        # Halving repeats every export several times, so first look for the graphs that fail on the way in.
        if isinstance(error, ExportError | doccc.InputError) and (failed := _not_imported(graphs, route)):
            rest = [graph for graph in graphs if graph.seed not in failed]
            return [*failed.values(), *(_verdicts(rest, route, target, options) if rest else ())]
        halves = graphs[: len(graphs) // 2], graphs[len(graphs) // 2 :]
        return [verdict for half in halves for verdict in _verdicts(half, route, target, options)]
    return [_of_outputs(graph, outputs, target) for graph, outputs in zip(graphs, results, strict=True)]


def _not_imported(graphs, route):
    failed = {}
    for graph in graphs:
        try:
            check_import(graph, route)
        except Exception as error:
            failed[graph.seed] = _of_error(graph, error)
    return failed


def _of_error(graph, error):
    outcome = "crashed"
    if isinstance(error, ExportError):
        outcome = "unexported"
    elif isinstance(error, doccc.InputError):
        outcome = "refused"
    return Verdict(graph.seed, outcome, f"{type(error).__name__}: {' '.join(str(error).split())[:400]}")


def _of_outputs(graph, outputs, target):
    for call, own in zip(graph.calls, outputs, strict=True):
        if found := complaints(graph, call, own, has_tf32=target == "cuda"):
            return Verdict(graph.seed, "wrong", f"with {call}: {found[0]}")
    return Verdict(graph.seed, "right")
