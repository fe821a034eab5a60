"""Finds a region's schedule that meets the constraints of directives. Recipes fill in the rest."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from typing import Any

from doccc.directives.entries import Entry, Parameter
from doccc.directives.reading import unknown_name
from doccc.errors import CompileError
from doccc.ir.program import Region
from doccc.schedule.legality import Illegal, require
from doccc.schedule.problems import Problem
from doccc.schedule.recipe import Schedule, matched, matches

_TYPE_NAMES: dict[object, str] = {bool: "true or false", int: "an integer"}


@dataclass(frozen=True)
class Constraints:
    """What is asked of a schedule. Whatever it leaves open is the compiler's to choose."""

    recipe: str | None = None
    parameters: tuple[tuple[str, Parameter], ...] = ()
    max_registers: int = 0

    def amended(self, entry: Entry, api: str) -> "Constraints":
        """Parameters belong to their recipe, so an entry that names another one drops them."""
        kept = self.parameters if entry.recipe in (None, self.recipe or entry.recipe) else ()
        parameters = tuple(sorted({**dict(kept), **entry.parameters}.items()))
        limit = entry.max_registers.get(api, self.max_registers) if api == "cuda" else 0
        return Constraints(entry.recipe or self.recipe, parameters, limit)


def choose(
    region: Region,
    recipes: Sequence[type[Schedule[Any]]],
    chip: object,
    constraints: Constraints = Constraints(),
) -> Schedule[Any]:
    """Raises Illegal if the constraints cannot be met."""
    by_name = {recipe.recipe: recipe for recipe in recipes}
    if name := constraints.recipe:
        require(name in by_name, unknown_name("recipe", name, by_name))
        with _blaming(name):
            return _completed(by_name[name], matched(by_name[name], region, chip), constraints)
    refusals = []
    for recipe, problem in matches(recipes, region, chip):
        default = recipe.default(problem)
        if default is None:
            continue
        if constraints == Constraints():
            return default
        try:
            with _blaming(recipe.recipe):
                return _completed(recipe, problem, constraints)
        except Illegal as refusal:
            refusals.append(refusal)
            # A limit alone may be met by a plainer recipe.
            if constraints.parameters and not recipe.specializes:
                break
    if refusals:
        raise Illegal(". ".join(map(str, refusals))) if constraints.parameters else refusals[0]
    raise CompileError(f"no recipe suits the region of {', '.join(repr(s.name) for s in region.sources)}")


@contextmanager
def _blaming(recipe: str) -> Iterator[None]:
    try:
        yield
    except Illegal as refusal:
        raise Illegal(f"recipe {recipe!r}: {refusal}") from None


def _completed(recipe: type[Schedule[Any]], problem: Problem[Any], constraints: Constraints) -> Schedule[Any]:
    """The best legal record that fits the register limit; failing that, the one that spills least."""
    causes, spilling = [], []
    for record in _records(recipe, problem, constraints):
        if cause := record.why_illegal(problem):
            causes.append(cause)
        elif record.max_registers and record.registers_needed(problem) > record.max_registers:
            spilling.append(record)
        else:
            return record
    require(spilling, causes[0] if causes else "it has no legal parameters here")
    return min(spilling, key=lambda record: record.registers_needed(problem))


def _records(
    recipe: type[Schedule[Any]], problem: Problem[Any], constraints: Constraints
) -> Iterator[Schedule[Any]]:
    """Records with the given values: the default's, then those that had them already, then the rest."""
    types = {field.name: field.type for field in fields(recipe) if field.repr}
    given: dict[str, Any] = dict(constraints.parameters)
    _check_types(given, types)
    if given.keys() == types.keys():
        yield recipe(**given, max_registers=constraints.max_registers)
        return
    for each in fields(recipe):  # A flag that would change what the given values mean must be given too.
        if not given.keys().isdisjoint(each.metadata.get("redefines", ())):
            given.setdefault(each.name, each.default)
    candidates = recipe.candidates(problem)
    others = sorted(candidates[1:], key=lambda record: not given.items() <= record.parameters.items())
    adjusted = (
        replace(c, **given, max_registers=constraints.max_registers) for c in (*candidates[:1], *others)
    )
    yield from dict.fromkeys(adjusted)


def _check_types(given: Mapping[str, Parameter], types: Mapping[str, object]) -> None:
    for name, value in given.items():
        require(name in types, unknown_name("parameter", name, types))
        wanted, actual = (_TYPE_NAMES.get(kind, "a list of integers") for kind in (types[name], type(value)))
        require(wanted == actual, f"{name} must be {wanted}, not {actual}")
