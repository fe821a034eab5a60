"""A program as its caller knows it: its dimensions, inputs, outputs and state."""

from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property

from doccc.ir.addressing import Guard, atoms_of, guard_of
from doccc.ir.conditions import Condition
from doccc.ir.expr import Buffer
from doccc.ir.index import Dim, Index
from doccc.ir.types import Array, DType


class Role(Enum):
    """What a call does with an input."""

    READ = "read"
    WRITTEN = "written"  # in the caller's own array
    STATE = "state"  # written too, but it belongs to a state's handle, and follows the caller's inputs
    SEED = "seed"  # the scalar that random operators draw from, which comes last


@dataclass(frozen=True)
class Growth:
    """A state tensor is filled up to `length` along `axis`, and up to `next` after the call.

    With no `length`, the call does not read what other functions have left in it.
    """

    axis: int
    length: Dim | None
    next: Index


@dataclass(frozen=True)
class Port:
    """An input or output as the caller knows it, by the model's own name, and the storage behind it.

    A state tensor starts as `initial`, or else as zeros. Until `passes/state.py` has run, the new value of an
    input that is written is an output, which `replaces` that input's storage.
    """

    name: str
    shape: tuple[Index, ...]
    dtype: DType
    storage: str = ""
    role: Role = Role.READ
    growth: Growth | None = None
    replaces: str = ""
    initial: Array | None = field(default=None, compare=False)

    @property
    def sizes(self) -> tuple[Index, ...]:
        """Its shape, and its length if it grows."""
        return (*self.shape, self.growth.length) if self.growth and self.growth.length else self.shape

    @property
    def buffer(self) -> Buffer:
        return Buffer(self.storage, self.shape, self.dtype)

    @property
    def spare_room(self) -> Index:
        """How much longer a cache could be after the call."""
        return self.shape[self.growth.axis] - self.growth.next if self.growth else 0


@dataclass(frozen=True)
class Signature:
    """The caller gives `dims`, and the program itself sets `inner_dims`, which may size its outputs."""

    dims: tuple[Dim, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    inner_dims: tuple[Dim, ...] = ()
    conditions: tuple[Condition, ...] = ()

    @property
    def all_dims(self) -> tuple[Dim, ...]:
        return self.dims + self.inner_dims

    @property
    def arguments(self) -> tuple[Port, ...]:
        """The inputs that the caller passes."""
        return tuple(port for port in self.inputs if port.role in (Role.READ, Role.WRITTEN))

    @property
    def state(self) -> tuple[Port, ...]:
        return tuple(port for port in self.inputs if port.role is Role.STATE)

    @property
    def lengths(self) -> set[Dim]:
        """The dimensions along which the state's caches grow."""
        return {port.growth.length for port in self.state if port.growth and port.growth.length}

    @property
    def is_random(self) -> bool:
        return any(port.role is Role.SEED for port in self.inputs)

    @property
    def results(self) -> tuple[Port, ...]:
        """The outputs that the caller gets."""
        return tuple(port for port in self.outputs if not port.replaces)

    @property
    def read_only(self) -> set[str]:
        return {port.storage for port in self.inputs if port.role in (Role.READ, Role.SEED)}

    def is_found(self, size: Index) -> bool:
        """Whether the data decide `size`, so that only a run can tell it."""
        return any(atom in self.inner_dims for atom in atoms_of(size))

    def fits_in(self, buffer: Buffer) -> Guard:
        """For a cache, or a copy of one: that the call does not overfill it, where only conditions say so."""
        caches = (port for port in self.inputs if port.growth and port.buffer.size == buffer.size)
        return () if buffer.is_private else guard_of(port.spare_room for port in caches)

    @cached_property
    def storages(self) -> frozenset[str]:
        """The buffers that belong to the caller, so that no pass may remove, retype or reorder them."""
        return frozenset(port.storage for port in self.inputs + self.outputs)
