"""Finds a region's schedule that meets the constraints of directives. Recipes fill in the rest."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from doccc.directives.entries import Entry, Parameter
from doccc.directives.reading import unknown_name
from doccc.errors import CompileError
from doccc.ir.program import Region
from doccc.schedule.legality import Illegal, require
from doccc.schedule.recipe import Chip, Schedule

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
    recipes: Sequence[type[Schedule[Chip]]],
    chip: Chip,
    constraints: Constraints = Constraints(),
) -> Schedule[Chip]:
    """Raises Illegal if the constraints cannot be met."""
    by_name = {recipe.recipe: recipe for recipe in recipes}
    if constraints.recipe:
        require(constraints.recipe in by_name, unknown_name("recipe", constraints.recipe, by_name))
        return _completed(by_name[constraints.recipe], region, chip, constraints)
    refusals = []
    for default in filter(None, (recipe.default(region, chip) for recipe in recipes)):
        if constraints == Constraints():
            return default
        try:
            return _completed(type(default), region, chip, constraints)
        except Illegal as refusal:
            refusals.append(refusal)
            if constraints.parameters:  # a limit alone may be met by a plainer recipe
                break
    if refusals:
        raise refusals[0]
    raise CompileError(f"no recipe suits the region of {', '.join(repr(s.name) for s in region.sources)}")


def _completed(
    recipe: type[Schedule[Chip]], region: Region, chip: Chip, constraints: Constraints
) -> Schedule[Chip]:
    """The best legal record that fits the register limit; failing that, the one that spills least."""
    refusals, spilling = [], []
    try:
        recipe.check_region(region, chip)
        for record in _records(recipe, region, chip, constraints):
            if cause := record.why_illegal(region, chip):
                refusals.append(cause)
            elif record.max_registers and record.registers_needed(region) > record.max_registers:
                spilling.append(record)
            else:
                return record
        require(spilling, refusals[0] if refusals else "it has no legal parameters here")
    except Illegal as refusal:
        raise Illegal(f"recipe {recipe.recipe!r}: {refusal}") from None
    return min(spilling, key=lambda record: record.registers_needed(region))


def _records(
    recipe: type[Schedule[Chip]], region: Region, chip: Chip, constraints: Constraints
) -> Iterator[Schedule[Chip]]:
    """Records with the given values: the default's, then those that had them already, then the rest."""
    types = {field.name: field.type for field in fields(recipe) if field.repr}
    given: dict[str, Any] = dict(constraints.parameters)
    _check_types(given, types)
    if given.keys() == types.keys():
        yield recipe(**given, max_registers=constraints.max_registers)
        return
    candidates = recipe.candidates(region, chip)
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
