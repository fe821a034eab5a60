"""The loop nest, which is the one statement that computes, and the nodes of the model that it comes from."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from doccc.ir.addressing import Guard
from doccc.ir.expr import Apply, Buffer, Expr, Gather, Load, Primitive, Update
from doccc.ir.index import Axis, Index
from doccc.ir.operations import Op
from doccc.ir.products import factors_of
from doccc.ir.traversal import accesses
from doccc.ir.types import DType


@dataclass(frozen=True)
class Source:
    """A node of the user's model. The file's path is relative. `module` is its place in a PyTorch model.

    On a nest that makes a check, `complaint` says what is wrong when that fails.
    """

    name: str
    file: str | None = None
    line: int | None = None
    module: str | None = None
    complaint: str | None = field(default=None, compare=False)

    @property
    def names(self) -> tuple[str, ...]:
        """What a directive may call it. PyTorch only numbers its nodes, so their modules say more."""
        return (self.name, f"/{self.module}/{self.name}") if self.module else (self.name,)


@dataclass(frozen=True)
class Nest:
    """Perfectly nested loops around one store: `buffer[indices] = value` at every point of `axes`.

    With a combiner (ADD, MUL, MAX or MIN), the values along the axes `over` are combined in the value's
    type and stored once. `accumulates` combines them with what the buffer held. `multiply` lets a sum of
    products round both factors to that type. Points where the guard fails are skipped.

    `allows_tf32` marks a sum of products whose factors the source framework keeps to 11 bits or fewer on a
    GPU: a convolution, or a product of 16-bit tensors. The precision pass replaces it with a `multiply` type.

    `allows_int8` lets a product with quantized weights round its other factor to int8, with a scale for each
    block of the depth.
    """

    axes: tuple[Axis, ...]
    buffer: Buffer
    indices: tuple[Index, ...]
    value: Expr
    over: tuple[Axis, ...] = ()
    combiner: Op | None = None
    accumulates: bool = False
    multiply: DType | None = None
    guard: Guard = ()
    allows_tf32: bool = False
    allows_int8: bool = False
    sources: tuple[Source, ...] = field(default=(), compare=False)

    @cached_property
    def reads(self) -> tuple[Load | Gather, ...]:
        return accesses(self.value)

    @property
    def all_axes(self) -> tuple[Axis, ...]:
        return self.axes + self.over

    @property
    def source(self) -> Source | None:
        """The node that a remark about it names."""
        return self.sources[-1] if self.sources else None

    @property
    def update(self) -> Update | None:
        return self.value if isinstance(self.value, Update) else None

    @property
    def scatter(self) -> Update | None:
        """Its update, if that stores at positions from data."""
        return self.value if isinstance(self.value, Update) and isinstance(self.value.old, Gather) else None

    @property
    def destination(self) -> Buffer | None:
        """The buffer that it updates."""
        return self.value.old.buffer if isinstance(self.value, Update) and self.value.old else None

    @property
    def primitive(self) -> Primitive | None:
        """Its value, if the nest is a sort, a scan or a compaction."""
        return self.value if isinstance(self.value, Primitive) else None

    @property
    def operands(self) -> tuple[Load | Gather, ...]:
        """What it reads, but for the elements that it updates."""
        if not (update := self.update) or not update.old:
            return self.reads
        return accesses(update.new, update.mask, *update.old.operands)

    @property
    def is_check(self) -> bool:
        """Whether it carries out one of the model's assertions, or tests an index."""
        return isinstance(self.value, Apply) and self.value.op in (Op.CHECK, Op.INDEX)

    @property
    def sums_products(self) -> bool:
        """Of floats or of bytes, as a contraction or a filter does."""
        return self.combiner is Op.ADD and factors_of(self.value) is not None

    @property
    def multiplies_bytes(self) -> bool:
        """Whether it sums products of bytes, exactly, in int32."""
        return self.sums_products and not self.value.dtype.is_float


def merged_sources(nests: Iterable[Nest]) -> tuple[Source, ...]:
    return tuple(dict.fromkeys(source for nest in nests for source in nest.sources))
