"""What the user, and earlier tries at an import, have settled about a model's sizes."""

from dataclasses import dataclass, field

from doccc.frontend.valid_sizes import ValidSizes
from doccc.ir.index import Atom, Dim, Index, substitute
from doccc.options import ImportOptions, best_match


@dataclass
class SizeRules:
    """`bindings` replace sizes, one after another. `valid` holds the dimensions that then have gaps."""

    options: ImportOptions = field(default_factory=ImportOptions)
    bindings: dict[Index, Index] = field(default_factory=dict)
    valid: dict[Dim, ValidSizes] = field(default_factory=dict)
    used_bounds: set[str] = field(default_factory=set)

    @property
    def roundings(self) -> dict[Dim, Index]:
        return {dim: valid.rounded for dim, valid in self.valid.items()}

    def declared(self, size: Index) -> Index:
        """The size as the signature shows it."""
        for old, new in self.bindings.items():
            mapping: dict[Atom, Index] = {old: new} if isinstance(old, Dim) else {}
            size = new if size == old else substitute(size, mapping)
        return size

    def unified(self, size: Index) -> Index:
        """The size as operators see it."""
        roundings: dict[Atom, Index] = {**self.roundings}  # type: ignore[dict-item]
        return substitute(self.declared(size), roundings) if roundings else self.declared(size)

    def restrict(self, dim: Dim, valid: ValidSizes) -> None:
        self.valid.pop(dim, None)
        if valid.dim is not dim:
            self.bindings[dim] = valid.dim
        if valid.period > 1:
            self.valid[valid.dim] = valid

    def bound_of(self, node: str) -> int | None:
        pattern = best_match(node, self.options.bounds)
        if pattern is None:
            return None
        self.used_bounds.add(pattern)
        return self.options.bounds[pattern]
